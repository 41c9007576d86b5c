"""What a model's files say of its labels: a classifier's names, and how a chat model is asked to decide."""

import string
from collections.abc import Mapping
from typing import Any

from ..model_info import ModelError, ModelInfo
from .files import ModelFiles

_USUAL_LABELS = ("Yes", "No", *string.ascii_uppercase)
_HEAD_FILES = ("decision_config.json", "judge_config.json")  # of checkpoints that bring a head for decisions


def classifier_facts(config: Any) -> dict[str, Any]:
    """Fields of `ModelInfo`, as `pipeline("text-classification")` reads them. A bare reward has none."""
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    if config.problem_type == "regression" or names == ["LABEL_0"]:
        return {}
    if len(set(names)) < len(names):
        names = [f"{name}_{index}" for index, name in enumerate(names)]
    apart = config.problem_type == "multi_label_classification" or len(names) == 1
    return {"labels": names, "label_function": "sigmoid" if apart else "softmax"}


def decision_settings(files: ModelFiles) -> dict[str, Any] | None:
    """`ModelInfo.decision`."""
    settings = files.read_json("decision.json")
    if not isinstance(settings, dict):
        raise ModelError(f"{files.name}: decision.json must hold a JSON object")
    if template := files.find("decision_template.jinja"):
        settings["chat_template"] = template.read_text(encoding="utf-8")
    if head := next(filter(files.find, _HEAD_FILES), None):
        settings["head"] = head
    return settings or None


def label_ids(info: ModelInfo, tokenizer: Any) -> tuple[int, ...]:
    """Every token that can stand for an option of a question."""
    own = (info.decision or {}).get("labels")
    listed = (
        [labels for labels in own.values() if isinstance(labels, list)] if isinstance(own, Mapping) else []
    )
    texts = [*_USUAL_LABELS, *(str(label) for labels in listed for label in labels)]
    spelled = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return tuple(sorted({ids[0] for ids in spelled if len(ids) == 1 and ids[0] < info.vocab_size}))
