"""What llm-compressor writes: FP8, 4-bit groups and MXFP4, also mixed in one model."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..kernels.quantised import MIDDLE, Quantised
from . import fp8, mxfp4
from .scheme import (
    Found,
    Scheme,
    Settings,
    Tensors,
    Unsupported,
    fitting,
    group_size,
    later,
    layers_with,
    nibbles,
    reordering,
    require,
    taken,
)

_PLACE = "compressed-tensors"
_FORMATS = (
    None,
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)


def read(settings: Settings) -> Scheme:
    require(settings, _PLACE, format=_FORMATS, transform_config=(None,))
    require(settings.get("sparsity_config") or {}, "sparse weights", format=(None, "dense"))
    if not (groups := list((settings.get("config_groups") or {}).values())):
        raise Unsupported(f"{_PLACE} without config_groups")
    blocks: list[fp8.Block] = []
    sizes: list[int] = []
    rounds_inputs, symmetric = True, True
    for group in groups:
        if not isinstance(group, dict) or not (weights := group.get("weights")):
            raise Unsupported(f"{_PLACE} with a config group that describes no weights")
        require(group, _PLACE, format=_FORMATS)
        number, size = _number(weights), group_size(weights.get("group_size"))
        activations = ("float8", "float4") if number == "float4" else ("float8",)
        for side in ("input_activations", "output_activations"):
            if group.get(side) and _number(group[side]) not in activations:
                raise Unsupported(f"{_PLACE} with {_number(group[side])} {side}")
        if number == "float8":
            blocks.append(_block(weights, size))
            rounds_inputs &= bool(group.get("input_activations"))
        elif number == "int4" or (number, size) == ("float4", mxfp4.GROUP):
            require(weights, f"{number} weights", strategy=(None, "group", "channel"))
            sizes.append(size)
            symmetric &= weights.get("symmetric", True) or len(groups) > 1
        else:
            raise Unsupported(f"{_PLACE} with {number} weights" + f" in groups of {size}" * bool(size))

    def take(stored: Tensors) -> Found:
        yield from fp8.take(stored, blocks, rounds_inputs) if blocks else ()
        yield from _take_packed(stored, sizes, symmetric) if sizes else ()

    scaled = rounds_inputs and any(not columns for _, columns in blocks)
    return Scheme(_PLACE, take, scaled)


def _number(arguments: Settings) -> str:
    return f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"


def _block(weights: Settings, size: int) -> fp8.Block:
    require(weights, "FP8", strategy=(None, "tensor", "channel", "group", "block"), symmetric=(None, True))
    if weights.get("strategy") == "block":
        return fp8.block_of(weights.get("block_structure"))
    return (1, size) if size or weights.get("strategy") == "channel" else fp8.TENSOR


def _take_packed(stored: Tensors, sizes: Sequence[int], symmetric: bool) -> Found:
    for layer in layers_with(stored, "_packed"):
        scales = taken(stored, f"{layer}_scale")
        if scales.dtype == torch.uint8:
            yield layer, mxfp4.unread(layer, taken(stored, f"{layer}_packed", torch.uint8), scales)
            continue
        words, shape = taken(stored, f"{layer}_packed", torch.int32), taken(stored, f"{layer}_shape").tolist()
        has_zeros = not symmetric or f"{layer}_zero_point" in stored
        zeros = taken(stored, f"{layer}_zero_point") if has_zeros else None
        group, groups = fitting(layer, sizes, shape[-1], scales.shape[-1]), stored.pop(f"{layer}_g_idx", None)
        yield layer, later(layer, shape, partial(_read, words, scales, zeros, groups, group, shape[-1]))


def _read(
    words: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, group: int, columns: int
) -> Quantised:
    """Zeros are packed along the rows, or by older versions not at all. A g_idx of -1 was never set."""
    if zeros is not None:
        packed = zeros.dtype == torch.int32
        zeros = (
            nibbles(zeros.mT).mT[..., : scales.shape[-2], :] if packed else (zeros + MIDDLE).to(torch.uint8)
        )
    order = None if groups is None or bool((groups == -1).all()) else reordering(groups, group)
    codes = words.view(torch.uint8)[..., : columns // 2]
    return Quantised("uint4", codes, scales, group, torch.float32, zeros, order)
