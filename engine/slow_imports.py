"""Keeps the garbage collector out of large imports, in processes that are our own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def slow_imports() -> Iterator[None]:
    """Modules last as long as their process. Walking them as they load, and at exit, adds a half."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if collecting:
            gc.enable()
