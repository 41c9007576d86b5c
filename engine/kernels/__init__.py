"""The kernels, three times: Triton for a GPU, C++ for a CPU, and the torch twins that define both."""

import logging
import platform
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import torch

from ..model_info import ModelError, Quantization
from . import twins
from .interface import Kernels

log = logging.getLogger(__name__)


def reproducing_is_cheap(device: torch.device) -> bool:
    """Where that has been measured."""
    return device.type == "cpu" and platform.machine() == "x86_64"


def choose_kernels(
    device: torch.device, dtype: torch.dtype, reproducible: bool = False, quantize: Quantization | None = None
) -> Kernels:
    if device.type == "cuda":
        from . import gpu

        return cast(Kernels, gpu)
    if device.type == "cpu":
        from . import cpu

        if (obstacle := cpu.obstacle(dtype)) is None:
            return cast(Kernels, cpu)
        if quantize:
            raise ModelError(f"--quantize needs our own kernels, but {obstacle}")
        log.warning("using the slower torch kernels, whose last bits depend on the batch: %s", obstacle)
    return cast(Kernels, twins)


def _with(kernels: ModuleType, **changed: Any) -> Kernels:
    return cast(
        Kernels, SimpleNamespace(**{name: getattr(kernels, name) for name in kernels.__all__} | changed)
    )
