"""BERT and its relatives: transformers' weights and embeddings, run through fused kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.interface import Attention, Batch, Kernels, LayerCache, Norm
from .linear import Linear
from .network import Shape, attend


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
        self._shape = Shape.of(body.config)
        self._attention = Attention(self._shape.head_size**-0.5, causal=False)
        self._embeddings = body.embeddings
        self._embedding_norm = _norm(body.embeddings.LayerNorm)
        self._pad_id = body.config.pad_token_id if "roberta" in body.config.model_type else None
        layers = body.encoder.layer
        self._layers = [_fuse(layers.pop(0)) for _ in range(len(layers))]

    def __call__(self, batch: Batch, caches: list[LayerCache] | None) -> Tensor:
        kernels, tables = self._kernels, self._embeddings
        x = tables.word_embeddings(batch.token_ids) + tables.token_type_embeddings(batch.token_types)
        x = kernels.normalize(tables.position_embeddings(self._positions(batch)), self._embedding_norm, x)
        for layer in self._layers:
            qkv = layer.qkv.forward(x).unflatten(1, (3, self._shape.heads, -1)).unbind(1)
            attended = layer.out.forward(attend(kernels, qkv, batch, None, self._attention))
            x = kernels.normalize(attended, layer.after_attention, x)
            x = kernels.normalize(layer.down.forward(layer.up.forward(x)), layer.after_mlp, x)
        return x

    def _positions(self, batch: Batch) -> Tensor:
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


def _fuse(layer: Any) -> _Layer:
    attention = layer.attention
    return _Layer(
        qkv=Linear(attention.self.query, attention.self.key, attention.self.value),
        out=Linear(attention.output.dense),
        after_attention=_norm(attention.output.LayerNorm),
        up=Linear(layer.intermediate.dense, gelu=True),
        down=Linear(layer.output.dense),
        after_mlp=_norm(layer.output.LayerNorm),
    )
