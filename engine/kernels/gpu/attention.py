"""Variable-length attention over tiles. One kernel serves prefill, decode, split KV and shared prefixes.

To be reproducible, a token's arithmetic must not depend on which of those it is in:
- Keys come in blocks at fixed positions, and a block that a token does not see leaves its state as it was.
- Keys are split at fixed positions too. A prompt's tile joins its pieces as `merge_kernel` joins a row's.
- Where a shared prefix ends within a piece, the row's own tile goes on from the state that the prefix left.
- Only products and maxima run across keys, since the order of `tl.sum` depends on the block's shape.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import MAX_PARTS, Attention, StepTokens

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row that sees no key makes no NaN


class Blocks(NamedTuple):
    rows: int  # query tokens times the heads that share a key
    keys: int
    warps: int
    stages: int


class Plan(NamedTuple):
    wide: Blocks
    narrow: Blocks
    tile_tokens: int  # this and the next are the tiling's
    split_keys: int  # not 0 if results must be reproducible


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, batch: StepTokens, how: Attention,
    plan: Plan, compile_only: bool = False,
) -> Tensor:  # fmt: skip
    tokens, heads, head_size = queries.shape
    kv_heads, decoded, page = keys.shape[1], batch.parts.shape[0], keys.shape[2] if keys.dim() == 4 else 0
    group, split = heads // kv_heads, plan.split_keys if page else 0  # without a cache, nothing is decoded
    common = {
        "SIZE": head_size, "PADDED_SIZE": max(16, triton.next_power_of_2(head_size)), "PARTS": MAX_PARTS,
        "enable_fp_fusion": not plan.split_keys,  # which would round masked and unmasked blocks differently
        "warmup": compile_only,
    }  # fmt: skip

    def states(count: int) -> list[Tensor]:
        """The weighted values of each, and its peak and total."""
        return [queries.new_empty((count, heads, size), dtype=torch.float32) for size in (head_size, 2)]

    out, parts = queries.new_empty(queries.shape), states(decoded * MAX_PARTS)
    for wide, tiles, blocks in (
        (True, batch.wide_tiles, plan.wide),
        (False, batch.narrow_tiles, plan.narrow),
    ):
        if not tiles.shape[0]:
            continue
        slices = triton.cdiv(plan.tile_tokens, blocks.rows // group) if wide else 1
        attention_kernel.run(
            queries, keys, values, out, *parts, *(states(2 * tokens) if wide and split else (None, None)),
            tiles, batch.counts, batch.pages, batch.positions, how.horizons, how.sinks, how.bias,
            queries.stride(0), keys.stride(0), values.stride(0), how.scale * math.log2(math.e),
            WIDE=wide, SLICES=slices, KV_HEADS=kv_heads, GROUP=group, PAGE=page,
            CAUSAL=how.causal, WINDOW=how.window, SOFTCAP=how.softcap * math.log2(math.e),
            REACH=0 if how.bias is None else how.bias.shape[1] // 2, EXACT=plan.split_keys > 0, SPLIT=split,
            ROWS=blocks.rows, KEYS=blocks.keys, num_warps=blocks.warps, num_stages=blocks.stages,
            grid=(tiles.shape[0] * slices * kv_heads,), **common,
        )  # fmt: skip
    if decoded:
        merge_kernel.run(
            out, *parts, batch.parts, how.sinks, HEADS=heads, BLOCK_HEADS=8,
            grid=(decoded, triton.cdiv(heads, 8)), **common,
        )  # fmt: skip
    return out


@triton.jit
def attention_kernel(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor,
    part_values: tl.tensor, part_sums: tl.tensor, carried_values: tl.tensor, carried_sums: tl.tensor,
    tiles: tl.tensor, counts: tl.tensor, pages: tl.tensor, positions: tl.tensor,
    horizons: tl.tensor, sinks: tl.tensor, bias: tl.tensor,
    query_stride: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor, scale: tl.tensor,
    WIDE: tl.constexpr, SLICES: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, PAGE: tl.constexpr,
    CAUSAL: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, PARTS: tl.constexpr,
    REACH: tl.constexpr, EXACT: tl.constexpr, SPLIT: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are in base 2. A tile with more tokens than a block holds is taken in slices.

    The grid strides over the tiles, so a graph's fixed grid serves any number.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    rows = tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED_SIZE)
    head = kv_head * GROUP + rows % GROUP
    in_use = tl.load(counts + (1 if WIDE else 2)) * SLICES
    for index in range(tl.program_id(0) // KV_HEADS, in_use, tl.num_programs(0) // KV_HEADS):
        fields, skipped = tiles + index // SLICES * 6, index % SLICES * (ROWS // GROUP)
        first, count = tl.load(fields) + skipped, tl.minimum(tl.load(fields + 1) - skipped, ROWS // GROUP)
        if count > 0:
            base, start = tl.load(fields + 2), tl.load(fields + 3)
            end, part = tl.load(fields + 4), tl.load(fields + 5)
            token, real = (first + rows // GROUP).to(tl.int64), rows // GROUP < count
            position = tl.load(positions + tl.where(real, token, first))
            horizon = position
            if horizons is not None:
                horizon = tl.load(horizons + tl.where(real, token, first))
            query_at = (token * query_stride + head * SIZE)[:, None] + dims[None, :]
            query = tl.load(queries + query_at, real[:, None] & (dims < SIZE)[None, :], 0.0)
            own_at = token * KV_HEADS * GROUP + head
            part_at = (token * PARTS + part) * KV_HEADS * GROUP + head
            resumed = False
            if SPLIT and not WIDE:
                resumed = start != tl.minimum(start // SPLIT, PARTS - 1) * SPLIT

            seen_by_all = end
            if CAUSAL:
                end = tl.minimum(end, tl.max(horizon) + 1)
                seen_by_all = tl.min(position) + 1
            if WINDOW:
                start = tl.maximum(start, tl.min(position) - WINDOW + 1)  # earlier pages may be gone
                end = tl.minimum(end, tl.max(horizon) + WINDOW)
            first_piece, last_piece = 0, 0
            if carried_values is not None:
                first_piece = tl.minimum(start // SPLIT, PARTS - 1)
                last_piece = tl.minimum((end - 1) // SPLIT, PARTS - 1)

            # Addresses that were worked out before this loop would take the registers of those within it.
            for piece in tl.range(first_piece, last_piece + 1, disable_licm=True):
                if SPLIT and not WIDE:
                    peak, total, mixed = _stored(part_values, part_sums, part_at, real & resumed, dims, SIZE)
                else:
                    peak, total, mixed = _empty(ROWS, PADDED_SIZE)
                low = tl.maximum(start, piece * SPLIT)
                high = tl.where(piece == last_piece, end, (piece + 1) * SPLIT)
                peak, total, mixed = _read_keys(
                    peak, total, mixed, query, position, horizon, head, keys, values, pages, bias,
                    base, low, high, seen_by_all, kv_head, key_stride, value_stride, scale,
                    SIZE, PADDED_SIZE, PAGE, CAUSAL, WINDOW, SOFTCAP, REACH, EXACT, KEYS,
                )  # fmt: skip
                if carried_values is not None and last_piece > first_piece:
                    at = 2 * own_at + tl.minimum(piece - first_piece, 1)
                    _store(carried_values, carried_sums, at, real, dims, peak, total, mixed, SIZE)
                    if piece > first_piece:
                        _join_carried(
                            carried_values, carried_sums, out, sinks, first, count, kv_head, dims,
                            piece == last_piece, KV_HEADS, GROUP, SIZE,
                        )  # fmt: skip
                elif part < 0:
                    _finish(out, sinks, own_at, head, real, dims, peak, total, mixed, SIZE)
                else:
                    _store(part_values, part_sums, part_at, real, dims, peak, total, mixed, SIZE)


@triton.jit
def _join_carried(
    values: tl.tensor, sums: tl.tensor, out: tl.tensor, sinks: tl.tensor,
    first: tl.tensor, count: tl.tensor, kv_head: tl.tensor, dims: tl.tensor, last: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Join each row's latest piece to those before it. Registers hold two states for only a few rows."""
    for top in range(0, count * GROUP, 8):
        rows = top + tl.arange(0, 8)
        head, real = kv_head * GROUP + rows % GROUP, rows < count * GROUP
        at = (first + rows // GROUP).to(tl.int64) * KV_HEADS * GROUP + head
        peak, total, mixed = _stored(values, sums, 2 * at, real, dims, SIZE)
        later = _stored(values, sums, 2 * at + 1, real, dims, SIZE)
        peak, total, mixed = _joined(peak, total, mixed, later[0], later[1], later[2])
        if last:
            _finish(out, sinks, at, head, real, dims, peak, total, mixed, SIZE)
        else:
            _store(values, sums, 2 * at, real, dims, peak, total, mixed, SIZE)


@triton.jit
def _read_keys(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    query: tl.tensor, position: tl.tensor, horizon: tl.tensor, head: tl.tensor,
    keys: tl.tensor, values: tl.tensor, pages: tl.tensor, bias: tl.tensor,
    base: tl.tensor, low: tl.tensor, high: tl.tensor, seen_by_all: tl.tensor, kv_head: tl.tensor,
    key_stride: tl.tensor, value_stride: tl.tensor, scale: tl.tensor,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, PAGE: tl.constexpr, CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, REACH: tl.constexpr, EXACT: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The state after the keys from `low` to `high`."""
    dims = tl.arange(0, PADDED_SIZE)
    if WINDOW:
        edge = low // KEYS * KEYS if EXACT else low
    else:
        edge = low + tl.maximum(tl.minimum(seen_by_all, high) - low, 0) // KEYS * KEYS
    if EXACT:
        totals = tl.broadcast_to(total[:, None], [total.shape[0], 16])  # a product's least width
    for masked in tl.static_range(1 if WINDOW else 0, 2):  # first the keys that every row sees, with no mask
        for block in range(edge if masked else low, high if masked else edge, KEYS):
            at = block + tl.arange(0, KEYS)
            stored = (at >= low) & (at < high) if masked else tl.full([KEYS], 1, tl.int1)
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
                seen = stored[None, :] & (horizon[:, None] >= at[None, :]) if CAUSAL else stored[None, :]
                if WINDOW:
                    seen = seen & ((behind if CAUSAL else tl.abs(behind)) < WINDOW)
                scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            shrink = tl.exp2(peak - new_peak)
            peak = new_peak
            value = tl.load(values + value_at[:, None] + dims[None, :], loaded, 0.0)
            rounded = weights.to(value.dtype)
            if EXACT:
                ones = tl.full([KEYS, 16], 1.0, tl.float32).to(value.dtype)
                totals = tl.dot(rounded, ones, totals * shrink[:, None], input_precision="ieee")
            else:
                total = total * shrink + tl.sum(weights, 1)
            mixed = tl.dot(rounded, value, mixed * shrink[:, None], input_precision="ieee")
    if EXACT:
        total = tl.max(totals, 1)
    return peak, total, mixed


@triton.jit
def merge_kernel(
    out: tl.tensor, part_values: tl.tensor, part_sums: tl.tensor, parts: tl.tensor, sinks: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, PARTS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """Join a token's parts, in the order of their keys."""
    token = tl.program_id(0)
    count = tl.load(parts + token)
    if count > 0:
        head, dims = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), tl.arange(0, PADDED_SIZE)
        peak, total, mixed = _empty(BLOCK_HEADS, PADDED_SIZE)
        for part in range(count):
            at = (token * PARTS + part) * HEADS + head
            state = _stored(part_values, part_sums, at, head < HEADS, dims, SIZE)
            peak, total, mixed = _joined(peak, total, mixed, state[0], state[1], state[2])
        _finish(out, sinks, token * HEADS + head, head, head < HEADS, dims, peak, total, mixed, SIZE)


# A state is, for each row: the highest score so far, the sum of the weights under it, and of their values.


@triton.jit
def _empty(ROWS: tl.constexpr, PADDED_SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    return peak, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, PADDED_SIZE], tl.float32)


