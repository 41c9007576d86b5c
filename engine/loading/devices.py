"""Choices that follow from the machine: device, number type and threads."""

import ctypes
import logging
import math
import os
from pathlib import Path

import torch

from ..model_info import Dtype, ModelError
from . import driver

log = logging.getLogger(__name__)

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def claim_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise ModelError(f"{name} is not a device; give cpu, cuda or cuda:N") from error
    if device.type == "cuda":
        if not torch.cuda.is_available():
            cause = _gpu_obstacle() or "NVIDIA's driver is not installed, or not passed to this container"
            raise ModelError(f"there is no {name}: {cause}; or try --device cpu")
        if (device.index or 0) >= (count := torch.cuda.device_count()):
            raise ModelError(f"there is no {name}: torch sees {count} CUDA devices; try --device cpu")
        torch.cuda.set_device(device.index or 0)  # Triton launches on the current device
    elif name is None and (obstacle := _gpu_obstacle()):
        log.warning("running on the CPU, although NVIDIA's driver is installed: %s", obstacle)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    return device


def _gpu_obstacle() -> str | None:
    """Why torch has no GPU on a machine with NVIDIA's driver. None on one without."""
    if (offered := driver.cuda_version()) is None:
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a build that has it"
    if offered[0] < int(torch.version.cuda.split(".")[0]):  # any driver of the same major version will do
        return (
            f"the driver runs CUDA {offered[0]}.{offered[1]}, but torch was built for {torch.version.cuda}; "
            f"update the driver, or install torch's build for CUDA {offered[0]}"
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"torch sees no GPU with CUDA_VISIBLE_DEVICES={visible!r}"
    return "torch sees no GPU; check nvidia-smi"


def announce(model: str, device: torch.device, dtype: Dtype) -> None:
    if device.type != "cuda":
        log.info("%s runs in %s on %s, with %d threads", model, dtype, device, torch.get_num_threads())
        return
    card = torch.cuda.get_device_properties(device)
    log.info("%s runs in %s on %s: %s, %.0f GiB", model, dtype, device, card.name, card.total_memory / 2**30)
    if dtype == "float32":
        half = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
        log.warning(
            "%s runs in float32, which leaves the GPU's tensor cores idle; for speed, give --dtype %s",
            model,
            half,
        )


def usable_cores() -> int:
    """torch counts the host's cores, which a container or `taskset` may not let us use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.exists() else ("max", "")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def default_dtype(stored: torch.dtype | None, device: torch.device) -> Dtype:
    """The checkpoint's type where the device computes in it natively."""
    if device.type == "cuda":
        bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    if stored == torch.bfloat16 and bfloat16:
        return "bfloat16"
    return "float16" if stored == torch.float16 and device.type == "cuda" else "float32"


def return_freed_memory() -> None:
    """Until `settle_memory`. Whole weights, freed between their slices, would stay as holes in the heap."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def settle_memory() -> None:
    """glibc keeps what held the weights before they were packed: 460 MB for a model of 540 MB.

    Yet it gives a step's tensors back to the system, and faulting them in again takes 7% of a step.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it takes
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
