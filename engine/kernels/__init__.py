"""The kernels, three times: Triton for a GPU, C++ for a CPU, and the torch twins that define both."""

import logging
import platform
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import torch

from ..model_info import ModelError, Quantization
from . import twins
from .checked import Checked
from .interface import Kernels
from .steady import Steady

log = logging.getLogger(__name__)


def reproducing_is_cheap(device: torch.device, dtype: torch.dtype) -> bool:
    """Where that has been measured."""
    from . import cpu

    return device.type == "cpu" and platform.machine() == "x86_64" and not cpu.obstacle(dtype)


def choose_kernels(
    device: torch.device, dtype: torch.dtype, reproducible: bool = False, quantize: Quantization | None = None
) -> Kernels:
    if device.type == "cuda":
        from .gpu import TritonKernels, time_on_device

        return cast(Kernels, TritonKernels(reproducible, time_on_device))
    if device.type == "cpu":
        from . import cpu

        if (obstacle := cpu.obstacle(dtype)) is None:
            how = cpu.Arithmetic(reproducible, "int8" if quantize == "int8" else None)
            return _with(
                cpu,
                tiling=partial(cpu.tiling, reproducible=reproducible),
                linear=partial(cpu.linear, how=how),
                experts=partial(cpu.experts, how=how),
            )
        log.warning("using the slower torch kernels: %s", obstacle)
    if reproducible or quantize == "int8":
        flag = "--reproducible" if reproducible else "--quantize int8"
        raise ModelError(f"{flag} needs our own kernels, for CUDA or for a CPU with g++")
    return cast(Kernels, twins)


def choose_steady(device: torch.device, dtype: torch.dtype) -> Steady:
    kernels = choose_kernels(device, dtype, reproducible=True)
    # With a faulty product a GPU's worker has not started, and a CPU's goes on with the twin.
    linear = Checked(kernels, device, dtype).linear if device.type == "cpu" else kernels.linear
    return Steady(linear, getattr(kernels, "STEADY", {}))


def _with(kernels: ModuleType, **changed: Any) -> Kernels:
    return cast(
        Kernels, SimpleNamespace(**{name: getattr(kernels, name) for name in kernels.__all__} | changed)
    )
