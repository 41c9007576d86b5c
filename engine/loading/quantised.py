"""Loads a checkpoint that is quantised, or is to be rounded, without ever holding it multiplied out."""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_utils import load_state_dict

from ..model_info import ModelError
from ..quantisation.scheme import Scheme, Tensors
from ..quantisation.unread import Unread
from .files import ModelFiles
from .weight_files import stored_paths

log = logging.getLogger(__name__)

# For inputs and a cache in FP8. Kernels that round inputs find their own scales, and none rounds the cache.
_IDLE_SCALES = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point", "activation_scale"),
    *(f".{part}_{kind}" for part in ("q", "k", "v", "kv", "prob") for kind in ("scale", "zero_point")),
)


def read_unread(files: ModelFiles, config: Any, scheme: Scheme | None) -> tuple[Tensors, list[str]]:
    """The checkpoint as if it were plain; and patterns for its biases that are zero throughout.

    GPTQ's tools store those for layers that have none.
    """
    stored = _mapped(files, stored_paths(files, config))
    with named(files):
        found: Tensors = dict(scheme.take(stored)) if scheme else {}
    if scheme and not found:
        raise ModelError(f"{files.name} declares {scheme.name} quantisation, but none of its weights has it")
    biases = _zero_biases(found, stored)
    for name, tensor in stored.items():
        if (
            tensor.ndim > 1
            and tensor.element_size() == 1
            and (tensor.is_floating_point() or name.endswith(".weight"))
        ):
            raise ModelError(
                f"{files.name}: {name} is stored as {tensor.dtype}, with no scales that are declared"
            )
        if not (scheme and name.endswith(_IDLE_SCALES)):
            found[name] = Unread.of(tensor) if tensor.is_floating_point() else tensor.clone()
    return found, biases


@contextmanager
def named(files: ModelFiles) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{files.name}: {error}") from None


def report_memory(files: ModelFiles, config: Any, model: Any) -> None:
    """Layers with no kernel, and experts that differ in form, have been multiplied out."""
    held = sum(weight.nbytes for weight in (*model.parameters(), *model.buffers())) / 2**30
    stored = sum(path.stat().st_size for path in stored_paths(files, config)) / 2**30
    level = logging.WARNING if held > 1.5 * stored + 1 else logging.INFO
    log.log(level, "%s: %.1f GiB of stored weights take %.1f GiB in memory", files.name, stored, held)


def as_plain(config: Any) -> Any:
    """So that transformers builds its usual layers."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def add_generation_config(files: ModelFiles, model: Any) -> None:
    """As `from_pretrained` does where it reads the files itself."""
    if model.can_generate():
        own = files.find("generation_config.json")
        read = GenerationConfig.from_dict if own else GenerationConfig.from_model_config
        model.generation_config = read(files.read_json(own.name if own else "config.json"))


def _mapped(files: ModelFiles, paths: Iterable[Path]) -> Tensors:
    stored: Tensors = {}
    for path in paths:
        try:
            stored |= load_state_dict(str(path))
        except SafetensorError as error:
            raise ModelError(f"cannot load {files.name}: {path.name} is damaged ({error})") from error
    return stored


def _zero_biases(quantised: Iterable[str], stored: Tensors) -> list[str]:
    by_layer: dict[str, list[Tensor]] = defaultdict(list)
    for layer in (name.removesuffix(".weight") for name in quantised):
        if (bias := stored.get(f"{layer}.bias")) is not None:
            by_layer[layer.rpartition(".")[2]].append(bias)
    return [f"*.{layer}.bias" for layer, biases in by_layer.items() if not any(bias.any() for bias in biases)]
