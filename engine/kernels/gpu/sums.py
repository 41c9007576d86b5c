"""Sums in an order that only the summed sizes decide. torch's also depends on the number of sums."""

import math

import triton
import triton.language as tl
from torch import Tensor


def sum_along(x: Tensor, dim: int) -> Tensor:
    """In float32, rounded once to the type of `x`. `dim` counts from 0, and is not the tokens' own."""
    count, inner = x.shape[dim], math.prod(x.shape[dim + 1 :])
    out = x.new_empty((*x.shape[:dim], *x.shape[dim + 1 :]))
    columns = min(1024, triton.next_power_of_2(inner))
    sum_kernel[(math.prod(x.shape[:dim]), triton.cdiv(inner, columns))](
        x.contiguous(), out, count,
        INNER=inner, TERMS=min(1024 // columns, triton.next_power_of_2(count)), COLUMNS=columns,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def sum_kernel(
    source: tl.tensor, out: tl.tensor, count: tl.tensor,
    INNER: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([TERMS, COLUMNS], tl.float32)
    for first in range(0, count, TERMS):
        term = (first + tl.arange(0, TERMS))[:, None]
        present = (term < count) & (column < INNER)[None, :]
        total += tl.load(source + (row * count + term) * INNER + column[None, :], present, 0.0).to(tl.float32)
    tl.store(out + row * INNER + column, tl.sum(total, 0).to(out.dtype.element_ty), column < INNER)
