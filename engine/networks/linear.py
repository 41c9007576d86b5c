"""Several layers on one input, fused into one matrix product."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from ..kernels.cpu.linear import Product, pack


class Linear(nn.Module):
    """The given layers side by side, optionally followed by an exact GELU."""

    def __init__(self, *layers: nn.Linear | Conv1D, gelu: bool = False) -> None:
        super().__init__()
        weights = [
            layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data for layer in layers
        ]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        bias = None if layers[0].bias is None else torch.cat([layer.bias.data for layer in layers])
        self._product = (pack(weight, bias, gelu) if weight.is_cpu else None) or _unpacked(weight, bias, gelu)

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)


def _unpacked(weight: Tensor, bias: Tensor | None, gelu: bool) -> Product:
    if gelu:
        return lambda x: functional.gelu(functional.linear(x, weight, bias))
    return lambda x: functional.linear(x, weight, bias)
