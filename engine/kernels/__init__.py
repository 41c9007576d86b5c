"""The kernels, three times: Triton for a GPU, C++ for a CPU, and the torch twins that define both."""

import logging
from typing import cast

import torch

from . import twins
from .interface import Kernels

log = logging.getLogger(__name__)


def choose_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    if device.type == "cuda":
        from . import gpu

        return cast(Kernels, gpu)
    if device.type == "cpu":
        from . import cpu

        if (obstacle := cpu.obstacle(dtype)) is None:
            return cast(Kernels, cpu)
        log.warning("using the slower torch kernels: %s", obstacle)
    return cast(Kernels, twins)
