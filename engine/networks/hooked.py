"""A model run by transformers' own forward pass, on packed tokens, with our attention and matrix products."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from ..kernels.interface import Attention, Batch, Kernels, LayerCache
from .linear import Linear
from .network import attend

_NAME = "batchyard"


class Hooked:
    def __init__(self, body: Any, kernels: Kernels, max_length: int) -> None:
        AttentionInterface.register(_NAME, _attention)
        body.set_attn_implementation(_NAME)
        body.config.use_cache = False
        for parent in list(body.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.Linear | Conv1D):
                    setattr(parent, name, Linear(child))
        self._body = body
        self._kernels = kernels

    def __call__(self, batch: Batch, caches: list[LayerCache] | None) -> Tensor:
        # transformers builds no mask for an attention function that it does not know, and hands it `step`.
        # Given ids, GPT-2 would search them for padding on the host.
        inputs = {"input_ids": batch.token_ids[None]}
        if self._body.config.model_type == "gpt2":
            inputs = {"inputs_embeds": self._body.wte(batch.token_ids[None])}
        output = self._body(**inputs, position_ids=batch.positions[None], step=(self._kernels, batch, caches))
        hidden: Tensor = output.last_hidden_state[0]
        return hidden


def _attention(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: None,
    *,
    step: tuple[Kernels, Batch, list[LayerCache] | None],
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    kernels, batch, caches = step
    qkv = tuple(_by_token(x) for x in (queries, keys, values))
    how = Attention(scaling, module.is_causal, sliding_window or 0)
    out = attend(kernels, qkv, batch, caches[module.layer_idx] if caches else None, how)
    return out.view(1, *qkv[0].shape), None


def _by_token(x: Tensor) -> Tensor:
    """From [1, heads, tokens, size] to [tokens, heads, size], each token's heads side by side."""
    x = x[0].transpose(0, 1)
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
