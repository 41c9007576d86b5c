"""Llama and its relatives: transformers' weights, embeddings and RoPE tables, run through fused kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.interface import Attention, Batch, Kernels, LayerCache, Norm
from .linear import Linear
from .network import Shape, attend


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
    gate_up: Linear
    down: Linear
    after_mlp: Norm | None


def activation_of(config: Any) -> Any:
    return getattr(config, "hidden_activation", None) or config.hidden_act


class Decoder:
    """Takes the layers out of `body`, one at a time, so that no weights are held twice."""

    def __init__(self, body: Any, kernels: Kernels, max_length: int) -> None:
        config = body.config
        self._kernels = kernels
        self._shape = Shape.of(config)
        self._activation = activation_of(config)
        self._gemma = config.model_type.startswith("gemma")
        self._eps = config.rms_norm_eps
        self._embed = body.embed_tokens
        if config.model_type == "gemma3_text":  # windowed and full layers rotate at different rates
            tables = {kind: _angles(body, max_length, kind) for kind in set(config.layer_types)}
            angles = [tables[kind] for kind in config.layer_types]
        else:
            angles = [_angles(body, max_length)] * self._shape.layers
        self._layers = [self._fuse(body.layers.pop(0), table) for table in angles]
        self._next_norms = [layer.before_attention for layer in self._layers[1:]] + [self._norm(body.norm)]

    def __call__(self, batch: Batch, caches: list[LayerCache] | None) -> Tensor:
        kernels = self._kernels
        _, heads, kv_heads, head_size = self._shape
        residual = self._embed(batch.token_ids)
        x = kernels.normalize(residual, self._layers[0].before_attention)
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv.forward(x).unflatten(1, (-1, head_size))
            kernels.rotate(qkv[:, : heads + kv_heads], heads, batch.positions, layer.angles, layer.qk_norms)
            parts = qkv.split_with_sizes((heads, kv_heads, kv_heads), dim=1)
            x = layer.out.forward(
                attend(kernels, parts, batch, caches[index] if caches else None, layer.attention)
            )
            if layer.after_attention:
                x = kernels.normalize(x, layer.after_attention)
            x = kernels.normalize(x, layer.before_mlp, residual)
            x = layer.down.forward(kernels.gate(layer.gate_up.forward(x), self._activation))
            if layer.after_mlp:
                x = kernels.normalize(x, layer.after_mlp)
            x = kernels.normalize(x, self._next_norms[index], residual)
        return x

    def _norm(self, module: Any) -> Norm:
        weight = module.weight.data.float()
        return Norm(1 + weight if self._gemma else weight.clone(), self._eps)

    def _fuse(self, layer: Any, angles: Tensor) -> _Layer:
        attention, mlp, norm = layer.self_attn, layer.mlp, self._norm
        owner = attention.config if attention.config.model_type == "mistral" else attention
        window = getattr(owner, "sliding_window", None) or 0
        softcap = attention.attn_logit_softcapping if attention.config.model_type == "gemma2" else None
        return _Layer(
            before_attention=norm(layer.input_layernorm),
            qkv=Linear(attention.q_proj, attention.k_proj, attention.v_proj),
            qk_norms=(norm(attention.q_norm), norm(attention.k_norm))
            if hasattr(attention, "q_norm")
            else None,
            angles=angles,
            attention=Attention(attention.scaling, attention.is_causal, window, softcap or 0.0),
            out=Linear(attention.o_proj),
            after_attention=norm(layer.post_attention_layernorm) if self._gemma else None,
            before_mlp=norm(
                layer.pre_feedforward_layernorm if self._gemma else layer.post_attention_layernorm
            ),
            gate_up=Linear(mlp.gate_proj, mlp.up_proj),
            down=Linear(mlp.down_proj),
            after_mlp=norm(layer.post_feedforward_layernorm) if self._gemma else None,
        )


def _angles(body: Any, max_length: int, *layer_kind: str) -> Tensor:
    positions = torch.arange(max_length, device=body.device)[None]
    cos, sin = body.rotary_emb(positions.float(), positions, *layer_kind)
    half = cos.shape[-1] // 2
    return torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1)
