"""The ways to take one rank's slice of a weight. A slice shares no memory with the whole."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from ..model_info import ModelError
from .low_rank import Term
from .quantised import Quantised, Weight, joined


@dataclass(frozen=True, slots=True)
class Outputs:
    """Some of a layer's outputs, end to end. A rank computes each of them in full."""

    ranges: tuple[range, ...]
    whole: int
    axis: int = 0  # of a plain tensor; a quantised one has its outputs in rows

    def __call__(self, weight: Weight) -> Weight:
        if isinstance(weight, Quantised):
            return joined([weight.narrow(-2, kept.start, len(kept)) for kept in self.ranges]).clone()
        return torch.cat([weight.narrow(self.axis, kept.start, len(kept)) for kept in self.ranges], self.axis)


@dataclass(frozen=True, slots=True)
class Inputs:
    """Some of a layer's inputs. Its outputs are the sum of every rank's."""

    kept: range
    whole: int
    axis: int  # of a plain tensor

    def __call__(self, weight: Weight) -> Weight:
        if isinstance(weight, Quantised):
            return weight.narrow(-1, self.kept.start, len(self.kept)).clone()
        part = weight.narrow(self.axis, self.kept.start, len(self.kept))
        return part.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True, slots=True)
class Once:
    """The bias of a layer that is summed. One rank adds it."""

    here: bool

    def __call__(self, bias: Weight) -> Weight:
        assert isinstance(bias, Tensor)
        return bias.clone() if self.here else torch.zeros_like(bias)


Cut = Outputs | Inputs | Once


# For what an adapter brings, which is whole. A module that is split has `cuts`, by its parameters' names.


def cut_of(module: Any, name: str) -> Cut | None:
    cut: Cut | None = vars(module).get("cuts", {}).get(name)
    return cut


def whole_sizes(module: Any, name: str, outputs: int, inputs: int) -> tuple[int, int]:
    """Of a matrix whose slice has these."""
    cut = cut_of(module, name)
    if isinstance(cut, Outputs):
        return cut.whole, inputs
    return outputs, cut.whole if isinstance(cut, Inputs) else inputs


def own_part(module: Any, name: str, whole: Tensor) -> Tensor:
    """Of a tensor with the parameter's whole shape."""
    cut = cut_of(module, name)
    if isinstance(cut, Outputs | Inputs) and whole.shape[cut.axis : cut.axis + 1] != (cut.whole,):
        raise ModelError(f"an adapter's {name} of shape {[*whole.shape]} was made for another model")
    return cast(Tensor, cut(whole)) if cut else whole


def own_term(module: Any, name: str, term: Term) -> Term:
    """A low-rank term is cut as its matrix is. It may cover only some of the outputs."""
    cut, (down, up, first) = cut_of(module, name), term
    if isinstance(cut, Inputs):
        return Term(down[:, cut.kept.start : cut.kept.stop].contiguous(), up, first)
    if isinstance(cut, Outputs):
        rows = [up[max(kept.start - first, 0) : max(kept.stop - first, 0)] for kept in cut.ranges]
        return Term(down, torch.cat(rows), sum(len(kept) for kept in cut.ranges if kept.stop <= first))
    return term
