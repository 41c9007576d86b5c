"""Keeps a coordinator's lease while it works."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..store.database import UNAVAILABLE


@contextmanager
def renewing(renew: Callable[[float], None], lease_seconds: float) -> Iterator[None]:
    """The one keeper of the lease, since any read, sort or upload can outlast it."""
    done = threading.Event()

    def keep() -> None:
        while not done.wait(lease_seconds / 3):
            with suppress(*UNAVAILABLE):  # the holder's next write meets the same
                renew(lease_seconds)

    threading.Thread(target=keep, name="lease", daemon=True).start()
    try:
        yield
    finally:
        done.set()
