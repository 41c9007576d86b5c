"""torch computes these in one way for whole vectors, and in another for what is left at a tensor's end."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .compiler import kernel

_SIGMOID, _SILU, _GELU, _TANH_GELU = range(4)  # as layers.cpp numbers them


def _activate(x: Tensor, which: int) -> Tensor:
    out = x.new_empty(x.shape)
    kernel("layers.cpp", "activate", x.dtype)(x.contiguous(), out, x.numel(), which)
    return out


def _sigmoid(input: Tensor) -> Tensor:
    return _activate(input, _SIGMOID)


def _silu(input: Tensor, inplace: bool = False) -> Tensor:
    return input.copy_(_activate(input, _SILU)) if inplace else _activate(input, _SILU)


def _gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return _activate(input, _TANH_GELU if approximate == "tanh" else _GELU)


STEADY: Mapping[Callable[..., Any], Callable[..., Any]] = {
    torch.sigmoid: _sigmoid,
    Tensor.sigmoid: _sigmoid,
    functional.silu: _silu,
    functional.gelu: _gelu,
}
