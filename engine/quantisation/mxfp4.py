"""MXFP4, as gpt-oss has it: 4-bit floats, and a power of two for each 32."""

from functools import partial

import torch
from torch import Tensor

from ..kernels.quantised import Quantised
from .scheme import Found, Scheme, Settings, Tensors, later, layers_with, taken
from .unread import Unread

GROUP = 32


def read(settings: Settings) -> Scheme:
    return Scheme("MXFP4", _take)


def unread(name: str, codes: Tensor, scales: Tensor) -> Unread:
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    return later(name, shape, partial(Quantised, "e2m1", codes, scales, GROUP, torch.float32))


def _take(stored: Tensors) -> Found:
    """gpt-oss keeps its experts as [inputs, outputs], but stores them turned."""
    for name in layers_with(stored, "_blocks"):
        blocks, scales = (taken(stored, f"{name}_{part}", torch.uint8) for part in ("blocks", "scales"))
        turned = unread(name, blocks.flatten(-2), scales).mT
        assert isinstance(turned, Unread)
        yield name, turned
