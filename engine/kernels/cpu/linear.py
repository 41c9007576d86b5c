"""Matrix products on weights that are packed once: by our kernel, or by oneDNN where the bits may vary."""

import functools
import platform
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...model_info import Quantization
from .. import twins
from ..interface import After, Experts, Gate, Mixture, Product
from ..quantised import Quantised, Weight
from .codes import Codes
from .compiler import kernel
from .layers import gate, gate_arguments

_NOTHING, _GELU, _SQUARED_RELU, _GATE = range(4)  # as linear.cpp numbers them


class Arithmetic(NamedTuple):
    reproducible: bool = True
    quantize: Quantization | None = None


_EXACT = Arithmetic()


def linear(weight: Weight, bias: Tensor | None, after: After = None, how: Arithmetic = _EXACT) -> Product:
    if isinstance(weight, Tensor) and _leaves_to_onednn(weight.dtype, how):
        return pack_onednn(weight, bias, after)
    halves = 2 if isinstance(after, Gate) else 1
    width, depth = len(weight) // halves, weight.shape[1]
    packed = _pack(weight, bias, halves, how)
    multiply = _kernel("linear", weight.dtype, how)
    activation = _activation(after, _GELU if after else _NOTHING)

    def product(x: Tensor) -> Tensor:
        out = x.new_empty((*x.shape[:-1], width))
        multiply(x.contiguous(), *packed, out, x.numel() // depth, depth, width, *activation)
        return out

    return product


def experts(weights: Experts, how: Arithmetic = _EXACT) -> Mixture:
    if all(isinstance(stack, Tensor) for stack in weights[:2]) and _leaves_to_onednn(weights.up.dtype, how):
        return twins.experts(weights, functools.partial(linear, how=how), gate)
    count, width, inner = weights.down.shape
    up = _pack(weights.up, weights.up_bias, 2 if weights.gate else 1, how)
    down = _pack(weights.down, weights.down_bias, 1, how)
    mix, activation = _kernel("experts", weights.up.dtype, how), _activation(weights.gate, _SQUARED_RELU)

    def mixture(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        out, pairs = x.new_empty(x.shape), chosen.numel()
        mix(
            x.contiguous(), chosen.long().contiguous(), shares.float().contiguous(), *up, *down,
            x.new_empty((pairs, inner)), x.new_empty((pairs, width)), out,
            *chosen.shape, count, width, inner, *activation,
        )  # fmt: skip
        return out

    return mixture


def pack_onednn(weight: Tensor, bias: Tensor | None, after: After = None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 128)
    fused, variant = ("gelu", "none") if after == "gelu" else ("none", "")

    def product(x: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, fused, [], variant)
        return out

    return twins.followed(product, None if after == "gelu" else after, gate)


def _leaves_to_onednn(dtype: torch.dtype, how: Arithmetic) -> bool:
    """Its sums run in an order that depends on the batch. On x86 it stalls on float32 weights from memory."""
    if how.reproducible or how.quantize or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32 and platform.machine() != "x86_64"


def _kernel(name: str, dtype: torch.dtype, how: Arithmetic) -> Callable[..., None]:
    return kernel("linear.cpp", name, dtype, BYTES=int(how.quantize == "int8"), TILES=int(_may_use_amx()))


@functools.cache
def _may_use_amx() -> bool:
    return torch.cpu._init_amx()  # Linux wants to be asked


def _activation(after: After, otherwise: int) -> tuple[int, bool, float, float, float]:
    return _GATE if isinstance(after, Gate) else otherwise, *gate_arguments(after)


def _pack(
    weight: Weight, bias: Tensor | None, halves: int, how: Arithmetic
) -> tuple[Tensor | None, Codes | None, Tensor]:
    """Panels of weights or else their codes, and of each column's terms.

    With a gate, each panel has some of both halves.
    """
    _kernel("packing", weight.dtype, how)(shape := torch.zeros(4, dtype=torch.int64, device="cpu"))
    columns, pack, step, limit = shape.tolist()
    terms = [torch.zeros(weight.shape[:-1], device="cpu") if bias is None else bias]
    if how.quantize:
        assert isinstance(weight, Tensor), "a quantised checkpoint is not rounded again"
        scales = weight.abs().amax(-1).float().clamp_(min=1e-30) / limit
        weight = (weight / scales[..., None]).round_().to(torch.int8)
        terms += [scales, weight.sum(-1)]

    def arrange(rows: Tensor, step: int, pack: int) -> Tensor:
        rows, each = rows.unflatten(-2, (halves, -1)), columns // halves
        if any(spare := (0, -rows.shape[-1] % step, 0, -rows.shape[-2] % each)):
            rows = functional.pad(rows, spare)
        rows = rows.unflatten(-1, (-1, pack)).unflatten(-3, (-1, each))
        return rows.movedim(-5, -4).movedim(-2, -4).contiguous()  # [..., panels, depth, halves, each, pack]

    by_column = arrange(torch.stack([term.float() for term in terms], -1), 1, 1)
    if isinstance(weight, Quantised):
        return None, Codes(weight), by_column
    return arrange(weight, step, pack), None, by_column
