"""Several layers on one input, fused into one matrix product."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..kernels.fusing import side_by_side
from ..kernels.interface import After, Kernels


class Linear(nn.Module):
    """The given layers side by side, optionally followed by an activation."""

    def __init__(self, kernels: Kernels, *layers: nn.Linear | Conv1D, after: After = None) -> None:
        super().__init__()
        weights = [
            layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data for layer in layers
        ]
        bias = None if layers[0].bias is None else torch.cat([layer.bias.data for layer in layers])
        self._product = side_by_side(kernels, weights, bias, after)
        self._finish = getattr(layers[0], "finish", None)  # sums the ranks' parts, if it is split by inputs

    def forward(self, x: Tensor) -> Tensor:
        out = self._product(x)
        return self._finish(out) if self._finish else out
