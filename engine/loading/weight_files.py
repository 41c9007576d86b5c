"""Looks into a checkpoint's weight files without loading the model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..model_info import ModelError
from .files import WEIGHT_FILES, ModelFiles
from .transformer import explained

_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def stored_paths(files: ModelFiles, config: Any) -> list[Path]:
    name, index = files.weight_index(config)
    if not name:
        wanted = getattr(config, "transformers_weights", None) or WEIGHT_FILES[0]
        raise ModelError(f"{files.name} has no {wanted}, nor an index of its parts")
    paths = {part: files.find(part) for part in sorted(set(index.values())) or [name]}
    if missing := [part for part, path in paths.items() if not path]:
        raise ModelError(f"{files.name} lacks {missing[0]}, which {name} lists")
    return list(filter(None, paths.values()))


def stored_dtype(files: ModelFiles, config: Any) -> torch.dtype | None:
    """That of the first weight, which transformers takes where the configuration states none."""
    name, index = files.weight_index(config)
    first = min(index.values(), default=name)
    if not (first.endswith(".safetensors") and (path := files.find(first))):
        return None
    with explained(files), safe_open(path, "pt") as stored:
        types = (stored.get_slice(key).get_dtype() for key in stored.offset_keys() if "_scale" not in key)
        return next((_FLOATS[kind] for kind in types if kind in _FLOATS), None)


def stored_weight(files: ModelFiles, config: Any, keys: Sequence[str]) -> Tensor | None:
    """The first of these that the checkpoint has, unless it is quantised."""
    name, index = files.weight_index(config)
    for key in keys:
        part = index.get(key) if index else name
        if part and (path := files.find(part)) and (weight := _read(path, key)) is not None:
            return weight
    return None


def _read(path: Path, key: str) -> Tensor | None:
    weight: Tensor | None
    if path.name.endswith(".safetensors"):
        with safe_open(path, "pt") as stored:
            weight = stored.get_tensor(key) if key in stored.offset_keys() else None
    else:
        weight = torch.load(path, map_location="cpu", weights_only=True).get(key)
    return weight if weight is not None and weight.element_size() > 1 else None  # a byte needs its scales
