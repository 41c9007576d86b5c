"""Matrix products on weights that are packed once: by our kernel for float32 on x86, else by oneDNN."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from . import obstacle
from .compiler import kernel

Product = Callable[[Tensor], Tensor]
_COLUMNS = {"AVX2": 16, "AVX512": 32}  # two vectors


def pack(weight: Tensor, bias: Tensor | None, gelu: bool) -> Product | None:
    """x -> x @ weight.T + bias, then GELU if asked. None where packing gains nothing."""
    single = weight.dtype == torch.float32
    columns = _COLUMNS.get(torch.backends.cpu.get_cpu_capability())
    if single and columns and weight.shape[1] % 4 == 0 and obstacle(weight.dtype) is None:
        return pack_own(weight, bias, gelu, columns)
    if torch.backends.mkldnn.is_available() and (
        single or (weight.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ):
        return pack_onednn(weight, bias, gelu)
    return None


def pack_own(weight: Tensor, bias: Tensor | None, gelu: bool, columns: int) -> Product:
    width, depth = weight.shape
    spare = -width % columns
    padded = functional.pad(weight, (0, 0, 0, spare)) if spare else weight
    panels = padded.unflatten(0, (-1, columns)).transpose(1, 2).contiguous()
    offsets = functional.pad(weight.new_zeros(width) if bias is None else bias, (0, spare))
    multiply = kernel("linear.cpp", "linear", weight.dtype, COLUMNS=columns)

    def product(x: Tensor) -> Tensor:
        out = x.new_empty((*x.shape[:-1], width))
        multiply(x.contiguous(), panels, offsets, out, x.numel() // depth, depth, width, gelu)
        return out

    return product


def pack_onednn(weight: Tensor, bias: Tensor | None, gelu: bool) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 128)
    after, variant = ("gelu", "none") if gelu else ("none", "")
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, after, [], variant)
