"""Every kernel in plain torch: the definition that the others are tested against, and their fallback."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .interface import Activation, Attention, Batch, Choosing, LayerCache, Norm, Tiling


def tiling(heads: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tiling:
    return Tiling(tile_tokens=1024, parallel_tiles=1, shared_tokens=0)  # `attend` goes by spans alone


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    total = (x if residual is None else residual.add_(x)).float()
    if norm.bias is None:
        return functional.rms_norm(total, norm.weight.shape, norm.weight, norm.eps).to(x.dtype)
    return functional.layer_norm(total, norm.weight.shape, norm.weight, norm.bias, norm.eps).to(x.dtype)


def rotate(
    qk: Tensor, heads: int, positions: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None
) -> None:
    x = qk.float()
    if norms:
        x = torch.cat([normalize(x[:, :heads], norms[0]), normalize(x[:, heads:], norms[1])], dim=1)
    cos, sin = angles[positions, None].chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    qk.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    x, up = gate_up.float().chunk(2, dim=-1)
    x = functional.silu(x) if activation == "silu" else functional.gelu(x, approximate="tanh")
    return (x * up).to(gate_up.dtype)


def store(keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
    real = slots >= 0
    page_size = cache.keys.shape[2]
    page, offset = slots[real] // page_size, slots[real] % page_size
    cache.keys[page, :, offset] = keys[real]
    cache.values[page, :, offset] = values[real]


def attend(queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, how: Attention) -> Tensor:
    def sequence(source: Tensor, base: int, length: int) -> Tensor:  # [kv_heads, length, head_size]
        if source.dim() == 3:
            return source[base : base + length].transpose(0, 1).float()
        pages = batch.pages[base : base - (-length // source.shape[2])]
        return source[pages].transpose(0, 1).flatten(1, 2)[:, :length].float()

    out = queries.new_zeros(queries.shape)
    for first, count, base, length in batch.spans[: int(batch.counts[0])].tolist():
        grouped = queries[first : first + count].unflatten(1, (keys.shape[1], -1)).float()
        scores = torch.einsum("qhgd,hkd->hgqk", grouped, sequence(keys, base, length)) * how.scale
        if how.softcap:
            scores = how.softcap * torch.tanh(scores / how.softcap)
        behind = batch.positions[first : first + count, None] - torch.arange(length, device=out.device)
        if how.causal:
            scores.masked_fill_(behind < 0, -torch.inf)
        if how.window:
            scores.masked_fill_(behind.abs() >= how.window, -torch.inf)
        mixed = torch.einsum("hgqk,hkd->qhgd", scores.softmax(-1), sequence(values, base, length))
        out[first : first + count] = mixed.flatten(1, 2)
    return out


def choose(logits: Tensor, choosing: Choosing) -> Tensor:
    tokens = []
    rows = zip(logits.float().cpu(), choosing.settings.tolist(), choosing.noise_keys.tolist(), strict=True)
    for row, (temperature, top_p, min_p, floor), key in rows:
        if not row.max().isfinite():
            tokens.append(-1)
            continue
        if temperature:
            row = (row.masked_fill(row < floor, -torch.inf) - row.max()) / temperature
            if top_p < 1:
                ranked = row.sort(descending=True).values
                likelier = ranked.softmax(0).cumsum(0)[:-1]
                row[row < ranked[(likelier < top_p).sum()]] = -torch.inf
            row[row.exp() < min_p] = -torch.inf
            row += torch.from_numpy(_gumbel(key, len(row)))
        tokens.append(int(row.argmax()))
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _gumbel(key: int, count: int) -> NDArray[np.float32]:
    bits = np.arange(count, dtype=np.uint32)
    for half in (key, key >> 32):
        bits ^= np.uint32(half & 0xFFFFFFFF)
        bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
        bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
        bits ^= bits >> 16
    uniform = np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)
    return np.asarray(-np.log(-np.log1p(-uniform)), np.float32)
