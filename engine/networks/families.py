"""The model families, how each runs on packed tokens, and what keeps a model from doing so."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from ..kernels.interface import Kernels
from . import heads
from .decoder import Decoder
from .encoder import Encoder
from .hooked import Hooked
from .steps import Network


@dataclass(frozen=True, slots=True)
class Family:
    network: Callable[[Any, Kernels, int], Network] = Hooked
    causal: bool = True
    classifier: Callable[[Any], heads.Pooler] = heads.score_last_token
    activations: tuple[str, ...] | None = None  # those that its network has, if it cannot run any
    placeholders: tuple[str, ...] = ()  # settings that name tokens which its wrapper reads as padding
    listed: bool = True  # tests hold it to transformers' answers; any other has to match them while it loads


_FUSED = Family(Decoder, activations=("silu", "gelu_pytorch_tanh"))
_BERT = Family(Encoder, causal=False, classifier=heads.label_pooled, activations=("gelu",))
_ROBERTA = replace(_BERT, classifier=heads.label_first_token)

_FAMILIES = {  # by the type of the text model
    **dict.fromkeys(["llama", "qwen2", "qwen3", "gemma3_text"], _FUSED),
    "mistral": replace(_FUSED, network=partial(Decoder, window_in_config=True)),
    "gemma2": replace(_FUSED, network=partial(Decoder, softcap=True)),
    **dict.fromkeys(["gpt2", "qwen3_moe", "mixtral", "gpt_oss", "ministral3", "qwen3_vl_text"], Family()),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "nemotron_h", "phi3"], Family()),
    "gemma4_text": Family(placeholders=("image_token_id", "video_token_id", "audio_token_id")),
    "bert": _BERT,
    **dict.fromkeys(["roberta", "xlm-roberta", "mpnet"], _ROBERTA),
    "distilbert": Family(causal=False, classifier=heads.label_distilbert),
    "modernbert": Family(causal=False, classifier=heads.label_modernbert),
    "nomic_bert": Family(causal=False, classifier=heads.label_pooled),
}
# Text passes straight through these.
_WRAPPERS = {"gemma3", "gemma4", "idefics3", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "smolvlm"}
TEXT_MODELS = ("language_model", "text_model")  # what a wrapper calls the layers that text goes through
_UNLISTED = Family(listed=False)
_RESTARTING = {"phi3", "phimoe", "phi4_multimodal"}


def family_of(config: Any) -> Family | None:
    """None for a model that is neither listed nor a decoder."""
    text = config.get_text_config()
    family = _FAMILIES.get(text.model_type if config.model_type in _WRAPPERS else config.model_type)
    if family and not (family.causal and _odd_activation(family, text)):
        return family
    decoders = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    encoder = (
        config.is_encoder_decoder or config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    )
    return _UNLISTED if config.model_type in decoders and not encoder else None


def is_causal(config: Any) -> bool:
    family = family_of(config)
    both_ways = getattr(config.get_text_config(), "use_bidirectional_attention", None) in (True, "all")
    return bool(family and family.causal and not both_ways)


def short_length(config: Any) -> int:
    """The length past which LongRoPE changes its frequencies; 0 for a model without it."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    groups = [parameters, *(group for group in parameters.values() if isinstance(group, dict))]
    return next(
        (g["original_max_position_embeddings"] for g in groups if g.get("rope_type") == "longrope"), 0
    )


def restarts(config: Any) -> bool:
    """Whether `generate` computes a row afresh past that length. Other families keep the old keys."""
    return bool(short_length(config)) and config.model_type in _RESTARTING


def packing_obstacle(config: Any, generates: bool) -> str | None:
    """Why this model needs the padded back end, as far as its configuration shows."""
    family, text = family_of(config), config.get_text_config()
    if family is None:
        return f"{config.model_type} is neither a decoder nor one of the packed encoders"
    if short_length(config) and not (family.listed and restarts(config)):
        return "its RoPE depends on the longest row of the batch"
    if getattr(text, "is_decoder", False) and not family.causal:
        return "it is an encoder used as a decoder"
    if not getattr(text, "is_causal", True) or (generates and not is_causal(config)):
        return "its attention is not its family's"
    if not family.causal and getattr(text, "position_embedding_type", "absolute") != "absolute":
        return "its attention has a position bias"
    if activation := _odd_activation(family, text):
        return f"its activation is {activation}"
    body = transformers.MODEL_MAPPING.get(type(text), None)
    if not family.listed and isinstance(body, type) and not body._can_set_attn_implementation():
        return "it does not use transformers' attention interface"
    return None


def text_body(model: Any, family: Family) -> Any:
    """The layers that text goes through, past any wrapper that joins it with images or sound."""
    inner = (getattr(model.base_model, name, None) for name in TEXT_MODELS)
    body = next((module for module in inner if module is not None), model.base_model)
    tokens = [
        token for name in family.placeholders if (token := getattr(model.config, name, None)) is not None
    ]
    if tokens and body is not model.base_model:

        def blank(_: Any, __: Any, inputs: dict[str, Any]) -> None:
            for token in tokens:
                inputs["input_ids"] = inputs["input_ids"].masked_fill(
                    inputs["input_ids"] == token, body.padding_idx
                )

        body.register_forward_pre_hook(blank, with_kwargs=True)
    return body


def _odd_activation(family: Family, config: Any) -> str | None:
    if family.activations is None:
        return None
    activation: str = getattr(config, "hidden_activation", None) or config.hidden_act
    return None if activation in family.activations else activation
