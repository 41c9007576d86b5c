"""The models that `run` loads for a job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...engine.model_info import EngineOptions
from ...protocol.stages import stage_name
from ...rows.spec import Stage
from ...stages.recipes import stages_for
from ..errors import OptionError
from ..options import with_model
from ..request_checks import blaming_options, written_stages
from .adapters import base_among, named_base

# Of the model flags, only those about the machine apply to a job's other models too.
_MACHINE_FLAGS = (
    "device", "dtype", "reproducible", "memory_fraction", "eager", "ignore_weights", "trust_remote_code",
)  # fmt: skip


def models_of(
    request: Mapping[str, Any], flags: EngineOptions, note: Callable[[str], None]
) -> dict[str, EngineOptions]:
    """By their names, each with the adapters that the job uses."""
    stages, adapters = _stages(request), dict(flags.lora)
    if not (names := [stage.model for stage in stages if stage.model]):
        raise OptionError("No stage has a `model`, so there is nothing for `run` to load.")
    for name in adapters:
        if name not in names:
            note(f"The job does not use the adapter {name}. To run it, give {name} as the model.")
    used = {name: path for name, path in adapters.items() if name in names}
    bases = _bases(stages, used)
    first = bases.get(names[0], names[0])
    machine = EngineOptions("", **{name: getattr(flags, name) for name in _MACHINE_FLAGS})

    def options_of(name: str) -> EngineOptions:
        own = tuple((adapter, path) for adapter, path in used.items() if bases[adapter] == name)
        return replace(with_model(flags if name == first else machine, name), lora=own)

    models = {base: replace(options_of(base), kind=None) for base in bases.values() if base not in names}
    kinds = {stage.model: stage.kind for stage in reversed(stages) if stage.kind}
    for place, stage in enumerate(stages):
        if stage.model and stage.model not in used:
            options = replace(options_of(stage.model), kind=stage.kind or kinds.get(stage.model))
            if models.setdefault(stage.model, options) != options:
                name = stage.param or stage_name(place, stage.op)
                raise OptionError(f"{name} needs a model of its own, for {stage.kind}.")
    return models


def _stages(request: Mapping[str, Any]) -> Sequence[Stage]:
    model = request.get("model", "")
    with blaming_options():
        if stages := written_stages(request):
            return stages
        if "kind" not in request:
            return [Stage("request", model)]
        return stages_for(request["kind"], model, request.get("params", {}))


def _bases(stages: Sequence[Stage], adapters: Mapping[str, str]) -> dict[str, str]:
    """One of the job's models, or else the one that the adapter names, which is then loaded for it."""
    others = [stage for stage in stages if stage.model and stage.model not in adapters]
    models = {name: with_model(EngineOptions(""), name) for stage in others if (name := stage.model)}
    bases = {}
    for name, path in adapters.items():
        kinds = {stage.kind for stage in stages if stage.model == name}
        # A job's judge is no base for the adapter that it judges.
        possible = {stage.model for stage in others if stage.model and stage.kind in {"generation", *kinds}}
        named = named_base(path)
        if not (base := base_among(models, named, possible if len(models) == 1 else ()) or named):
            raise OptionError(f"`lora` {name}: it names no base. Set base_model_name_or_path in its files.")
        bases[name] = base
    return bases
