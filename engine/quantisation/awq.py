"""AWQ's 4-bit groups, in the layout that AutoAWQ calls GEMM."""

from functools import partial

import torch
from torch import Tensor

from ..kernels.quantised import Quantised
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
    require,
    taken,
)

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbouring outputs lies in their word


def read(settings: Settings) -> Scheme:
    gemm = (None, "gemm")
    require(
        settings, "AWQ", bits=(None, 4), w_bit=(None, 4), version=gemm, format=gemm, checkpoint_format=gemm
    )
    if settings.get("backend") == "llm-awq":
        raise Unsupported("AWQ in the layout of llm-awq")
    group = group_size(settings.get("group_size", settings.get("q_group_size", 128)))
    return Scheme("AWQ", partial(_take, group=group, has_zeros=settings.get("zero_point", True)))


def _take(stored: Tensors, group: int, has_zeros: bool) -> Found:
    for layer in layers_with(stored, ".qweight"):
        words, scales = taken(stored, f"{layer}.qweight", torch.int32), taken(stored, f"{layer}.scales")
        zeros = (
            taken(stored, f"{layer}.qzeros", torch.int32)
            if has_zeros or f"{layer}.qzeros" in stored
            else None
        )
        columns = len(words)
        own = fitting(layer, [group], columns, len(scales))
        yield (
            f"{layer}.weight",
            later(layer, (8 * words.shape[-1], columns), partial(_read, words, scales, zeros, own)),
        )


def _read(words: Tensor, scales: Tensor, zeros: Tensor | None, group: int) -> Quantised:
    """Stored as [inputs, outputs / 8]."""
    numbers = _by_output(words)
    codes = numbers[0::2] | numbers[1::2] << 4
    return Quantised(
        "uint4", codes.T, scales.T, group, torch.float32, None if zeros is None else _by_output(zeros).T
    )


def _by_output(words: Tensor) -> Tensor:
    return nibbles(words).view(len(words), -1, 8)[..., _PLACES].flatten(-2)
