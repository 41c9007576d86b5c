"""A mixture of experts as two grouped products. The grid is fixed, and each program finds its own expert."""

import bisect
import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Experts, Gate, Mixture
from .codes import arguments, form_of
from .layers import gate_constants
from .linear import Blocks, depth_step, multiplied
from .sums import sum_along
from .tuning import CHECKED_OUTPUTS, Trial, Tuner, random_like

_LOADS = (16, 64, 256)  # rows for each expert; blocks are chosen for each, and the last stands for any more


def candidates(load: int, dtype: torch.dtype, reproducible: bool) -> list[Blocks]:
    """Few rows only stream the weights. The first fits the 99 KB of shared memory of smaller cards."""
    if dtype == torch.float32:
        return [Blocks(16, 64, 4, 2), Blocks(32, 64, 4, 2)]
    usual, few = Blocks(64, 64, 4, 3), Blocks(16, 64, 4, 4)
    first = [few, usual] if load == _LOADS[0] and not reproducible else [usual, few]
    return [*first, Blocks(32, 128, 4, 4), Blocks(64, 128, 4, 4), Blocks(128, 128, 8, 3)]


def experts(weights: Experts, tuner: Tuner) -> Mixture:
    up, down = weights.up.contiguous(), weights.down.contiguous()
    up_bias, down_bias = (bias if bias is None else bias.contiguous() for bias in weights[3:])
    count, width, inner = weights.down.shape
    bounds, dtype = torch.arange(count + 1, device=weights.up.device), weights.up.dtype
    after = "gate" if weights.gate else "squared relu"
    constants = gate_constants(weights.gate or Gate("silu"))

    def run(x: Tensor, chosen: Tensor, shares: Tensor, blocks: Blocks, compile_only: bool = False) -> Tensor:
        pairs = chosen.numel()
        ranked, order = chosen.flatten().sort()
        starts = torch.searchsorted(ranked, bounds)
        tiles = pairs // blocks.rows + min(count, pairs)  # each expert may end in a tile that is not full
        hidden, each = x.new_empty((pairs, inner)), x.new_empty((pairs, width))
        for source, weight, bias, factors, out, per_row, then in (
            (x.contiguous(), up, up_bias, None, hidden, chosen.shape[1], after),
            (hidden, down, down_bias, shares.contiguous(), each, 1, "share"),
        ):
            experts_kernel.run(
                source, bias, factors, out, order, starts, per_row, **arguments(weight),
                EXPERTS=count, PADDED_EXPERTS=triton.next_power_of_2(count),
                DEPTH=source.shape[1], WIDTH=out.shape[1], THEN=then, **constants,
                ROWS=blocks.rows, COLUMNS=blocks.columns, STEP=depth_step(dtype),
                num_warps=blocks.warps, num_stages=blocks.stages, enable_fp_fusion=not tuner.reproducible,
                grid=(tiles * triton.cdiv(out.shape[1], blocks.columns),), warmup=compile_only,
            )  # fmt: skip
        return each.view(*chosen.shape, width)

    def routed(pairs: int) -> "functools.partial[Tensor]":
        x = random_like(bounds.to(dtype), triton.cdiv(pairs, 4), width)
        shares, chosen = random_like(x, len(x), count).topk(min(count, 4))
        return functools.partial(run, x, chosen, shares)

    def trial(load: int, default: Blocks) -> Trial:
        checked = routed(triton.cdiv(CHECKED_OUTPUTS, min(width, inner)))
        return Trial(routed(load * count * 3 // 4), checked, lambda: checked(default))

    work = ("experts", count, width, inner, *form_of(up), *form_of(down), weights.gate, up_bias is not None)
    best = []
    for load in _LOADS:
        shapes = candidates(load, dtype, tuner.reproducible)
        best.append(tuner.choose((*work, load), shapes, functools.partial(trial, load, shapes[0])))

    def mixture(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        blocks = best[bisect.bisect_left(_LOADS[:-1], chosen.numel() / count)]
        return sum_along(run(x, chosen, shares, blocks), 1)

    return mixture


@triton.jit(do_not_specialize=["pairs_per_row"])
def experts_kernel(
    source: tl.tensor, biases: tl.tensor, shares: tl.tensor, out: tl.tensor,
    order: tl.tensor, starts: tl.tensor, pairs_per_row: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor,
    NUMBER: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, THEN: tl.constexpr,
    TANH_GELU: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """A pair is a token and one of its experts. `order` sorts them by expert, and `starts` parts them."""
    tile, column_tile = (
        tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS),
        tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS),
    )
    everyone = tl.arange(0, PADDED_EXPERTS)
    listed = everyone < EXPERTS
    tiles = tl.cdiv(tl.load(starts + everyone + 1, listed, 0) - tl.load(starts + everyone, listed, 0), ROWS)
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int64))
    if expert < EXPERTS:
        ranks = (
            tl.load(starts + expert)
            + (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS
            + tl.arange(0, ROWS)
        )
        real = ranks < tl.load(starts + expert + 1)
        pair = tl.load(order + ranks, real, 0)
        columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
        weight_rows = expert * (2 * WIDTH if THEN == "gate" else WIDTH) + columns % WIDTH
        own_groups = groups if groups is None else groups + expert * DEPTH
        total = multiplied(
            source, pair // pairs_per_row, weights, biases, weight_rows, WIDTH, DEPTH,
            scales, zeros, own_groups, NUMBER, GROUP, COUNT,
            THEN, TANH_GELU, SLOPE, LIMIT, SHIFT, ROWS, COLUMNS, STEP, DEPTH % STEP > 0,
        )  # fmt: skip
        if THEN == "share":
            total *= tl.load(shares + pair).to(tl.float32)[:, None]
        present = real[:, None] & (columns < WIDTH)[None, :]
        tl.store(out + (pair * WIDTH)[:, None] + columns[None, :], total.to(out.dtype.element_ty), present)
