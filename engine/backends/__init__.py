"""Puts together the back end that suits a loaded model."""

import functools
from typing import cast

import torch

from ..kernels.checked import Checked
from ..kernels.interface import Kernels
from ..kernels.steady import Steady
from ..loading.loader import Loaded
from ..model_info import EngineOptions, ModelInfo
from ..networks.label_head import LabelHead
from ..sampling.sampler import Sampler
from .packed import Packed
from .padded import PaddedPooling, take_alike
from .padded_generation import PaddedGeneration
from .stepper import Stepper, step_limits
from .whole import WholeStepper


def build_stepper(
    loaded: Loaded, options: EngineOptions, kernels: Kernels, steady: Steady | None
) -> tuple[Stepper, Sampler, ModelInfo]:
    """Also the model's facts, with any limit that its cache sets. Each kernel is checked on the way."""
    info = loaded.info
    checked = Checked(kernels, loaded.model.device, getattr(torch, info.dtype), quantized=bool(info.quantize))
    if info.kind == "generation":
        checked.try_choosing(info.vocab_size)
    sampler = Sampler(cast(Kernels, checked), loaded.tokenizer, info, loaded.rules)
    packed = Packed(loaded, cast(Kernels, checked), steady) if info.backend == "packed" else None
    checked.finish()
    if not packed:
        return _padded(loaded, options, cast(Kernels, checked), sampler), sampler, info
    backend, info = packed.start(options, sampler)
    return backend, sampler, info


def _padded(loaded: Loaded, options: EngineOptions, kernels: Kernels, sampler: Sampler) -> Stepper:
    rows, tokens = step_limits("padded", loaded.model.device, options)
    if loaded.info.kind == "generation":
        labels = LabelHead(loaded.model, kernels, loaded.label_ids)
        return PaddedGeneration(loaded.model, labels, sampler, rows, tokens)
    forward = PaddedPooling(loaded.model, loaded.pooler)
    take = functools.partial(take_alike, same_length=forward.same_length)
    return WholeStepper(forward, take, 8 * rows, 1 if forward.one_at_a_time else tokens)