@triton.jit
def _stored(
    values: tl.tensor, sums: tl.tensor, at: tl.tensor, real: tl.tensor, dims: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    mixed = tl.load(values + at[:, None] * SIZE + dims[None, :], real[:, None] & (dims < SIZE)[None, :], 0.0)
    return tl.load(sums + 2 * at, real, NO_PEAK), tl.load(sums + 2 * at + 1, real, 0.0), mixed


@triton.jit
def _store(
    values: tl.tensor, sums: tl.tensor, at: tl.tensor, real: tl.tensor, dims: tl.tensor,
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    tl.debug_barrier()  # other threads of this program read the same place, before and after
    tl.store(values + at[:, None] * SIZE + dims[None, :], mixed, real[:, None] & (dims < SIZE)[None, :])
    tl.store(sums + 2 * at, peak, real)
    tl.store(sums + 2 * at + 1, total, real)
    tl.debug_barrier()


@triton.jit
def _joined(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    later_peak: tl.tensor, later_total: tl.tensor, later_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """An empty state changes no bit of the other."""
    highest = tl.maximum(peak, later_peak)
    share, later_share = tl.exp2(peak - highest), tl.exp2(later_peak - highest)
    mixed = mixed * share[:, None] + later_mixed * later_share[:, None]
    return highest, total * share + later_total * later_share, mixed


@triton.jit
def _finish(
    out: tl.tensor, sinks: tl.tensor, at: tl.tensor, head: tl.tensor, real: tl.tensor, dims: tl.tensor,
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    if sinks is not None:
        total += tl.exp2(tl.where(real, tl.load(sinks + head, real, 0.0) * LOG2_E - peak, 0.0))
    mixed *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    present = real[:, None] & (dims < SIZE)[None, :]
    tl.store(out + at[:, None] * SIZE + dims[None, :], mixed.to(out.dtype.element_ty), present)
