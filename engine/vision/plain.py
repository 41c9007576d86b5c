"""Pictures as transformers' own forward pass takes them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.transfers import to_device
from ..pictures import Picture

PIXELS = "pixel_values"


def joined(pictures: Sequence[Picture], axis: int) -> dict[str, NDArray[Any]]:
    """What the processor makes of them all at once: end to end along `axis`, with zeros in the gaps."""
    return {name: join([_scaled(one, name) for one in pictures], axis) for name in pictures[0].arrays}


def on_device(arrays: Mapping[str, NDArray[Any]], model: Any) -> dict[str, Tensor]:
    tensors = {name: to_device(torch.tensor(array), model.device) for name, array in arrays.items()}
    return {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in tensors.items()}


def image_inputs(model: Any, ids: Tensor, pictures: Sequence[Picture], axis: int) -> dict[str, Tensor]:
    """For prompts whose image tokens these pictures fill in turn, row after row."""
    first = pictures[0]
    marks = {first.marks: (ids == first.token_id).long()} if first.marks else {}
    return on_device(joined(pictures, axis), model) | marks


def accepted(function: Callable[..., Any], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    names = inspect.signature(function).parameters
    return {name: value for name, value in given.items() if name in names}


def _scaled(picture: Picture, name: str) -> NDArray[Any]:
    array = picture.arrays[name]
    return picture.levels[array] if name == PIXELS and picture.levels is not None else array


def join(arrays: list[NDArray[Any]], axis: int) -> NDArray[Any]:
    most = np.max([array.shape for array in arrays], axis=0)
    gaps = [[(0, 0 if n == axis else gap) for n, gap in enumerate(most - array.shape)] for array in arrays]
    return np.concatenate([np.pad(array, own) for array, own in zip(arrays, gaps, strict=True)], axis)
