"""Adapters' low-rank terms. The grids are fixed: a program takes some neighbouring rows, and goes through
the adapters that it finds among them. Each sum runs in one order, whatever the other rows."""

import math
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ..interface import After, Gate
from ..low_rank import Correction, Terms
from .layers import gate

_ROWS, _RANKS, _COLUMNS, _STEP = 32, 16, 128, 64  # of a block
_SPAN = 1024  # of the depth, for one program: a few rows would otherwise leave most of the device idle


def low_rank(terms: Terms, after: After = None) -> Correction:
    every = [term for own in terms for term in own]
    depth, most_terms = every[0].down.shape[1], max(map(len, terms))
    blocks = [triton.cdiv(len(term.down), _RANKS) for term in every]
    unit = math.gcd(16, *(size for term in every for size in (term.first, len(term.up))))  # aligns the loads
    downs = torch.cat([functional.pad(down, (0, 0, 0, -len(down) % _RANKS)) for down, _, _ in every])
    padded = [functional.pad(up, (0, -up.shape[1] % _RANKS)) for _, up, _ in every]
    ups = [up.unflatten(1, (-1, _RANKS)).transpose(0, 1).flatten(0, 1) for up in padded]
    places = zip(accumulate(blocks, initial=0), accumulate(map(len, ups), initial=0), strict=True)
    entries = (
        (*place, count, term.first // unit, len(term.up) // unit)
        for place, count, term in zip(places, blocks, every, strict=False)
    )
    listed = [[next(entries) for _ in own] + [(0,) * 5] * (most_terms - len(own)) for own in terms]
    table, all_ups = torch.tensor(listed, dtype=torch.int32, device=downs.device), torch.cat(ups)
    most_blocks, spans = max(blocks), triton.cdiv(depth, _SPAN)
    column_blocks = triton.cdiv(max(len(term.up) for term in every), _COLUMNS)
    shared = {"TERMS": most_terms, "BLOCKS": most_blocks, "SPANS": spans, "ROWS": _ROWS, "RANKS": _RANKS}

    def correction(out: Tensor, x: Tensor, adapters: Tensor) -> Tensor:
        rows, tiles = len(x), triton.cdiv(len(x), _ROWS)
        narrowed = x.new_empty((rows, most_terms, most_blocks, spans, _RANKS), dtype=torch.float32)
        narrow_kernel[(tiles, most_terms * most_blocks, spans)](
            x.contiguous(), downs, table, adapters, narrowed, rows,
            DEPTH=depth, SPAN=min(_SPAN, depth), STEP=_STEP, **shared,
        )  # fmt: skip
        widen_kernel[(tiles, most_terms, column_blocks)](
            narrowed, all_ups, table, adapters, out, rows,
            WIDTH=out.shape[1], UNIT=unit, COLUMNS=_COLUMNS, **shared,
        )  # fmt: skip
        if isinstance(after, Gate):
            return gate(out, after)
        return functional.gelu(out) if after else out

    return correction


@triton.jit(do_not_specialize=["rows"])
def narrow_kernel(
    source: tl.tensor, downs: tl.tensor, table: tl.tensor, adapters: tl.tensor, narrowed: tl.tensor,
    rows: tl.tensor, DEPTH: tl.constexpr, SPAN: tl.constexpr, STEP: tl.constexpr,
    TERMS: tl.constexpr, BLOCKS: tl.constexpr, SPANS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    """`table` is [adapters, TERMS, 5]: where a term starts in `downs` and in `ups`, its blocks of ranks,
    and its first column and their number, in units."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    term, block, span = tl.program_id(1) // BLOCKS, tl.program_id(1) % BLOCKS, tl.program_id(2)
    own, ranks = tl.load(adapters + row, row < rows, -1), tl.arange(0, RANKS)
    adapter = tl.max(own)
    while adapter >= 0:
        entry, taken = table + (adapter * TERMS + term) * 5, (own == adapter)[:, None]
        if block < tl.load(entry + 2):
            down_rows = (tl.load(entry) + block).to(tl.int64) * RANKS + ranks
            total = tl.zeros([ROWS, RANKS], tl.float32)
            for done in range(0, SPAN, STEP):
                depths = span * SPAN + done + tl.arange(0, STEP)
                x = tl.load(source + row[:, None] * DEPTH + depths[None, :], taken & (depths < DEPTH), 0.0)
                down_at = downs + down_rows[None, :] * DEPTH + depths[:, None]
                total = tl.dot(
                    x, tl.load(down_at, depths[:, None] < DEPTH, 0.0), total, input_precision="ieee"
                )
            place = ((row * TERMS + term) * BLOCKS + block) * SPANS + span
            tl.store(narrowed + place[:, None] * RANKS + ranks[None, :], total, taken)
        adapter = tl.max(tl.where(own < adapter, own, -1))


@triton.jit(do_not_specialize=["rows"])
def widen_kernel(
    narrowed: tl.tensor, ups: tl.tensor, table: tl.tensor, adapters: tl.tensor, out: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, UNIT: tl.constexpr, COLUMNS: tl.constexpr,
    TERMS: tl.constexpr, BLOCKS: tl.constexpr, SPANS: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    term, start = tl.program_id(1), tl.program_id(2) * COLUMNS
    own, ranks = tl.load(adapters + row, row < rows, -1), tl.arange(0, RANKS)
    column = start + tl.arange(0, COLUMNS)
    adapter = tl.max(own)
    while adapter >= 0:
        entry, taken = table + (adapter * TERMS + term) * 5, (own == adapter)[:, None]
        columns = tl.load(entry + 4) * UNIT
        if start < columns:
            inside = (column < columns)[None, :]
            total = tl.zeros([ROWS, COLUMNS], tl.float32)
            for block in range(tl.load(entry + 2)):
                place = ((row * TERMS + term) * BLOCKS + block) * SPANS
                x = tl.zeros([ROWS, RANKS], tl.float32)
                for span in range(SPANS):
                    x += tl.load(narrowed + (place + span)[:, None] * RANKS + ranks[None, :], taken, 0.0)
                up_rows = (tl.load(entry + 1) + block * columns + column).to(tl.int64)
                up = tl.load(ups + up_rows[None, :] * RANKS + ranks[:, None], inside, 0.0)
                total = tl.dot(x.to(up.dtype), up, total, input_precision="ieee")
            out_at = out + row[:, None] * WIDTH + (tl.load(entry + 3) * UNIT + column)[None, :]
            total += tl.load(out_at, taken & inside, 0.0).to(tl.float32)
            tl.store(out_at, total.to(out.dtype.element_ty), taken & inside)
        adapter = tl.max(tl.where(own < adapter, own, -1))
