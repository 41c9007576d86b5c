"""Adapters' low-rank terms, on weights that are packed once. Each keeps its own rank."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import After, Gate
from ..low_rank import Correction, Terms
from .compiler import kernel
from .layers import gate_arguments

_NOTHING, _GELU, _GATE = range(3)  # as low_rank.cpp numbers them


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
    gated = isinstance(after, Gate)
    activation = (_GATE if gated else _GELU if after else _NOTHING, *gate_arguments(after))

    def correction(out: Tensor, x: Tensor, adapters: Tensor) -> Tensor:
        rows, width = out.shape
        activated = out.new_empty((rows, width // 2)) if gated else out
        add(out, x.contiguous(), adapters, *packed, rows, depth, width, activated, *activation)
        return activated

    return correction


def _arranged(matrix: Tensor, lanes: int, pack: int) -> Tensor:
    padded = functional.pad(matrix, (0, -matrix.shape[1] % pack, 0, -len(matrix) % lanes))
    return (
        padded.reshape(len(padded) // lanes, lanes, padded.shape[1] // pack, pack).transpose(1, 2).flatten()
    )
