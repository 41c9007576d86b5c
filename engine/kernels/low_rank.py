"""The low-rank terms that adapters add to a product, and their form in plain torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Term(NamedTuple):
    """x @ down.T @ up.T, for the product's columns from `first` on."""

    down: Tensor  # [rank, depth]
    up: Tensor  # [columns, rank]
    first: int = 0


Terms = Sequence[Sequence[Term]]  # for each adapter, any number that share no column; one has some
# Takes a product's [rows, width], which it may change, its input, and each row's adapter as int32.
Correction = Callable[[Tensor, Tensor, Tensor], Tensor]


def add_terms(terms: Terms, out: Tensor, x: Tensor, adapters: Tensor) -> Tensor:
    for adapter in adapters.unique().tolist():
        rows = torch.nonzero(adapters == adapter)[:, 0]
        for down, up, first in terms[adapter]:
            out[rows, first : first + len(up)] += functional.linear(functional.linear(x[rows], down), up)
    return out


def examples(terms: Terms, random: Callable[..., Tensor]) -> list[tuple[Tensor, ...]]:
    """What to try a kernel on. The product is zero, so that it cannot hide the terms."""
    every = [term for own in terms for term in own]
    width = max(term.first + len(term.up) for term in every)
    x = random(2 * len(terms) + 1, every[0].down.shape[1])
    adapters = torch.arange(len(x), dtype=torch.int32, device=x.device) % len(terms)
    return [(x.new_zeros(len(x), 2 * width), x, adapters)]
