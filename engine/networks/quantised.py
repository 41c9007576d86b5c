"""Puts our kernels under the quantised weights of a model that otherwise runs as it is."""

from contextlib import suppress

from torch import nn

from ..kernels.interface import Kernels
from ..kernels.quantised import Quantised
from .steps import Now, Obstacle
from .swaps import swap_modules


def swap_quantised(model: nn.Module, kernels: Kernels) -> None:
    """A linear layer stays, since its owner may read its weight."""
    for name, module in list(model.named_modules()):
        if not any(isinstance(weight, Quantised) for weight in module.buffers(recurse=False)):
            continue
        if isinstance(module, nn.Linear):
            module.forward = kernels.linear(module.weight, module.bias)  # type: ignore[assignment]
        elif "lora" not in vars(module):
            with suppress(Obstacle):  # then the experts run one by one, in plain torch
                swap_modules(experts := nn.ModuleList([module]), kernels, Now())
                model.set_submodule(name, experts[0])
