"""The C++ kernels. They run on torch's own OpenMP threads."""

import functools
import subprocess

import torch
from torch import Tensor

from ..interface import MAX_PARTS, Activation, Attention, Batch, Choosing, LayerCache, Norm, Tiling
from .compiler import kernel


@functools.cache
def obstacle(dtype: torch.dtype) -> str | None:
    """Why these kernels cannot be used here, if they cannot."""
    try:
        kernel("layers.cpp", "gate", dtype)
    except subprocess.CalledProcessError as error:
        return f"the C++ compiler failed: {error.stderr.decode(errors='replace').strip()[:200]}"
    except OSError as error:
        return f"they need g++ and a cache folder that can be written ({error})"
    return None


def tiling(heads: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tiling:
    kernel("attention.cpp", "attend", dtype, SIZE=head_size, GROUP=heads // kv_heads)  # compiles it early
    return Tiling(tile_tokens=48, parallel_tiles=torch.get_num_threads(), shared_tokens=64)


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x)
    kernel("layers.cpp", "normalize", x.dtype)(
        x, residual, norm.weight, norm.bias, out, *x.shape, float(norm.eps)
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


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    out = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
    kernel("layers.cpp", "gate", out.dtype)(gate_up, out, *out.shape, activation == "silu")
    return out


def store(keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
    kernel("layers.cpp", "store", keys.dtype)(
        keys, values, *cache, slots, keys.shape[0], keys.stride(0), values.stride(0), *cache.keys.shape[1:]
    )


def attend(queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, how: Attention) -> Tensor:
    _, heads, head_size = queries.shape
    kv_heads, decoded = keys.shape[1], batch.parts.shape[0]
    out = queries.new_empty(queries.shape)
    part_values = torch.empty((decoded, MAX_PARTS, heads, head_size))
    part_weights = torch.empty((decoded, MAX_PARTS, heads))
    kernel("attention.cpp", "attend", out.dtype, SIZE=head_size, GROUP=heads // kv_heads)(
        queries, keys, values, out, part_values, part_weights, batch.pages, batch.positions,
        batch.wide_tiles, batch.narrow_tiles, batch.parts, batch.counts,
        decoded, queries.stride(0), keys.stride(0), values.stride(0), kv_heads,
        keys.shape[2] if keys.dim() == 4 else 0, MAX_PARTS,
        how.causal, how.window, float(how.scale), float(how.softcap),
    )  # fmt: skip
    return out


def choose(logits: Tensor, choosing: Choosing) -> Tensor:
    tokens = torch.empty(len(logits), dtype=torch.int32)
    kernel("sampling.cpp", "choose", logits.dtype)(logits, *choosing, tokens, *logits.shape)
    return tokens
