"""The Triton kernels. None of them waits for the host, so all can be captured in a CUDA graph."""

import functools

import torch
from torch import Tensor

from .. import twins
from ..interface import After, Attention, Choosing, Product, StepTokens
from ..quantised import Quantised, Weight
from . import attention, attention_plans, experts, layers, linear, low_rank, recurrent, sampling, scaled, sums
from .tuning import Timer, Tuner, time_on_device

__all__ = ["TritonKernels", "time_on_device"]


class TritonKernels:
    """Given a timer, each kernel's blocks are chosen when it first meets a layer, during start-up."""

    STEADY = sums.STEADY

    def __init__(self, reproducible: bool = False, timer: Timer | None = None) -> None:
        self._reproducible = reproducible
        self._tuner = Tuner(reproducible, timer)
        self._plans: dict[tuple[object, ...], attention.Plan] = {}
        self.normalize, self.normalize_gated = layers.normalize, layers.normalize_gated
        self.rotate, self.gate, self.store = layers.rotate, layers.gate, layers.store
        self.adjust = twins.adjust
        self.low_rank = low_rank.low_rank
        self.tiling = functools.partial(attention_plans.tiling, reproducible=reproducible)
        self.experts = functools.partial(experts.experts, tuner=self._tuner)
        self.convolve = functools.partial(recurrent.convolve, reproducible=reproducible)
        self.recur = functools.partial(recurrent.recur, reproducible=reproducible)

    def linear(self, weight: Weight, bias: Tensor | None, after: After = None) -> Product:
        if not self._reproducible:
            if not isinstance(weight, Quantised):
                return twins.followed(twins.linear(weight, bias), after, layers.gate)  # cuBLAS
            if scaled.fits(weight) and scaled.has_instructions(weight.device):
                return twins.followed(scaled.linear(weight, bias), after, layers.gate)
        return linear.linear(weight, bias, after, self._tuner)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: StepTokens, how: Attention
    ) -> Tensor:
        if (layer := attention_plans.layer_of(queries, keys, how)) not in self._plans:
            self._plans[layer] = attention_plans.choose_plan(queries, keys, how, self._tuner)
        return attention.attend(queries, keys, values, batch, how, self._plans[layer])

    def choose(self, logits: Tensor, choosing: Choosing) -> Tensor:
        """One row's penalty turns all logits to float32, and the order of top_p's sums follows the type."""
        return sampling.choose(logits.to(torch.float32) if self._reproducible else logits, choosing)
