"""Divides one device's memory among the models that start together."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ...engine.loading import driver
from ...engine.model_info import EngineOptions
from .children import in_child

Models = Mapping[str, EngineOptions]


class Memory(NamedTuple):
    free: int
    total: int


def in_waves(models: Models) -> Iterator[Models]:
    """The models with their shares. Ask for the next wave once the last has loaded.

    On a GPU a model that generates nothing takes only what it needs, so those go first. The generators
    then get room for their weights, and equal parts of the rest for their caches.
    """
    machine = next(iter(models.values()), EngineOptions(""))  # all have one device and one fraction
    if len(models) < 2 or not _is_gpu(machine.device):
        share = machine.memory_fraction / max(len(models), 1)
        yield {name: replace(options, memory_fraction=share) for name, options in models.items()}
        return
    weights = in_child("look at the models", partial(_generators_weights, dict(models)))
    before = after = _measure(machine.device)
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


def _is_gpu(device: str | None) -> bool:
    if not (device or "cuda").startswith("cuda") or driver.cuda_version() is None:
        return False  # without loading torch
    return in_child("look for a GPU", _has_gpu)


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _generators_weights(models: Models) -> dict[str, int]:
    import torch

    from ...engine.loading.loader import describe
    from ...engine.loading.weights import count_bytes

    found = {name: describe(options, torch.device("cpu")) for name, options in models.items()}
    return {
        name: count_bytes(model.files, model.config, model.recipe, models[name].dtype)
        for name, model in found.items()
        if model.info.kind == "generation"
    }


def _measure(device: str | None) -> Memory:
    """In a process of its own, since one that has asked keeps some of the GPU's memory until it ends."""
    return in_child("look at the GPU", partial(_memory, device))


def _memory(device: str | None) -> Memory:
    import torch

    from ...engine.loading.devices import claim_device

    claim_device(device)
    return Memory(*torch.cuda.mem_get_info())
