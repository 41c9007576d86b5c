"""Several layers on one input, fused into one matrix product."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..adapters.products import fused_product
from ..kernels.interface import After, Kernels


class Linear(nn.Module):
    """The given layers side by side, optionally followed by an activation."""

    def __init__(self, kernels: Kernels, *layers: nn.Linear | Conv1D, after: After = None) -> None:
        super().__init__()
        self._product = fused_product(kernels, layers, after)
        self._finish = getattr(layers[0], "finish", None)  # sums the ranks' parts, if it is split by inputs

    def forward(self, x: Tensor) -> Tensor:
        out = self._product(x)
        return self._finish(out) if self._finish else out
