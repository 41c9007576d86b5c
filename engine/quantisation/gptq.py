"""GPTQ's 4-bit groups, as AutoGPTQ and GPTQModel store them, in any order of columns."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..kernels.quantised import MIDDLE, Quantised
from .scheme import (
    Found,
    Scheme,
    Settings,
    Tensors,
    fitting,
    group_size,
    later,
    layers_with,
    nibbles,
    reordering,
    require,
    taken,
)


def read(settings: Settings) -> Scheme:
    formats = (None, "gptq", "gptq_v2")
    require(
        settings,
        "GPTQ",
        bits=(4,),
        format=formats,
        checkpoint_format=formats,
        is_marlin_format=(None, False),
        pack_dtype=(None, "int32"),
        adapter=(None,),
        rotation=(None,),
    )
    overrides = [own for own in (settings.get("dynamic") or {}).values() if own]  # for some layers
    for own in overrides:
        require(own, "GPTQ", bits=(None, 4))
    groups = [group_size(settings.get("group_size", 128))]
    groups += [group_size(own["group_size"]) for own in overrides if "group_size" in own]
    second = "gptq_v2" in {str(settings.get(name)).lower() for name in ("format", "checkpoint_format")}
    take = partial(_take, sizes=groups, lowered=not second, symmetric=settings.get("sym", True))
    return Scheme("GPTQ", take)


def _take(stored: Tensors, sizes: Sequence[int], lowered: bool, symmetric: bool) -> Found:
    for layer in layers_with(stored, ".qweight"):
        words, zeros = (taken(stored, f"{layer}.{part}", torch.int32) for part in ("qweight", "qzeros"))
        scales, groups = taken(stored, f"{layer}.scales"), stored.pop(f"{layer}.g_idx", None)
        group = fitting(layer, sizes, 8 * len(words), len(scales))
        read = partial(_read, words, scales, zeros, groups, group, lowered, symmetric)
        yield f"{layer}.weight", later(layer, (words.shape[-1], 8 * len(words)), read)


def _read(
    words: Tensor,
    scales: Tensor,
    zeros: Tensor,
    groups: Tensor | None,
    group: int,
    lowered: bool,
    symmetric: bool,
) -> Quantised:
    """Stored as [inputs / 8, outputs]. The first format takes one from each zero, borrowing within a word."""
    zeros = nibbles(zeros + 0x11111111 if lowered else zeros).T
    kept = None if symmetric and bool((zeros == MIDDLE).all()) else zeros
    codes = words.T.contiguous().view(torch.uint8)
    return Quantised("uint4", codes, scales.T, group, torch.float32, kept, reordering(groups, group))
