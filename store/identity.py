"""How a newcomer differs from the model that is recorded under its name, and what unfinished jobs bear."""

from collections.abc import Mapping
from typing import Any

from ..engine.model_info import EngineOptions, ModelInfo

Recorded = Mapping[str, Any]  # a ModelInfo as this or an earlier version stored it

# Facts that follow from a revision's files alone, which a later version may read better.
_READINGS = {
    *("sampling_defaults", "stop_texts", "normalized", "prompts", "default_prompt_name", "pool_prompt"),
    *("lower_case", "input_format", "template_variables", "keeps_template_end", "add_special_tokens"),
    *("labels", "label_function", "decision"),
}
_FLAGS = {
    "set_length": "--max-model-len",
    "own_code": "--trust-remote-code",
}


def is_first_release(recorded: Recorded) -> bool:
    return "set_length" not in recorded


def differences(recorded: Recorded, info: ModelInfo) -> list[str]:
    """The facts of identity that differ. One that is not on record cannot."""
    before = ModelInfo(**recorded).identity
    same = _FLAGS.keys() - recorded.keys()
    if info.former_revision == recorded["revision"]:
        same.add("revision")
    return [fact for fact, value in info.identity.items() if fact not in same and before[fact] != value]


def obstacles(recorded: Recorded, info: ModelInfo) -> list[str]:
    """The facts that keep jobs which began with `recorded` from going on with `info`."""
    free = set()
    if recorded.keys() < set(ModelInfo.__slots__):  # an earlier version knew fewer facts
        free |= _READINGS
        if info.kind == "generation" and recorded["template_hash"] is None:
            free.add("template_hash")  # no row has been answered with another
    facts = [fact for fact in differences(recorded, info) if fact not in free]
    return facts + ["max_length"] * _falls_short(recorded, info)


def kept_options(recorded: Recorded, options: EngineOptions, loaded: ModelInfo | None) -> dict[str, Any]:
    """What unfinished jobs began with, where the operator left it open and `loaded`, if given, lacks it."""
    kept = {}
    if not (loaded and loaded.dtype == recorded["dtype"]):
        kept["dtype"] = recorded["dtype"]
    if loaded and _falls_short(recorded, loaded):
        kept["max_model_len"] = recorded["max_length"]
    elif not (loaded and loaded.set_length == recorded.get("set_length")):
        kept["max_model_len"] = recorded.get("set_length")
    return {option: value for option, value in kept.items() if value and getattr(options, option) is None}


def contrast(recorded: Recorded, info: ModelInfo, facts: list[str]) -> str:
    """Such as `dtype float32, but this worker has dtype float16`."""
    causes = [fact for fact in facts if fact not in _READINGS] or facts
    theirs, ours = (
        ", ".join(_stated(fact, getattr(side, fact)) for fact in causes)
        for side in (ModelInfo(**recorded), info)
    )
    return f"{theirs}, but this worker has {ours}"


def _falls_short(recorded: Recorded, info: ModelInfo) -> bool:
    """Version 0.1 did not say whether the operator had set its length, so its successor must hold that."""
    return is_first_release(recorded) and info.max_length < recorded["max_length"]


def _stated(fact: str, value: object) -> str:
    name = _FLAGS.get(fact, fact)
    if value is None or value is False:
        return f"no {name}"
    return name if value is True else f"{name} {value}"
