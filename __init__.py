"""batchyard: batch inference that gives every row exactly once, with the model's own answer.

answers = batchyard.run(frame, model="Qwen/Qwen3-0.6B", template="Q: {question}", max_tokens=64)

`run` does one job on this machine, `serve` keeps models loaded for several, and `Client` uses a service.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .client.errors import (
    AuthenticationError,
    BatchyardError,
    FailedRowsWarning,
    InputError,
    OptionError,
    ServiceError,
    StackError,
    StorageError,
    UnavailableError,
)

__all__ = [
    "AuthenticationError",
    "BatchyardError",
    "Client",
    "FailedRowsWarning",
    "InputError",
    "Job",
    "OptionError",
    "ServiceError",
    "StackError",
    "StorageError",
    "UnavailableError",
    "estimate_of",
    "run",
    "serve",
]

if TYPE_CHECKING:
    from .client.client import Client
    from .client.job import Job
    from .client.local import run, serve
    from .client.trials import estimate_of
else:
    # Loaded on first use, since the engine is imported on machines that have none of what these need.
    _HOMES = {"Client": "client", "Job": "job", "run": "local", "serve": "local", "estimate_of": "trials"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".client.{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return __all__
