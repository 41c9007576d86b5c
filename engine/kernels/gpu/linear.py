"""A matrix product that takes quantised weights, and sums in one order however many rows there are."""

import bisect
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import After, Gate, Product
from ..quantised import Weight
from .codes import arguments, decoded, form_of
from .layers import gate_constants, gated
from .tuning import CHECKED_OUTPUTS, Trial, Tuner, random_like

_ROWS = (32, 128, 256, 512, 1024, 4096)  # blocks are chosen for each; the last stands for any more
_LEAST_TUNED_WIDTH = 128
_MOST_TIMED_OUTPUTS = 2**27


class Blocks(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int


def depth_step(dtype: torch.dtype) -> int:
    """The same for all blocks, since it could change the order of a sum."""
    return 32 if dtype == torch.float32 else 64


def candidates(dtype: torch.dtype, gate: bool) -> list[Blocks]:
    """The first fits the 99 KB of shared memory of smaller cards. A gate reads two columns for each."""
    if dtype == torch.float32:
        shapes = [(32, 64, 4, 2), (16, 32, 4, 3), (64, 64, 4, 2), (128, 64, 8, 2)]
    else:
        shapes = [
            (64, 128, 4, 4), (16, 32, 2, 6), (32, 64, 4, 6), (64, 32, 4, 6), (64, 64, 4, 6), (128, 64, 4, 5),
            (128, 128, 4, 3), (128, 128, 8, 5), (128, 256, 8, 3), (128, 256, 8, 4),
        ]  # fmt: skip
    return [Blocks(rows, columns // 2 if gate else columns, *rest) for rows, columns, *rest in shapes]


def linear(weight: Weight, bias: Tensor | None, after: After, tuner: Tuner) -> Product:
    weight, bias = weight.contiguous(), None if bias is None else bias.contiguous()
    gate = after if isinstance(after, Gate) else None
    width, depth = len(weight) // (2 if gate else 1), weight.shape[1]
    step = depth_step(weight.dtype)
    constants: dict[str, Any] = gate_constants(gate or Gate("silu"))
    constants |= {"THEN": "gate" if gate else after or "", "STEP": step, "RAGGED": depth % step > 0}
    constants |= arguments(weight)
    like = torch.empty(0, dtype=weight.dtype, device=weight.device)

    def run(x: Tensor, blocks: Blocks, compile_only: bool = False) -> Tensor:
        out = x.new_empty((len(x), width))
        linear_kernel.run(
            x, bias, out, len(x), width, depth, **constants,
            ROWS=blocks.rows, COLUMNS=blocks.columns, num_warps=blocks.warps, num_stages=blocks.stages,
            grid=(triton.cdiv(len(x), blocks.rows) * triton.cdiv(width, blocks.columns),),
            warmup=compile_only, enable_fp_fusion=False,
        )  # fmt: skip
        return out

    def trial(rows: int) -> Trial:
        timed = random_like(like, min(rows, _MOST_TIMED_OUTPUTS // width), depth)
        checked = functools.partial(run, random_like(like, max(CHECKED_OUTPUTS // width, 160), depth))
        return Trial(functools.partial(run, timed), checked, lambda: checked(shapes[0]))

    shapes = candidates(weight.dtype, gate is not None)[: None if width >= _LEAST_TUNED_WIDTH else 1]
    work = ("linear", width, depth, *form_of(weight), bias is not None, after)
    chosen = [tuner.choose((*work, rows), shapes, functools.partial(trial, rows)) for rows in _ROWS]

    def product(x: Tensor) -> Tensor:
        rows = x.reshape(-1, depth).contiguous()
        return run(rows, chosen[bisect.bisect_left(_ROWS[:-1], len(rows))]).view(*x.shape[:-1], width)

    return product


@triton.jit(do_not_specialize=["rows"])
def linear_kernel(
    source: tl.tensor, biases: tl.tensor, out: tl.tensor, rows: tl.tensor, width: tl.tensor, depth: tl.tensor,
    weights: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor,
    NUMBER: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr, THEN: tl.constexpr,
    TANH_GELU: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    """Programs go down bands of eight tiles, so that those which run together read the same data."""
    per_band = 8 * ((width + COLUMNS - 1) // COLUMNS)
    top, within = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, ROWS) - top, 8)
    row = ((top + within % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    column = within // height * COLUMNS + tl.arange(0, COLUMNS)
    total = multiplied(
        source, row % rows, weights, biases, (column % width).to(tl.int64), width, depth,
        scales, zeros, groups, NUMBER, GROUP, COUNT,
        THEN, TANH_GELU, SLOPE, LIMIT, SHIFT, ROWS, COLUMNS, STEP, RAGGED,
    )  # fmt: skip
    present = (row < rows)[:, None] & (column < width)[None, :]
    tl.store(out + (row * width)[:, None] + column[None, :], total.to(out.dtype.element_ty), present)


@triton.jit
def multiplied(
    source: tl.tensor, source_rows: tl.tensor, weights: tl.tensor, biases: tl.tensor, weight_rows: tl.tensor,
    width: tl.tensor, depth: tl.tensor, scales: tl.tensor, zeros: tl.tensor, groups: tl.tensor,
    NUMBER: tl.constexpr, GROUP: tl.constexpr, COUNT: tl.constexpr, THEN: tl.constexpr,
    TANH_GELU: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile in float32, after its bias and activation. What a gate opens lies `width` rows further on."""
    depths = tl.arange(0, STEP)
    x_at = source + (source_rows * depth)[:, None] + depths[None, :]
    weight_at = weights + (weight_rows * depth)[None, :] + depths[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    up = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, depth, STEP):
        inside = done + depths < depth if RAGGED else tl.full([STEP], 1, tl.int1)
        x = tl.load(x_at + done, inside[None, :], 0.0)
        if NUMBER == "":
            weight = tl.load(weight_at + done, inside[:, None], 0.0)
        else:
            weight = decoded(
                weights, scales, zeros, groups, weight_rows, done, depth,
                NUMBER, GROUP, COUNT, COLUMNS, STEP, RAGGED,
            ).to(x.dtype).T  # fmt: skip
        total = tl.dot(x, weight, total, input_precision="ieee")
        if THEN == "gate":
            if NUMBER == "":
                weight = tl.load(weight_at + width * depth + done, inside[:, None], 0.0)
            else:
                weight = decoded(
                    weights, scales, zeros, groups, weight_rows + width, done, depth,
                    NUMBER, GROUP, COUNT, COLUMNS, STEP, RAGGED,
                ).to(x.dtype).T  # fmt: skip
            up = tl.dot(x, weight, up, input_precision="ieee")
    if biases is not None:
        total += tl.load(biases + weight_rows).to(tl.float32)[None, :]
        if THEN == "gate":
            up += tl.load(biases + width + weight_rows).to(tl.float32)[None, :]
    if THEN == "gate":
        total = gated(total, up, TANH_GELU, SLOPE, LIMIT, SHIFT)
    elif THEN == "gelu":
        total = 0.5 * total * (1 + tl.erf(total * 0.7071067811865476))
    elif THEN == "squared relu":
        total = tl.where(total < 0, 0.0, total * total)
    return total
