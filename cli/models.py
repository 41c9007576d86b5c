"""The MODEL arguments of the commands that serve or list models."""

from collections.abc import Sequence
from pathlib import Path

from ..client.embedded.adapters import with_adapters
from ..client.errors import OptionError
from ..client.options import with_model
from ..engine.model_info import EngineOptions


def named_models(arguments: Sequence[str], flags: EngineOptions) -> dict[str, EngineOptions]:
    """By their names, each with its adapters."""
    named = dict(_named(argument, flags) for argument in arguments)
    if len(named) < len(arguments):
        raise OptionError("Two models have the same name. Tell them apart with ALIAS=MODEL.")
    return with_adapters(named, dict(flags.lora))


def _named(argument: str, flags: EngineOptions) -> tuple[str, EngineOptions]:
    name, equals, model = argument.partition("=")
    if not equals or Path(argument).is_dir():  # folders are often named like lr=1e-5
        name = model = argument
    if not name or not model:
        raise OptionError(f"Write MODEL or ALIAS=MODEL, not {argument!r}.")
    return name, with_model(flags, model)
