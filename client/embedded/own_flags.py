"""The model flags that a worker which loads on demand may have. The others belong to each listed model."""

from collections.abc import Mapping
from typing import Any

from ...engine.model_info import EngineOptions
from ..errors import OptionError
from ..options import ModelFlags

_OWN = (
    "device", "dtype", "tensor_parallel", "reproducible", "backend", "memory_fraction", "eager",
    "max_sequences", "max_step_tokens", "cache_tokens",
)  # fmt: skip


def own_flags(flags: EngineOptions, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were set. `given` is what `flags` were made of."""
    return {name: getattr(flags, name) for name in _set(flags, given) if name in _OWN}


def refuse_others(flags: EngineOptions, given: Mapping[str, Any]) -> None:
    for name in _set(flags, given):
        if name not in _OWN:
            raise OptionError(f"`{name}` belongs to one model. Give it to `batchyard models add`.")


def _set(flags: EngineOptions, given: Mapping[str, Any]) -> list[str]:
    unset = EngineOptions("")
    return [
        name
        for name in ModelFlags.model_fields
        if getattr(flags, name) != getattr(unset, name) or given.get(name) not in (None, (), False)
    ]
