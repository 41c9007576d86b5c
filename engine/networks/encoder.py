"""BERT and its relatives: transformers' weights and embeddings, run through fused kernels."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import Attention, Kernels, Norm, StepTokens
from .linear import Linear
from .steps import Step, on_read


class _Layer(NamedTuple):
    qkv: Linear
    out: Linear
    after_attention: Norm
    up: Linear
    down: Linear
    after_mlp: Norm


class Encoder:
    """Takes the layers out of `body`, one at a time, so that no weights are held twice."""

    def __init__(self, body: Any, kernels: Kernels, max_length: int) -> None:
        self._kernels = kernels
        self._heads = body.config.num_attention_heads
        scale = (body.config.hidden_size // self._heads) ** -0.5
        self._attention = Attention(scale, causal=False, bias=_position_bias(body.encoder, max_length))
        self._embeddings = body.embeddings
        self._embedding_norm = _norm(body.embeddings.LayerNorm)
        self._pad_id = getattr(body.embeddings, "padding_idx", None)
        layers = body.encoder.layer
        self._layers = [_fuse(layers.pop(0), kernels) for _ in range(len(layers))]

    def __call__(self, step: Step) -> Tensor:
        kernels, tables, batch = self._kernels, self._embeddings, step.batch
        x = tables.word_embeddings(batch.token_ids)
        if hasattr(tables, "token_type_embeddings"):
            x += tables.token_type_embeddings(batch.token_types)
        x = kernels.normalize(tables.position_embeddings(self._positions(batch)), self._embedding_norm, x)
        for layer in self._layers:
            qkv = layer.qkv.forward(x).unflatten(1, (3, self._heads, -1)).unbind(1)
            mixed, rest = step.attend(qkv, self._attention), partial(self._after_attention, layer)
            x = on_read(step, rest, mixed, x) if layer is self._layers[-1] else rest(mixed, x)
        return x

    def _after_attention(self, layer: _Layer, mixed: Tensor, x: Tensor) -> Tensor:
        x = self._kernels.normalize(layer.out.forward(mixed), layer.after_attention, x)
        return self._kernels.normalize(layer.down.forward(layer.up.forward(x)), layer.after_mlp, x)

    def _positions(self, batch: StepTokens) -> Tensor:
        """RoBERTa counts from after its pad id, and does not count pad tokens."""
        if self._pad_id is None:
            return batch.positions
        counts = (batch.token_ids != self._pad_id).int()
        so_far = counts.cumsum(0)
        row_starts = torch.arange(len(counts), device=counts.device) - batch.positions
        positions: Tensor = (so_far - (so_far - counts)[row_starts]) * counts + self._pad_id
        return positions


def _norm(module: Any) -> Norm:
    return Norm(module.weight.data.float().clone(), module.eps, module.bias.data.float().clone())


def _position_bias(encoder: Any, max_length: int) -> Tensor | None:
    """MPNet's, for every distance."""
    if not hasattr(encoder, "relative_attention_bias"):
        return None
    table = encoder.relative_attention_bias.weight.data
    ahead = torch.arange(max_length - 1, -max_length, -1, device=table.device)
    bias: Tensor = table[encoder.relative_position_bucket(ahead)].T.float().contiguous()
    return bias


def _fuse(layer: Any, kernels: Kernels) -> _Layer:
    block = layer.attention
    if hasattr(block, "attn"):  # MPNet's names
        qkv, out, norm = (block.attn.q, block.attn.k, block.attn.v), block.attn.o, block.LayerNorm
    else:
        qkv = (block.self.query, block.self.key, block.self.value)
        out, norm = block.output.dense, block.output.LayerNorm
    return _Layer(
        qkv=Linear(kernels, *qkv),
        out=Linear(kernels, out),
        after_attention=_norm(norm),
        up=Linear(kernels, layer.intermediate.dense, after="gelu"),
        down=Linear(kernels, layer.output.dense),
        after_mlp=_norm(layer.output.LayerNorm),
    )
