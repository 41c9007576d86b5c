"""Several layers on one input: one product where their weights can be joined, and otherwise as few as can."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import twins
from .interface import After, Kernels, Product
from .quantised import Weight, joinable, joined


def side_by_side(
    kernels: Kernels, weights: Sequence[Weight], bias: Tensor | None, after: After = None
) -> Product:
    """`kernels.linear` of the weights' rows, end to end. `bias` is for all of them."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and joinable([runs[-1][0], weight]):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    if len(runs) == 1:
        return kernels.linear(joined(weights), bias, after)
    biases = [None] * len(runs) if bias is None else bias.split([sum(map(len, run)) for run in runs])
    products = [kernels.linear(joined(run), own) for run, own in zip(runs, biases, strict=True)]
    return twins.followed(lambda x: torch.cat([product(x) for product in products], -1), after, kernels.gate)
