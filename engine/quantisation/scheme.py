"""What a scheme is, and the parts that several have in common."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.quantised import SCALE_TYPES, Quantised, Weight, dense
from ..model_info import ModelError
from .unread import Unread

Settings = Mapping[str, Any]  # a quantization_config
Tensors = dict[str, Tensor]  # a checkpoint's tensors, mapped from its files
Found = Iterator[tuple[str, Unread]]


@dataclass(frozen=True, slots=True)
class Scheme:
    name: str
    # Takes the tensors that make up each quantised weight out of the checkpoint's, and yields it by name.
    take: Callable[[Tensors], Found]
    scaled: bool = False  # a GPU may round the inputs of some of its weights to FP8


class Unsupported(Exception):
    """Its text completes "the model needs ..."."""


def require(settings: Settings, place: str, **allowed: Collection[object]) -> None:
    """None stands for a setting that is left out, or empty."""
    for name, values in allowed.items():
        value = settings.get(name)
        lowered = value.lower() if isinstance(value, str) else value
        if (None if value in ({}, [], "") else lowered) not in values:
            raise Unsupported(f"{place} with {name} {value}")


def group_size(value: object) -> int:
    """0 for whole rows."""
    if value in (None, -1):
        return 0
    if not isinstance(value, int) or value < 1:
        raise Unsupported(f"quantisation in groups of {value}")
    return value


def layers_with(stored: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in stored if name.endswith(suffix)]


def taken(stored: Tensors, name: str, dtype: torch.dtype | None = None) -> Tensor:
    if name not in stored:
        raise ModelError(f"{name} is missing")
    if dtype and stored[name].dtype != dtype:
        raise ModelError(f"{name} is stored as {stored[name].dtype}, but its scheme has {dtype}")
    return stored.pop(name)


def fitting(name: str, sizes: Iterable[int], columns: int, count: int) -> int:
    """The size of group, among those declared, that cuts `columns` into `count`."""
    for size in sizes:
        if -(-columns // (size or columns)) == count:
            return min(size or columns, columns)
    raise ModelError(f"{name} has {count} scales for {columns} columns, which fits no declared group size")


def reordering(groups: Tensor | None, group: int) -> Tensor | None:
    """Each column's group, unless neighbours share theirs anyway."""
    plain = groups is None or torch.equal(groups.long(), torch.arange(len(groups)) // group)
    return None if plain or groups is None else groups.int()


def nibbles(words: Tensor) -> Tensor:
    """The eight numbers in each int32 of the last axis, the lowest first."""
    octets = words.contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], -1).flatten(-2)


def later(name: str, shape: Iterable[int], read: Callable[[], Quantised]) -> Unread:
    """For a weight whose groups can only lie along its last axis."""
    size = torch.Size(shape)

    def checked(turned: bool) -> Weight:
        weight = whole(name, read(), size)
        return dense(weight).mT if turned else weight

    return Unread(size, torch.float32, checked)


def whole(name: str, weight: Quantised, shape: torch.Size) -> Quantised:
    """Kernels trust these sizes."""
    groups, count = weight.groups, -(-shape[-1] // weight.group)
    by_group = [part for part in (weight.scales, weight.zeros) if part is not None]
    if weight.shape != shape or any(part.shape != (*shape[:-1], count) for part in by_group):
        raise ModelError(f"the parts of {name} do not fit its shape, {[*shape]}")
    if weight.scales.dtype not in SCALE_TYPES:
        raise ModelError(f"the scales of {name} are stored as {weight.scales.dtype}")
    if groups is not None and (groups.shape != shape[-1:] or groups.min() < 0 or groups.max() >= count):
        raise ModelError(f"the g_idx of {name} does not fit its {count} groups")
    return weight
