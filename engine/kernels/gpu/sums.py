"""Sums in an order that only the summed sizes decide. torch's also depends on the number of sums."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional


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


def _is_last(x: Tensor, dim: Any) -> bool:
    dims = list(dim) if isinstance(dim, tuple | list) else [dim]
    return x.dim() > 1 and dims in ([-1], [x.dim() - 1]) and x.is_floating_point() and x.element_size() <= 4


def _reduce(mean: bool, input: Tensor, dim: Any = None, keepdim: bool = False, **named: Any) -> Tensor:
    if not _is_last(input, dim) or set(named) - {"dtype"}:
        return (torch.mean if mean else torch.sum)(input, dim, keepdim, **named)
    total = sum_along(input.float(), input.dim() - 1)
    total = (total / input.shape[-1] if mean else total).to(named.get("dtype") or input.dtype)
    return total[..., None] if keepdim else total


def _normalize(input: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: Any = None) -> Tensor:
    if p != 2 or out is not None or not _is_last(input, dim):
        return functional.normalize(input, p, dim, eps, out)
    length = sum_along(input.float().square(), input.dim() - 1).sqrt().clamp(min=eps)
    return (input / length[..., None]).to(input.dtype)


# For transformers' routers and norms, and for embeddings. CUDA's softmax and LayerNorm go row by row.
STEADY: Mapping[Callable[..., Any], Callable[..., Any]] = {
    torch.sum: functools.partial(_reduce, False),
    Tensor.sum: functools.partial(_reduce, False),
    torch.mean: functools.partial(_reduce, True),
    Tensor.mean: functools.partial(_reduce, True),
    functional.normalize: _normalize,
}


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
