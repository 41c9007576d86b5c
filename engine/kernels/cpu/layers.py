"""Hands tensors to the C++ kernels that run between the matrix products."""

import torch
from torch import Tensor

from ..interface import (
    After,
    Attention,
    Convolution,
    Gate,
    LayerCache,
    Norm,
    Recurrence,
    Signals,
    StepTokens,
    Tiling,
)
from .compiler import kernel

_KEY_BLOCK = 64  # a multiple of attention.cpp's KEYS
_TILE_ROWS = 192  # tokens, times the heads that read one head's keys


def tiling(
    heads: int, kv_heads: int, head_size: int, dtype: torch.dtype, reproducible: bool = True
) -> Tiling:
    kernel("attention.cpp", "attend", dtype, SIZE=head_size)  # compiles it early
    # A token's keys are split only to keep the threads busy.
    threads = 1 if reproducible else torch.get_num_threads()
    return Tiling(max(_TILE_ROWS * kv_heads // heads, 1), threads, _KEY_BLOCK, _KEY_BLOCK)


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x)
    kernel("layers.cpp", "normalize", x.dtype)(
        x, residual, norm.weight, norm.bias, out, *x.shape, float(norm.eps)
    )
    return out


def normalize_gated(x: Tensor, gate: Tensor, norm: Norm, group: int, gate_first: bool) -> Tensor:
    out = torch.empty_like(x)
    kernel("layers.cpp", "normalize_gated", x.dtype)(
        x, gate, norm.weight, out, *x.shape, gate.stride(0), group, gate_first, float(norm.eps)
    )
    return out


def rotate(
    qk: Tensor, heads: int, positions: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None
) -> None:
    tokens, all_heads, head_size = qk.shape
    query_weight, key_weight, eps = (
        (norms[0].weight, norms[1].weight, norms[0].eps) if norms else (None, None, 0)
    )
    kernel("layers.cpp", "rotate", qk.dtype)(
        qk,
        positions,
        angles,
        query_weight,
        key_weight,
        tokens,
        qk.stride(0),
        heads,
        all_heads,
        head_size,
        float(eps),
    )


def gate_arguments(after: After) -> tuple[bool, float, float, float]:
    """A kernel takes them for any activation, and reads them only for a gate."""
    how = after if isinstance(after, Gate) else Gate("silu")
    return how.activation != "silu", float(how.slope), float(how.limit), float(how.shift)


def gate(gate_up: Tensor, how: Gate) -> Tensor:
    out = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
    kernel("layers.cpp", "gate", out.dtype)(gate_up, out, *out.shape, *gate_arguments(how))
    return out


def store(keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
    kernel("layers.cpp", "store", keys.dtype)(
        keys, values, *cache, slots, keys.shape[0], keys.stride(0), values.stride(0),
        cache.keys.stride(0), *cache.keys.shape[1:],
    )  # fmt: skip


def attend(queries: Tensor, keys: Tensor, values: Tensor, batch: StepTokens, how: Attention) -> Tensor:
    _, heads, head_size = queries.shape
    kv_heads, decoded = keys.shape[1], batch.parts.shape[0]
    out = queries.new_empty(queries.shape)
    kernel("attention.cpp", "attend", out.dtype, SIZE=head_size)(
        queries, keys, values, out, batch.pages, batch.positions,
        batch.wide_tiles, batch.narrow_tiles, batch.parts, batch.counts,
        how.sinks, how.bias, 0 if how.bias is None else how.bias.shape[1] // 2,
        decoded, queries.stride(0), keys.stride(0), values.stride(0), kv_heads, heads // kv_heads,
        keys.shape[2] if keys.dim() == 4 else 0,
        how.causal, how.window, float(how.scale), float(how.softcap),
        batch.positions if how.horizons is None else how.horizons,
    )  # fmt: skip
    return out


def convolve(x: Tensor, how: Convolution, recent: Tensor, batch: StepTokens) -> Tensor:
    out = x.new_empty(x.shape)
    kernel("recurrent.cpp", "convolve", x.dtype)(
        x,
        *how,
        recent,
        out,
        batch.spans,
        batch.states,
        batch.counts,
        x.stride(0),
        x.shape[1],
        len(how.weight),
    )
    return out


def recur(signals: Signals, how: Recurrence, states: Tensor, batch: StepTokens) -> Tensor:
    tokens, heads, value_size = signals.values.shape
    out = signals.values.new_empty((tokens, heads * value_size))
    kernel("recurrent.cpp", "recur", out.dtype)(
        *signals, *how, states, out, batch.spans, batch.states, batch.counts,
        signals.values.stride(0), signals.steps.stride(0), signals.keys.shape[1], *states.shape[1:],
    )  # fmt: skip
    return out
