"""FP8 with a scale for each block, as Qwen and DeepSeek publish it, or for each row or tensor."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..kernels.quantised import Quantised, Weight, dense
from ..model_info import ModelError
from .scheme import Found, Scheme, Settings, Tensors, Unsupported, require, whole
from .unread import Unread

Block = tuple[int, int]  # the rows and columns that share a scale; 0 is all

TENSOR, ROW = (0, 0), (1, 0)
_SCALES = ("_scale_inv", "_scale", "_weight_scale")  # despite its name, the first multiplies too


def read(settings: Settings) -> Scheme:
    require(
        settings,
        "FP8",
        fmt=(None, "e4m3"),
        activation_scheme=(None, "dynamic", "static"),
        scale_fmt=(None, "float", "ue8m0"),
        expert_dtype=(None, "fp8"),
    )
    if not settings.get("weight_block_size"):
        return Scheme("FP8", partial(take, blocks=[TENSOR, ROW]), scaled=True)
    block = block_of(settings["weight_block_size"])
    return Scheme("block FP8", partial(take, blocks=[block]))


def block_of(stated: object) -> Block:
    match stated:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise Unsupported(f"FP8 in blocks of {stated}")


def take(stored: Tensors, blocks: Sequence[Block], rounds_inputs: bool = True) -> Found:
    for name in [name for name, codes in stored.items() if codes.dtype == torch.float8_e4m3fn]:
        if (key := next((name + end for end in _SCALES if name + end in stored), None)) is None:
            continue
        codes, scales = stored.pop(name), stored.pop(key)
        if (zeros := stored.pop(f"{name}_zero_point", None)) is not None and zeros.float().any():
            raise ModelError(f"{name} is FP8 with a zero point")
        block = _block(name, codes.shape, scales, blocks)
        yield (
            name,
            Unread(codes.shape, torch.float32, partial(_read, name, codes, scales, block, rounds_inputs)),
        )


def _grid(shape: torch.Size, block: Block) -> tuple[int, ...]:
    return (*shape[:-2], *(-(-length // size) for length, size in zip(shape[-2:], block, strict=True)))


def _block(name: str, shape: torch.Size, scales: Tensor, declared: Sequence[Block]) -> Block:
    def sizes(of: Sequence[int]) -> list[int]:  # writers differ in their axes of length one
        return [size for size in of if size > 1]

    for rows, columns in declared if len(shape) in (2, 3) else ():
        block = (min(rows or shape[-2], shape[-2]), min(columns or shape[-1], shape[-1]))
        if (rows, columns) == ROW and scales.shape == (*shape[:-2], 1, shape[-1]):  # it is stored turned
            return shape[-2], 1
        if sizes(scales.shape) == sizes(_grid(shape, block)) or (block == shape[-2:] and scales.numel() == 1):
            return block
    raise ModelError(f"{name} is {[*shape]} with scales of {[*scales.shape]}, which fits no declared block")


def _read(
    name: str, codes: Tensor, scales: Tensor, block: Block, rounds_inputs: bool, turned: bool
) -> Weight:
    grid = _grid(codes.shape, block)
    scales = scales.view(torch.uint8) if scales.dtype == torch.float8_e8m0fnu else scales
    scales = scales.reshape(grid) if scales.numel() == math.prod(grid) else scales.reshape(()).expand(grid)
    if turned:
        codes, scales, block = codes.mT, scales.mT, block[::-1]
    by_row = scales.repeat_interleave(block[0], -2)[..., : codes.shape[-2], :]
    weight = Quantised(
        "e4m3", codes.view(torch.uint8), by_row, block[1], torch.float32, None, None, rounds_inputs
    )
    weight = whole(name, weight, codes.shape)
    return weight if block[1] > 1 else dense(weight)  # which is smaller than a scale for each number
