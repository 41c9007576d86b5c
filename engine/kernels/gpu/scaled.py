"""torch's product on FP8 tensor cores. Each token's inputs are rounded, with a scale of its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Product
from ..quantised import Quantised, widened


def has_instructions(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def fits(weight: Quantised) -> bool:
    """It takes one scale for each row, and writes bfloat16."""
    by_row = weight.number == "e4m3" and weight.scales.shape[-1] == 1
    return (
        by_row
        and weight.rounds_inputs
        and weight.dtype == torch.bfloat16
        and not any(n % 16 for n in weight.shape)
    )


def linear(weight: Quantised, bias: Tensor | None) -> Product:
    codes, scales = (
        weight.codes.contiguous().view(torch.float8_e4m3fn).T,
        widened(weight.scales).reshape(1, -1).contiguous(),
    )

    def product(x: Tensor) -> Tensor:
        inputs, by_token = rounded(x.reshape(-1, x.shape[-1]))
        out = torch._scaled_mm(inputs, codes, by_token, scales, bias, out_dtype=x.dtype)
        return out.view(*x.shape[:-1], len(weight))

    return product


def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, width] in FP8, and [tokens, 1] scales."""
    codes, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty((len(x), 1), dtype=torch.float32)
    block = min(triton.next_power_of_2(x.shape[1]), 2048)
    rounding_kernel[(len(x),)](x.contiguous(), codes, scales, WIDTH=x.shape[1], BLOCK=block)
    return codes.view(torch.float8_e4m3fn), scales


@triton.jit
def rounding_kernel(
    source: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """To the nearest, ties to even. A row that is not finite gets a scale that is not."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    largest = tl.zeros([BLOCK], tl.int32)  # a size's bits, among which NaN's are the largest
    for first in range(0, WIDTH, BLOCK):
        x = tl.load(source + row * WIDTH + first + columns, first + columns < WIDTH, 0.0).to(tl.float32)
        largest = tl.maximum(largest, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    scale = tl.maximum(tl.max(largest), 0x10000000).to(tl.float32, bitcast=True) / 448.0
    tl.store(scales + row, scale)
    for first in range(0, WIDTH, BLOCK):
        x = tl.load(source + row * WIDTH + first + columns, first + columns < WIDTH, 0.0).to(tl.float32)
        size = tl.minimum(tl.abs(x) / scale, 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # whose last bit is 2^-9
        code = tl.where(size < 0.015625, subnormal, normal) | tl.where(x < 0, 128, 0)
        tl.store(codes + row * WIDTH + first + columns, code.to(tl.uint8), first + columns < WIDTH)
