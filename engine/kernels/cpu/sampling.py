"""Hands logits to the C++ kernels that pick tokens."""

import torch
from torch import Tensor

from ..interface import Adjusting, Choosing
from .compiler import kernel


def adjust(logits: Tensor, adjusting: Adjusting) -> Tensor:
    biases, repeats, shifts, masks, row_masks = adjusting
    out = torch.empty(logits.shape, dtype=torch.float32)
    entries = [part for each in (biases, repeats, shifts) for part in each or (None, None, None)]
    octets = 0 if masks is None else masks.shape[1]
    adjust_rows = kernel("sampling.cpp", "adjust", logits.dtype)
    adjust_rows(logits.contiguous(), out, *entries, masks, row_masks, octets, *out.shape)
    return out


def choose(logits: Tensor, choosing: Choosing) -> Tensor:
    tokens = torch.empty(len(logits), dtype=torch.int32)
    kernel("sampling.cpp", "choose", logits.dtype)(logits, *choosing, tokens, *logits.shape)
    return tokens
