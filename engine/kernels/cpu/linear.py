"""Matrix products on weights that are packed once: by our kernel for float32 on x86, else by oneDNN."""

import torch
from torch import Tensor
from torch.nn import functional

from .. import twins
from ..interface import After, Experts, Gate, Mixture, Product
from .compiler import kernel
from .layers import gate, gate_arguments

_COLUMNS = {"AVX2": 16, "AVX512": 32}  # two vectors


def linear(weight: Tensor, bias: Tensor | None, after: After = None) -> Product:
    if isinstance(after, Gate):
        return twins.followed(linear(weight, bias), after, gate)
    gelu = after == "gelu"
    if columns := _own_columns(weight):
        return pack_own(weight, bias, gelu, columns)
    if torch.backends.mkldnn.is_available() and (
        weight.dtype == torch.float32
        or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ):
        return pack_onednn(weight, bias, gelu)
    return twins.linear(weight, bias, after)


def experts(weights: Experts) -> Mixture:
    if (columns := _own_columns(weights.up)) and _own_columns(weights.down):
        return pack_own_experts(weights, columns)
    return twins.experts(weights, linear, gate)


def _own_columns(weight: Tensor) -> int | None:
    suits = weight.dtype == torch.float32 and weight.shape[-1] % 4 == 0
    return _COLUMNS.get(torch.backends.cpu.get_cpu_capability()) if suits else None


def _panels(weight: Tensor, bias: Tensor | None, columns: int, parts: int = 1) -> tuple[Tensor, Tensor]:
    """[..., panels, depth, columns], and the bias in the same order. Each panel has some of every part."""

    def arrange(rows: Tensor) -> Tensor:
        rows, each = rows.unflatten(-2, (parts, -1)), columns // parts
        if spare := -rows.shape[-2] % each:
            rows = functional.pad(rows, (0, 0, 0, spare))
        rows = rows.unflatten(-2, (-1, each))
        return rows.movedim(-4, -3).movedim(-1, -3).contiguous()

    offsets = weight.new_zeros(weight.shape[:-1]) if bias is None else bias
    return arrange(weight), arrange(offsets[..., None])


def pack_own(weight: Tensor, bias: Tensor | None, gelu: bool, columns: int) -> Product:
    width, depth = weight.shape
    panels, offsets = _panels(weight, bias, columns)
    multiply = kernel("linear.cpp", "linear", weight.dtype, COLUMNS=columns)

    def product(x: Tensor) -> Tensor:
        out = x.new_empty((*x.shape[:-1], width))
        multiply(x.contiguous(), panels, offsets, out, x.numel() // depth, depth, width, gelu)
        return out

    return product


def pack_own_experts(weights: Experts, columns: int) -> Mixture:
    count, width, inner = weights.down.shape
    up = _panels(weights.up, weights.up_bias, columns, parts=2 if weights.gate else 1)
    down = _panels(weights.down, weights.down_bias, columns)
    activation = (weights.gate is not None, *gate_arguments(weights.gate or Gate("silu")))
    mix = kernel("linear.cpp", "experts", torch.float32, COLUMNS=columns)

    def mixture(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        out, pairs = x.new_empty(x.shape), chosen.numel()
        mix(
            x.contiguous(), chosen.long().contiguous(), shares.float().contiguous(), *up, *down,
            x.new_empty((pairs, inner)), x.new_empty((pairs, width)), out,
            *chosen.shape, count, width, inner, torch.get_num_threads(), *activation,
        )  # fmt: skip
        return out

    return mixture


def pack_onednn(weight: Tensor, bias: Tensor | None, gelu: bool) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 128)
    after, variant = ("gelu", "none") if gelu else ("none", "")
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, after, [], variant)
