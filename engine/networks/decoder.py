"""Llama and its relatives: transformers' weights, embeddings and RoPE tables, run through fused kernels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Attention, Kernels, Norm
from .linear import Linear
from .steps import Step, on_read
from .swaps import gate_of, rms_norm_of


@dataclass(frozen=True, slots=True)
class _Layer:
    before_attention: Norm
    qkv: Linear
    qk_norms: tuple[Norm, Norm] | None
    angles: Tensor
    attention: Attention
    out: Linear
    after_attention: Norm | None
    before_mlp: Norm
    gated: Linear
    down: Linear
    after_mlp: Norm | None


class Decoder:
    """Takes the layers out of `body`, one at a time, so that no weights are held twice."""

    def __init__(
        self,
        body: Any,
        kernels: Kernels,
        max_length: int,
        window_in_config: bool = False,
        softcap: bool = False,
    ) -> None:
        config = body.config
        self._kernels = kernels
        first = body.layers[0].self_attn  # a rank of a split model has only some of the heads
        self._heads, self._kv_heads = (len(p.weight) // first.head_dim for p in (first.q_proj, first.k_proj))
        del first
        self._embed = body.embed_tokens
        if isinstance(body.rotary_emb.rope_type, dict):  # windowed and full layers rotate at different rates
            tables = {kind: _angles(body, max_length, kind) for kind in set(config.layer_types)}
            angles = [tables[kind] for kind in config.layer_types]
        else:
            angles = [_angles(body, max_length)] * len(body.layers)
        self._layers = [self._fuse(body.layers.pop(0), table, window_in_config, softcap) for table in angles]
        self._next_norms = [layer.before_attention for layer in self._layers[1:]] + [_norm(body.norm)]

    def __call__(self, step: Step) -> Tensor:
        kernels, batch, heads, kv_heads = self._kernels, step.batch, self._heads, self._kv_heads
        residual = step.shown.fill(self._embed(batch.token_ids))
        x = kernels.normalize(residual, self._layers[0].before_attention)
        for layer, next_norm in zip(self._layers, self._next_norms, strict=True):
            qkv = layer.qkv.forward(x).unflatten(1, (heads + 2 * kv_heads, -1))
            kernels.rotate(qkv[:, : heads + kv_heads], heads, batch.positions, layer.angles, layer.qk_norms)
            x = step.attend(qkv.split_with_sizes((heads, kv_heads, kv_heads), 1), layer.attention)
            rest = partial(self._after_attention, layer, next_norm)
            x = on_read(step, rest, x, residual) if layer is self._layers[-1] else rest(x, residual)
        return x

    def _after_attention(self, layer: _Layer, next_norm: Norm, x: Tensor, residual: Tensor) -> Tensor:
        normalize = self._kernels.normalize
        x = layer.out.forward(x)
        if layer.after_attention:
            x = normalize(x, layer.after_attention)
        x = layer.down.forward(layer.gated.forward(normalize(x, layer.before_mlp, residual)))
        if layer.after_mlp:
            x = normalize(x, layer.after_mlp)
        return normalize(x, next_norm, residual)

    def _fuse(self, layer: Any, angles: Tensor, window_in_config: bool, softcap: bool) -> _Layer:
        attention, mlp, kernels = layer.self_attn, layer.mlp, self._kernels
        window = getattr(attention.config if window_in_config else attention, "sliding_window", None) or 0
        cap = (softcap and attention.attn_logit_softcapping) or 0.0
        sandwiched, gate = hasattr(layer, "pre_feedforward_layernorm"), gate_of(mlp.act_fn)
        assert gate, "the family lists its activations"
        return _Layer(
            before_attention=_norm(layer.input_layernorm),
            qkv=Linear(kernels, attention.q_proj, attention.k_proj, attention.v_proj),
            qk_norms=(_norm(attention.q_norm), _norm(attention.k_norm))
            if hasattr(attention, "q_norm")
            else None,
            angles=angles,
            attention=Attention(attention.scaling, attention.is_causal, window, cap),
            out=Linear(kernels, attention.o_proj),
            after_attention=_norm(layer.post_attention_layernorm) if sandwiched else None,
            before_mlp=_norm(
                layer.pre_feedforward_layernorm if sandwiched else layer.post_attention_layernorm
            ),
            gated=Linear(kernels, mlp.gate_proj, mlp.up_proj, after=gate),
            down=Linear(kernels, mlp.down_proj),
            after_mlp=_norm(layer.post_feedforward_layernorm) if sandwiched else None,
        )


def _norm(module: Any) -> Norm:
    norm = rms_norm_of(module)
    assert norm, f"{type(module).__name__} has changed"
    return norm


def _angles(body: Any, max_length: int, *layer_kind: str) -> Tensor:
    positions = torch.arange(max_length, device=body.device)[None]
    cos, sin = body.rotary_emb(positions.float(), positions, *layer_kind)
    half = cos.shape[-1] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
