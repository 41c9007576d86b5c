"""Which model's worker serves each adapter."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from ...engine.model_info import EngineOptions, ModelError
from ..errors import OptionError, StackError

Models = Mapping[str, EngineOptions]  # by the name that each is served under


def with_adapters(models: Models, adapters: Mapping[str, str]) -> dict[str, EngineOptions]:
    """Each adapter goes to the model that it names as its base, or else to the only one."""
    placed = {name: replace(options, lora=()) for name, options in models.items()}
    for name, path in adapters.items():
        if name in models:
            raise OptionError(f"`lora` {name}: a model has that name too. Give the adapter another.")
        named = named_base(path)
        if (base := base_among(models, named, models)) is None:
            raise OptionError(
                f"`lora` {name}: it names {named or 'no model'} as its base, which is not among "
                f"{', '.join(models)}. Serve that too, or serve its base alone."
            )
        placed[base] = replace(placed[base], lora=(*placed[base].lora, (name, path)))
    return placed


def named_base(path: str) -> str | None:
    from ...engine.loading.files import base_of  # which loads the hub's library

    try:
        return base_of(path)
    except ModelError as error:
        raise StackError(str(error)) from None


def base_among(models: Models, named: str | None, possible: Collection[str]) -> str | None:
    """The name of the model that is `named`, or else of the only `possible` one."""
    for name, options in models.items():
        if named and (named == name or _place(named) == _place(options.model)):
            return name
    return next(iter(possible)) if len(possible) == 1 else None


def _place(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).is_dir() else model.casefold()  # as the hub compares
