"""What adapter_config.json declares. Each setting is applied, inert or refused. Needs no torch."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..model_info import Kind, ModelError

ADAPTER_FILE = "adapter_config.json"
MERGE = "merge it into its base model with peft"

Names = str | Sequence[str]  # a pattern for a module's whole name, or endings of one

_NUMBER, _NAMES = (int, float), (str, list)
_APPLIED: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("peft_type", "task_type", "base_model_name_or_path", "revision", "bias"), str),
    **dict.fromkeys(("target_modules", "exclude_modules"), _NAMES),
    **dict.fromkeys(("modules_to_save", "target_parameters"), list),
    **dict.fromkeys(("rank_pattern", "alpha_pattern", "auto_mapping"), dict),
    **dict.fromkeys(("use_rslora", "use_dora", "lora_bias", "ensure_weight_tying"), bool),
    "r": int,
    "lora_alpha": _NUMBER,
    "init_lora_weights": (bool, str),
    "trainable_token_indices": (list, dict),
}
_INERT = {
    # These choose the layers that get weights, which the stored weights show.
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("modules_to_tie", "target_modules_to_tie"),
    # These bear only on training, or on a setting that is refused.
    *("inference_mode", "lora_dropout", "peft_version", "runtime_config", "merge_weights", "velora_config"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")  # the others alter the base
_KINDS: dict[str | None, Kind | None] = {
    **dict.fromkeys((None, "CAUSAL_LM", "SEQ_2_SEQ_LM")),
    "SEQ_CLS": "reward",
    "FEATURE_EXTRACTION": "embedding",
}
_HEADS = {"score", "classifier"}


@dataclass(frozen=True, slots=True)
class Settings:
    name: str  # of the adapter's folder or repository
    base: str | None
    base_revision: str | None
    kind: Kind | None  # None for its base's
    rank: int
    alpha: float
    stabilised: bool  # rsLoRA
    dora: bool
    ties: bool  # what it does to the embedding, it also does to a head that is tied to that
    rank_pattern: Mapping[str, int]
    alpha_pattern: Mapping[str, float]
    targets: Names
    excluded: Names
    parameters: Sequence[str]  # targets that are no modules
    saved_modules: Sequence[str]
    trained_tokens: Sequence[int] | Mapping[str, Sequence[int]]

    @classmethod
    def read(cls, name: str, stated: Any) -> Self:
        given = _checked(name, stated)
        saved, built = given.get("modules_to_save", []), given.get("auto_mapping", {}).get("base_model_class")
        scores = _HEADS.intersection(saved) or str(built).endswith("ForSequenceClassification")
        embeds = "task_type" not in given and re.search(r"(?<!LMHead)Model$", str(built))
        return cls(
            name=name,
            base=given.get("base_model_name_or_path") or None,
            base_revision=given.get("revision"),
            kind="reward" if scores else "embedding" if embeds else _KINDS[given.get("task_type")],
            rank=given.get("r", 8),
            alpha=given.get("lora_alpha", 8),
            stabilised=given.get("use_rslora", False),
            dora=given.get("use_dora", False),
            ties=given.get("ensure_weight_tying", False),
            rank_pattern=given.get("rank_pattern", {}),
            alpha_pattern=given.get("alpha_pattern", {}),
            targets=given.get("target_modules", []),
            excluded=given.get("exclude_modules", []),
            parameters=given.get("target_parameters", []),
            saved_modules=saved,
            trained_tokens=given.get("trainable_token_indices", []),
        )

    def rank_of(self, module: str) -> int:
        rank: int = _by_pattern(self.rank_pattern, module, self.rank)
        return rank

    def scaling_of(self, module: str) -> float:
        rank, alpha = self.rank_of(module), _by_pattern(self.alpha_pattern, module, self.alpha)
        return float(alpha / (math.sqrt(rank) if self.stabilised else rank))

    def is_target(self, module: str) -> bool:
        every = not self.targets or self.targets == "all-linear"  # peft then chooses them by the model
        return (every or is_among(module, self.targets)) and not is_among(module, self.excluded)

    def saves(self, weight: str) -> bool:
        return any(f"{module}." in weight for module in self.saved_modules)

    def refusal(self, what: str, remedy: str = MERGE) -> ModelError:
        return _refusal(self.name, what, remedy)


def is_among(module: str, names: Names) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(patterns: Mapping[str, Any], module: str, otherwise: Any) -> Any:
    matching = (value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
    return next(matching, otherwise)


def _refusal(name: str, what: str, remedy: str) -> ModelError:
    return ModelError(f"the adapter {name} needs {what}, which batchyard cannot apply; {remedy}")


def _checked(name: str, stated: Any) -> dict[str, Any]:
    """The settings that have a value. peft writes every one that it knows, and most are off."""
    if not isinstance(stated, dict):
        raise ModelError(f"{name}: {ADAPTER_FILE} must hold a JSON object")
    given = {key: value for key, value in stated.items() if value is not None}
    if (method := given.get("peft_type")) != "LORA":
        raise _refusal(name, f"the peft_type {method} of its {ADAPTER_FILE}", "only LORA is served")
    if others := sorted(key for key in given.keys() - _APPLIED.keys() - _INERT if given[key]):
        raise _refusal(name, f"{', '.join(others)} in its {ADAPTER_FILE}", MERGE)
    for key in sorted(given.keys() & _APPLIED.keys()):
        if not (isinstance(given[key], _APPLIED[key]) and _is_sound(key, given[key])):
            raise ModelError(f"{name}: {key} in {ADAPTER_FILE} cannot be {str(given[key])[:80]}")
    if given.get("task_type") not in _KINDS:
        remedy = "it must generate, embed or classify whole texts"
        raise _refusal(name, f"the task_type {given['task_type']}", remedy)
    if (start := given.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        remedy = "that alters the base's own weights, so have peft convert it to a plain LoRA, or merge it"
        raise _refusal(name, f"the init_lora_weights {start}", remedy)
    return given


def _is_sound(key: str, value: Any) -> bool:
    try:
        if key in ("rank_pattern", "alpha_pattern"):
            each = "r" if key == "rank_pattern" else "lora_alpha"
            return all(
                re.compile(f"({pattern})") and isinstance(number, _APPLIED[each]) and _is_sound(each, number)
                for pattern, number in value.items()
            )
        if key in ("target_modules", "exclude_modules", "modules_to_save", "target_parameters"):
            return bool(re.compile(value)) if isinstance(value, str) else set(map(type, value)) <= {str}
        if key == "trainable_token_indices":
            lists = value.values() if isinstance(value, dict) else [value]
            return all(isinstance(token, int) for tokens in lists for token in tokens)
    except (re.error, TypeError):
        return False
    return value > 0 if key == "r" else key != "lora_alpha" or math.isfinite(value)
