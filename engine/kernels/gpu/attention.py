"""Variable-length attention over tiles. One kernel serves prefill, decode, split KV and shared prefixes."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import MAX_PARTS, Attention, StepTokens, Tiling

LOG2_E = tl.constexpr(math.log2(math.e))


class Blocks(NamedTuple):
    rows: int  # query tokens times the heads that share a key
    keys: int
    warps: int
    stages: int


def choose_blocks(wide: bool, group: int, head_size: int, dtype: torch.dtype) -> Blocks:
    """All fit the 99 KB of shared memory of smaller cards. `benchmarks/attention.py` times other shapes."""
    least_rows = max(16, triton.next_power_of_2(group))
    if head_size > 256:
        return Blocks(max(least_rows, 32 if wide and dtype != torch.float32 else 16), 16, 8, 1)
    if dtype == torch.float32 or _before_ampere():  # Triton uses no tensor cores for either
        return Blocks(max(least_rows, 32 if wide else 16), 32 if head_size <= 128 else 16, 4, 1)
    if not wide:  # reading the page table takes stages too, so five give two buffers of keys and values
        return Blocks(least_rows, 64 if head_size <= 64 else 32, 4, 5)
    if (
        group > 1 and head_size <= 128
    ):  # with 64 rows, a prompt's keys would be read for every 16 tokens or fewer
        return Blocks(max(least_rows, 128), 64, 8, 3)
    return Blocks(max(least_rows, 64), 64 if head_size <= 128 else 32, 4, 2)


def tiling(heads: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tiling:
    group = heads // kv_heads
    rows = choose_blocks(True, group, head_size, dtype).rows
    return Tiling(rows // group, parallel_tiles=max(1, 4 * _processors() // kv_heads), shared_tokens=256)


@functools.cache
def _before_ampere() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)


@functools.cache
def _processors() -> int:
    if not torch.cuda.is_available():  # Triton's interpreter
        return 4
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count)


def attend(queries: Tensor, keys: Tensor, values: Tensor, batch: StepTokens, how: Attention) -> Tensor:
    _, heads, head_size = queries.shape
    kv_heads, decoded = keys.shape[1], batch.parts.shape[0]
    padded_size = max(16, triton.next_power_of_2(head_size))
    out = queries.new_empty(queries.shape)
    part_values = queries.new_empty((decoded, MAX_PARTS, heads, head_size), dtype=torch.float32)
    part_weights = queries.new_empty((decoded, MAX_PARTS, heads), dtype=torch.float32)
    for wide, tiles in ((True, batch.wide_tiles), (False, batch.narrow_tiles)):
        if not tiles.shape[0]:
            continue
        blocks = choose_blocks(wide, heads // kv_heads, head_size, queries.dtype)
        attention_kernel[(tiles.shape[0] * kv_heads,)](
            queries, keys, values, out, part_values, part_weights,
            tiles, batch.counts, batch.pages, batch.positions, how.sinks, how.bias,
            queries.stride(0), keys.stride(0), values.stride(0), how.scale * math.log2(math.e),
            COUNT_AT=1 if wide else 2, KV_HEADS=kv_heads, GROUP=heads // kv_heads,
            SIZE=head_size, PADDED_SIZE=padded_size, PAGE=keys.shape[2] if keys.dim() == 4 else 0,
            CAUSAL=how.causal, WINDOW=how.window, SOFTCAP=how.softcap * math.log2(math.e), PARTS=MAX_PARTS,
            REACH=0 if how.bias is None else how.bias.shape[1] // 2,
            ROWS=blocks.rows, KEYS=blocks.keys, num_warps=blocks.warps, num_stages=blocks.stages,
        )  # fmt: skip
    if decoded:
        merge_kernel[(decoded, triton.cdiv(heads, 8))](
            out, part_values, part_weights, batch.parts, how.sinks,
            HEADS=heads, SIZE=head_size, PADDED_SIZE=padded_size, PARTS=MAX_PARTS, BLOCK_HEADS=8,
        )  # fmt: skip
    return out


@triton.jit
def attention_kernel(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor,
    part_values: tl.tensor, part_weights: tl.tensor,
    tiles: tl.tensor, counts: tl.tensor, pages: tl.tensor, positions: tl.tensor,
    sinks: tl.tensor, bias: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor, scale: tl.tensor,
    COUNT_AT: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, PARTS: tl.constexpr,
    REACH: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are in base 2. The grid strides over the tiles, so a graph's fixed grid serves any number."""
    kv_head = tl.program_id(0) % KV_HEADS
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_SIZE)
    head = kv_head * GROUP + rows % GROUP
    for tile in range(
        tl.program_id(0) // KV_HEADS, tl.load(counts + COUNT_AT), tl.num_programs(0) // KV_HEADS
    ):
        fields = tiles + tile * 6
        token = (tl.load(fields) + rows // GROUP).to(tl.int64)
        real = rows // GROUP < tl.load(fields + 1)
        base, start, end, part = (
            tl.load(fields + 2),
            tl.load(fields + 3),
            tl.load(fields + 4),
            tl.load(fields + 5),
        )
        position = tl.load(positions + tl.where(real, token, tl.load(fields)))
        present = real[:, None] & (dims < SIZE)[None, :]
        query = tl.load(queries + (token * query_stride + head * SIZE)[:, None] + dims[None, :], present, 0.0)

        seen_by_all = end
        if CAUSAL:
            end = tl.minimum(end, tl.max(position) + 1)
            seen_by_all = tl.minimum(end, tl.min(position) + 1)
        if WINDOW:
            start = tl.maximum(start, tl.min(position) - WINDOW + 1)  # earlier pages may be gone
            end = tl.minimum(end, tl.max(position) + WINDOW)
            seen_by_all = start
        edge = start + (seen_by_all - start) // KEYS * KEYS

        peak = tl.full([ROWS], -1e30, tl.float32)  # finite, so that a row that sees no key makes no NaN
        total = tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
        for masked in tl.static_range(2):  # first the keys that every row sees, which need no mask
            for block in range(edge if masked else start, end if masked else edge, KEYS):
                at = block + tl.arange(0, KEYS)
                stored = at < end if masked else tl.full([KEYS], 1, tl.int1)
                if PAGE:
                    page = tl.load(pages + base + at // PAGE, stored, 0).to(tl.int64)
                    key_at = page * key_stride + (kv_head * PAGE + at % PAGE) * SIZE
                    value_at = key_at
                else:
                    key_at = (base + at).to(tl.int64) * key_stride + kv_head * SIZE
                    value_at = (base + at).to(tl.int64) * value_stride + kv_head * SIZE
                loaded = stored[:, None] & (dims < SIZE)[None, :] if SIZE != PADDED_SIZE else stored[:, None]
                key = tl.load(keys + key_at[:, None] + dims[None, :], loaded, 0.0)
                scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
                if bias is not None:
                    bias_at = (head * (2 * REACH + 1) + REACH + position)[:, None] - at[None, :]
                    scores += tl.load(bias + bias_at, stored[None, :], 0.0) * LOG2_E
                if SOFTCAP > 0:
                    scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
                if masked:
                    behind = position[:, None] - at[None, :]
                    seen = stored[None, :] & (behind >= 0) if CAUSAL else stored[None, :]
                    if WINDOW:
                        seen = seen & (tl.abs(behind) < WINDOW)
                    scores = tl.where(seen, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp2(scores - new_peak[:, None])
                shrink = tl.exp2(peak - new_peak)
                peak = new_peak
                total = total * shrink + tl.sum(weights, 1)
                value = tl.load(values + value_at[:, None] + dims[None, :], loaded, 0.0)
                mixed = tl.dot(
                    weights.to(value.dtype), value, mixed * shrink[:, None], input_precision="ieee"
                )

        if sinks is not None:  # they count once, so not in a part
            total += tl.where(part < 0, tl.exp2(tl.load(sinks + head) * LOG2_E - peak), 0.0)
        total = tl.where(total == 0, 1.0, total)
        mixed = mixed * (1 / total)[:, None]
        if part < 0:
            out_at = (token * KV_HEADS * GROUP + head) * SIZE
            tl.store(out + out_at[:, None] + dims[None, :], mixed.to(out.dtype.element_ty), present)
        else:
            part_at = (token * PARTS + part) * KV_HEADS * GROUP + head
            tl.store(part_values + part_at[:, None] * SIZE + dims[None, :], mixed, present)
            tl.store(part_weights + part_at, peak + tl.log2(total), real)


@triton.jit
def merge_kernel(
    out: tl.tensor, part_values: tl.tensor, part_weights: tl.tensor, parts: tl.tensor, sinks: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Average a token's parts, each weighted by its share of the softmax's denominator."""
    token = tl.program_id(0)
    count = tl.load(parts + token)
    if count > 0:
        head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
        dims = tl.arange(0, PADDED_SIZE)
        present = (head < HEADS)[:, None] & (dims < SIZE)[None, :]
        peak = tl.full([BLOCK_HEADS], -1e30, tl.float32)
        total = tl.zeros([BLOCK_HEADS], tl.float32)
        mixed = tl.zeros([BLOCK_HEADS, PADDED_SIZE], tl.float32)
        for part in range(count):
            at = (token * PARTS + part) * HEADS + head
            log_weight = tl.load(part_weights + at, head < HEADS, 0.0)
            value = tl.load(part_values + at[:, None] * SIZE + dims[None, :], present, 0.0)
            new_peak = tl.maximum(peak, log_weight)
            weight, shrink = tl.exp2(log_weight - new_peak), tl.exp2(peak - new_peak)
            mixed = mixed * shrink[:, None] + value * weight[:, None]
            total = total * shrink + weight
            peak = new_peak
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + head, head < HEADS, 0.0) * LOG2_E - peak)
        mixed = (mixed / total[:, None]).to(out.dtype.element_ty)
        tl.store(out + (token * HEADS + head)[:, None] * SIZE + dims[None, :], mixed, present)
