"""Compiles a kernel for this very processor at first use, so that installing needs no build step."""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_SOURCES = Path(__file__).parent
_ELEMENTS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_TARGET = ("-march=native" if platform.machine() == "x86_64" else "-mcpu=native",)
_FLAGS = (
    "-std=c++17",
    "-O2",
    "-fno-strict-aliasing",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fopenmp",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
)


@functools.cache
def obstacle(dtype: torch.dtype) -> str | None:
    """Why kernels cannot be compiled here, if they cannot."""
    try:
        kernel("layers.cpp", "gate", dtype)
    except subprocess.CalledProcessError as error:
        return f"the C++ compiler failed: {error.stderr.decode(errors='replace').strip()[:200]}"
    except OSError as error:
        return f"they need g++ and a cache folder that can be written ({error})"
    return None


@functools.cache
def kernel(source: str, name: str, dtype: torch.dtype, **constants: int) -> Callable[..., None]:
    """A C function that takes tensors or None as pointers, integers as longs and floats as doubles."""
    defines = tuple(f"-D{key}={value}" for key, value in {"ELEMENT": _ELEMENTS[dtype], **constants}.items())
    function = getattr(_library(source, defines), name)

    pointers: list[int] = []

    def call(*arguments: Any) -> None:
        if function.argtypes is None:
            kinds = {int: ctypes.c_long, bool: ctypes.c_long, float: ctypes.c_double}
            pointers[:] = [at for at, argument in enumerate(arguments) if type(argument) not in kinds]
            function.argtypes = [kinds.get(type(argument), ctypes.c_void_p) for argument in arguments]
        plain = list(arguments)
        for at in pointers:
            if plain[at] is not None:
                plain[at] = plain[at].data_ptr()
        function(*plain)

    return call


@functools.cache
def _library(source: str, defines: tuple[str, ...]) -> ctypes.CDLL:
    compiler = [os.environ.get("CXX", "c++"), *_TARGET]
    command = [*compiler, *_FLAGS, *defines, str(_SOURCES / source)]
    # The macros name the compiler and the processor's features, so hosts may share a cache folder.
    macros = subprocess.run([*compiler, "-dM", "-E", "-xc++", os.devnull], capture_output=True, check=True)
    code = b"".join(path.read_bytes() for path in [_SOURCES / source, *sorted(_SOURCES.glob("*.h"))])
    digest = hashlib.sha256(macros.stdout + code + repr(command[1:-1]).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "batchyard" / "kernels"
    path = folder / f"{Path(source).stem}-{digest}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:
            subprocess.run([*command, "-o", f"{draft}/kernel.so"], capture_output=True, check=True)
            Path(draft, "kernel.so").replace(path)
    return ctypes.CDLL(str(path))
