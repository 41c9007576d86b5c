"""Adapters' low-rank terms, on weights that are packed once. Each keeps its own rank."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import After, Gate
from ..low_rank import Correction, Terms
from .activations import STEADY
from .compiler import kernel
from .layers import gate


def low_rank(terms: Terms, after: After = None) -> Correction:
    every = [term for own in terms for term in own]
    dtype, depth = every[0].down.dtype, every[0].down.shape[1]
    kernel("low_rank.cpp", "packing", dtype)(shape := torch.zeros(2, dtype=torch.int64, device="cpu"))
    panels = [_arranged(matrix, *shape.tolist()) for term in every for matrix in (term.down, term.up)]
    places = accumulate(map(len, panels), initial=0)
    table = [(next(places), next(places), len(down), first, len(up)) for down, up, first in every]
    packed = (
        torch.cat(panels),
        shape.new_tensor(table),
        shape.new_tensor([*accumulate(map(len, terms), initial=0)]),
        len(terms),
    )
    add = kernel("low_rank.cpp", "add_terms", dtype)

    def correction(out: Tensor, x: Tensor, adapters: Tensor) -> Tensor:
        add(out, x.contiguous(), adapters, *packed, out.shape[0], depth, out.shape[1])
        if isinstance(after, Gate):
            return gate(out, after)
        return STEADY[functional.gelu](out) if after else out

    return correction


def _arranged(matrix: Tensor, lanes: int, pack: int) -> Tensor:
    padded = functional.pad(matrix, (0, -matrix.shape[1] % pack, 0, -len(matrix) % lanes))
    return padded.unflatten(1, (-1, pack)).unflatten(0, (-1, lanes)).transpose(1, 2).flatten()
