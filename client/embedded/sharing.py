"""Whether models fit one device together, and how its memory is divided among them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from ...engine.loading import driver
from ...engine.model_info import EngineOptions
from ...engine.slow_imports import slow_imports
from . import host_memory
from .adapters import Models
from .children import in_child

# What a worker needs beside its weights: its process, a step, and a cache that is of some use.
_CPU_WORKING_BYTES = 1 << 30
_GPU_WORKING_BYTES = 2 << 30


class Memory(NamedTuple):
    free: int
    total: int


class Weights(NamedTuple):
    bytes: int
    generates: bool


class Sharing:
    """Each look at the models or the GPU takes seconds, and is taken once."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._machine = next(iter(models.values()), EngineOptions(""))  # all have one device and one fraction

    def all_fit(self) -> bool:
        if len(self._models) < 2:
            return True
        fraction = self._machine.memory_fraction
        if self._shares_gpu:
            room = min(self._at_first.free, fraction * self._at_first.total)
            return sum(each.bytes + _GPU_WORKING_BYTES for each in self._weights.values()) <= room
        room = fraction * host_memory.available_bytes() - len(self._models) * _CPU_WORKING_BYTES
        if room <= 0:
            return False
        stored = [host_memory.stored_bytes(options) for options in self._models.values()]
        if all(stored) and 2 * sum(stored) <= room:  # half precision may become float32
            return True
        return sum(each.bytes for each in self._weights.values()) <= room

    def waves(self) -> Iterator[Models]:
        """The models with their shares. Ask for the next wave once the last has loaded.

        On a GPU a model that generates nothing takes only what it needs, so those go first. The generators
        then get room for their weights, and equal parts of the rest for their caches.
        """
        models, machine = self._models, self._machine
        if not self._shares_gpu:
            share = machine.memory_fraction / max(len(models), 1)
            yield {name: replace(options, memory_fraction=share) for name, options in models.items()}
            return
        weights = {name: each.bytes for name, each in self._weights.items() if each.generates}
        before = after = self._at_first
        if scorers := {name: options for name, options in models.items() if name not in weights}:
            yield scorers
            after = _measure(machine.device)
        if weights:
            left = min(after.free, machine.memory_fraction * after.total - (before.free - after.free))
            spare = max(left - sum(weights.values()), 0) / len(weights)
            yield {
                name: replace(models[name], memory_fraction=(size + spare) / after.total)
                for name, size in weights.items()
            }

    @cached_property
    def _shares_gpu(self) -> bool:
        return len(self._models) > 1 and _is_gpu(self._machine.device)

    @cached_property
    def _weights(self) -> dict[str, Weights]:
        return in_child("look at the models", partial(_weigh, dict(self._models), self._shares_gpu))

    @cached_property
    def _at_first(self) -> Memory:
        return _measure(self._machine.device)


def _is_gpu(device: str | None) -> bool:
    if not (device or "cuda").startswith("cuda") or driver.cuda_version() is None:
        return False  # without loading torch
    return in_child("look for a GPU", _has_gpu)


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _weigh(models: Models, on_gpu: bool) -> dict[str, Weights]:
    with slow_imports():
        import torch

        from ...engine.loading.loader import describe
        from ...engine.loading.weights import count_bytes

    weights = {}
    for name, options in models.items():
        model = describe(options, torch.device("cpu"))
        dtype, ranks = (options.dtype, options.tensor_parallel) if on_gpu else (model.info.dtype, 1)
        size = count_bytes(model.files, model.config, model.recipe, dtype, options.quantize)
        weights[name] = Weights(size // ranks, model.info.kind == "generation")
    return weights


def _measure(device: str | None) -> Memory:
    """In a process of its own, since one that has asked keeps some of the GPU's memory until it ends."""
    return in_child("look at the GPU", partial(_memory, device))


def _memory(device: str | None) -> Memory:
    import torch

    from ...engine.loading.devices import claim_device

    claim_device(device)
    return Memory(*torch.cuda.mem_get_info())
