"""Puts together the back end that suits a loaded model."""

import functools
from dataclasses import replace
from typing import cast

import torch

from ..kernels.checked import Checked
from ..kernels.interface import Kernels
from ..kernels.steady import Steady
from ..loading.loader import Loaded
from ..model_info import EngineOptions, ModelInfo
from ..networks.label_head import LabelHead
from ..networks.quantised import swap_quantised
from ..sampling.sampler import Sampler
from .lanes import in_lanes
from .packed import Packed
from .padded import PaddedPooling, take_alike
from .padded_generation import PaddedGeneration
from .stepper import Stepper, step_limits
from .whole import WholeStepper


def build_stepper(
    loaded: Loaded, options: EngineOptions, kernels: Kernels, steady: Steady | None
) -> tuple[Stepper, dict[str | None, Sampler], dict[str | None, ModelInfo]]:
    """Also each model's sampler, and its facts with any limit of the cache. Kernels are checked here."""
    info = loaded.info
    checked = Checked(kernels, loaded.model.device, getattr(torch, info.dtype), info.quantize == "int8")
    for size in {each.info.vocab_size for each in loaded.models.values() if each.info.kind == "generation"}:
        checked.try_choosing(size)
    kernels = cast(Kernels, checked)
    samplers = _samplers(loaded, kernels)
    if info.backend == "packed":
        packed = Packed(loaded, kernels, steady)
        checked.finish()
        stepper, infos = packed.start(options, samplers)
        return stepper, samplers, infos
    models = loaded.models.items()
    for _, own in models:
        swap_quantised(own.model, kernels)
    checked.finish()
    stepper = in_lanes({name: _padded(own, options, kernels, samplers[name]) for name, own in models})
    return stepper, samplers, {name: replace(own.info, backend="padded") for name, own in models}


def _samplers(loaded: Loaded, kernels: Kernels) -> dict[str | None, Sampler]:
    """Adapters that spell and end their answers alike share one, and so draw together."""
    made: dict[object, Sampler] = {}
    samplers = {}
    for name, own in loaded.models.items():
        spelling = frozenset(own.tokenizer.get_vocab().items()) if loaded.adapters else None
        key = (spelling, own.info.vocab_size, *own.info.stop_token_ids, own.rules)
        samplers[name] = made.setdefault(key, Sampler(kernels, own.tokenizer, own.info, own.rules))
    return samplers


def _padded(loaded: Loaded, options: EngineOptions, kernels: Kernels, sampler: Sampler) -> Stepper:
    rows, tokens = step_limits("padded", loaded.model.device, options)
    if loaded.info.kind == "generation":
        labels = LabelHead(loaded.model, kernels, loaded.label_ids)
        return PaddedGeneration(loaded.model, labels, sampler, rows, tokens, loaded.sight.axis)
    forward = PaddedPooling(loaded.model, loaded.pooler)
    take = functools.partial(take_alike, same_length=forward.same_length)
    return WholeStepper(forward, take, 8 * rows, 1 if forward.one_at_a_time else tokens)
