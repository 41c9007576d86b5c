"""These tests need only torch, transformers, triton and pytest, so that they also run on a bare GPU image."""

from importlib import import_module
from typing import Any, NamedTuple

import pytest
import torch

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


class Target(NamedTuple):
    name: str
    device: torch.device
    kernels: Any


def _target(name):
    if name == "interpreter" and torch.cuda.is_available():
        pytest.skip("Triton runs on the GPU here")
    if name == "interpreter":
        pytest.importorskip("triton")
    module = import_module(f"batchyard.engine.kernels.{'cpu' if name == 'cpp' else 'gpu'}")
    device = torch.device("cuda" if name == "gpu" else "cpu")
    return Target(name, device, module if name == "cpp" else module.TritonKernels())


@pytest.fixture(params=["cpp", "interpreter", pytest.param("gpu", marks=ON_GPU)])
def target(request):
    """Each set of kernels that has to match the torch twins."""
    return _target(request.param)


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=ON_GPU)])
def triton_target(request):
    return _target(request.param)


@pytest.fixture(autouse=True)
def default_blocks(monkeypatch):
    """On a GPU, each tiny model would otherwise compile and time every candidate."""
    if torch.cuda.is_available():
        monkeypatch.setattr("batchyard.engine.kernels.gpu.time_on_device", None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return request.param
