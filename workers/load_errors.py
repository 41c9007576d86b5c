"""Whose fault a failed load is, and how much of its message a client may see."""

import re
from collections.abc import Iterable

from ..engine.model_info import EngineOptions, ModelError

_FOLDERS = re.compile(r"""(?<![\w:/.>})\]])/(?!v1/)(?:[^\s'"/]+/)+""")  # of an absolute path that is no route


class AdapterError(ModelError):
    """The model might be served without this adapter."""

    def __init__(self, message: str, adapter: str) -> None:
        super().__init__(message)
        self.adapter = adapter


def adapter_in(message: str, options: EngineOptions) -> str | None:
    """Each of the engine's refusals names the folder or the hub model that is at fault."""
    adapters = {source: name for name, source in options.lora}
    named = _any_of([options.model, *adapters]).findall(message)
    return next((adapters[source] for source in named if source in adapters), None)


def without_paths(message: str, name: str, options: EngineOptions) -> str:
    """A listed folder goes by the name that it is served under, and any other file by its own name."""
    names = {source: adapter for adapter, source in options.lora} | {options.model: name}
    return _FOLDERS.sub("", _any_of(names).sub(lambda found: names[found[0]], message))


def _any_of(sources: Iterable[str]) -> re.Pattern[str]:
    """The longest first, since one folder may lie within another."""
    choices = "|".join(map(re.escape, sorted(sources, key=len, reverse=True)))
    return re.compile(rf"(?<![\w./-])(?:{choices})(?![\w-]|\.\w)")
