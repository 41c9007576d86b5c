"""The model families that run on packed tokens, and what keeps a model from doing so."""

from collections.abc import Callable
from typing import Any

from ..kernels.interface import Kernels
from .decoder import Decoder, activation_of
from .encoder import Encoder
from .hooked import Hooked
from .network import Network

_FAMILIES: dict[str, Callable[[Any, Kernels, int], Network]] = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3"], Decoder),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], Encoder),
    **dict.fromkeys(["gpt2", "distilbert", "modernbert"], Hooked),
}


def build_network(model: Any, kernels: Kernels, max_length: int) -> Network:
    body = getattr(model.base_model, "language_model", model.base_model)  # past Gemma 3's vision tower
    return _FAMILIES[model.config.model_type](body, kernels, max_length)


def is_causal(config: Any) -> bool:
    decoder = _FAMILIES.get(config.model_type) is Decoder or config.model_type == "gpt2"
    return decoder and not getattr(config.get_text_config(), "use_bidirectional_attention", False)


def rope_depends_on_batch(config: Any) -> bool:
    """LongRoPE switches on the batch's largest position. So does dynamic RoPE, but past our limit."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    groups = [parameters, *(group for group in parameters.values() if isinstance(group, dict))]
    return any(group.get("rope_type") == "longrope" for group in groups)


def packing_obstacle(config: Any, generates: bool) -> str | None:
    """Why this model needs the padded back end, if it does."""
    family, text = _FAMILIES.get(config.model_type), config.get_text_config()
    if family is None:
        return f"{config.model_type} is not one of the packed families"
    if getattr(config, "quantization_config", None):
        return "its weights are quantised"
    if rope_depends_on_batch(config):
        return "its RoPE depends on the longest row of the batch"
    if getattr(text, "is_decoder", False) and not is_causal(config):
        return "it is an encoder used as a decoder"
    if not getattr(text, "is_causal", True) or (generates and not is_causal(config)):
        return "its attention is not its family's"
    if getattr(text, "position_embedding_type", "absolute") != "absolute":
        return "its attention has a position bias"
    activations = {Decoder: ("silu", "gelu_pytorch_tanh"), Encoder: ("gelu",)}
    if any(family is fused and activation_of(text) not in known for fused, known in activations.items()):
        return f"its activation is {activation_of(text)}"
    return None
