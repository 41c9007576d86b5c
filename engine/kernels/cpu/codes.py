"""Describes a quantised weight to the C++ products, which read it where it lies."""

from dataclasses import replace
from typing import get_args

import torch

from ..quantised import SCALE_TYPES, Number, Quantised


class Codes:
    """Passed to a kernel, it is a pointer to the struct of codes.h, which numbers things alike."""

    def __init__(self, weight: Quantised) -> None:
        if weight.group < weight.shape[-1] and weight.group % (4 * weight.per_byte):  # one ends within a word
            weight = replace(weight, groups=weight.column_groups())
        self._weight = weight = weight.contiguous()
        parts = (weight.codes, weight.scales, weight.zeros, weight.groups)
        fields = [0 if part is None else part.data_ptr() for part in parts]
        fields += [get_args(Number).index(weight.number), SCALE_TYPES.index(weight.scales.dtype)]
        fields += [weight.shape[-2], weight.group, weight.scales.shape[-1]]
        self.data_ptr = torch.tensor(fields, dtype=torch.int64, device="cpu").data_ptr
