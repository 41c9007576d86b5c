"""Matrix products: several layers on one input fused into one, with weights packed once for a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D


def can_pack(weight: Tensor) -> bool:
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


class Linear(nn.Module):
    """The given layers side by side, optionally followed by an exact GELU."""

    def __init__(self, *layers: nn.Linear | Conv1D, gelu: bool = False) -> None:
        super().__init__()
        weights = [
            layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data for layer in layers
        ]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias.data for layer in layers])
        self._gelu = gelu
        self._packed = can_pack(weight)
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 128) if self._packed else weight

    def forward(self, x: Tensor) -> Tensor:
        if self._packed:
            after, variant = ("gelu", "none") if self._gelu else ("none", "")
            out: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, after, [], variant)
            return out
        out = functional.linear(x, self._weight, self._bias)
        return functional.gelu(out) if self._gelu else out
