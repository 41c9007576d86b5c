"""What the packed back end needs of a model's body."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..kernels.interface import Attention, Batch, Kernels, LayerCache


class Network(Protocol):
    def __call__(self, batch: Batch, caches: list[LayerCache] | None) -> Tensor:
        """The last hidden states, [tokens, width]."""


class Shape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, config: Any) -> "Shape":
        text = config.get_text_config()
        heads = text.num_attention_heads
        head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
        return cls(text.num_hidden_layers, heads, getattr(text, "num_key_value_heads", heads), head_size)


def attend(
    kernels: Kernels, qkv: tuple[Tensor, ...], batch: Batch, cache: LayerCache | None, how: Attention
) -> Tensor:
    """One layer's attention, through the cache if there is one. Returns [tokens, heads * head_size]."""
    queries, keys, values = qkv
    if cache:
        kernels.store(keys, values, cache, batch.slots)
        keys, values = cache
    return kernels.attend(queries, keys, values, batch, how).flatten(1)
