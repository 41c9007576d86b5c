"""The ways to take one rank's slice of a weight. A slice shares no memory with the whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.quantised import Quantised, Weight, joined


@dataclass(frozen=True, slots=True)
class Outputs:
    """Some of a layer's outputs, end to end. A rank computes each of them in full."""

    ranges: tuple[range, ...]
    axis: int = 0  # of a plain tensor; a quantised one has its outputs in rows

    def __call__(self, weight: Weight) -> Weight:
        if isinstance(weight, Quantised):
            return joined([weight.narrow(-2, kept.start, len(kept)) for kept in self.ranges]).clone()
        return torch.cat([weight.narrow(self.axis, kept.start, len(kept)) for kept in self.ranges], self.axis)


@dataclass(frozen=True, slots=True)
class Inputs:
    """Some of a layer's inputs. Its outputs are the sum of every rank's."""

    kept: range
    axis: int = -1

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


def cut_adapter(layer: Any, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The slices of a low-rank term `b @ a` that go with the layer's slice, if it is split."""
    cut = getattr(layer, "cuts", {}).get("weight")
    if isinstance(cut, Outputs):
        return a, torch.cat([b[..., kept.start : kept.stop, :] for kept in cut.ranges], -2)
    if isinstance(cut, Inputs):
        return a[..., cut.kept.start : cut.kept.stop].contiguous(), b
    return a, b
