"""What a model's configuration files say: its kind and its length."""

from typing import Any

from ..model_info import EngineOptions, Kind, ModelError
from .files import ModelFiles
from .transformer import declared_kind

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForSeq2SeqLM")
_LENGTH_IF_UNSTATED = 2048


def adapter_kind(files: ModelFiles) -> Kind | None:
    """None if it is that of its base."""
    assert files.adapter
    return declared_kind(files) if files.find_own("modules.json", "") else files.adapter.kind


def kind_of(files: ModelFiles) -> Kind:
    config = files.read_json("config.json")
    classes = config.get("architectures") or []
    if any(name.endswith(("ForSequenceClassification", "RewardModel")) for name in classes):
        return "reward"
    if kind := declared_kind(files):
        return kind
    if any(name.endswith(_GENERATORS) for name in [*classes, *config.get("auto_map", {})]):
        return "generation"
    if classes and all(name.endswith(("Model", "ForMaskedLM", "ForPreTraining")) for name in classes):
        return "embedding"
    raise ModelError(
        f"cannot tell what {files.name} is for from its architectures {classes}; "
        "give --kind generation, embedding or reward"
    )


def max_length(config: Any, usual: int | None, options: EngineOptions) -> int:
    """`usual` is the length that the model's authors use, which may be less than it has positions for."""
    text = config.get_text_config()
    stated = (getattr(text, name, None) for name in ("max_position_embeddings", "n_positions", "seq_length"))
    positions: int | None = next((length for length in stated if length and length > 0), None)
    if positions and (
        text.model_type == "mpnet" or "roberta" in text.model_type or text.model_type == "camembert"
    ):
        positions -= text.pad_token_id + 1
    if not options.max_model_len:
        return min(filter(None, (usual, positions)), default=_LENGTH_IF_UNSTATED)
    if positions and options.max_model_len > positions and not config.is_encoder_decoder:
        raise ModelError(
            f"--max-model-len is {options.max_model_len:,}, but {options.model} takes {positions:,}"
        )
    return options.max_model_len
