"""Puts our kernels in place of the modules of transformers that they compute alike. The rest stay."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D

from ..adapters.products import mixture_of
from ..kernels.interface import Experts, Gate, Kernels, Mixture, Norm, Product, is_experts
from ..kernels.quantised import joined
from ..kernels.steady import unwatched
from .likeness import is_like
from .linear import Linear
from .recurrent import GatedDelta, Mamba2
from .steps import Now, Obstacle

_PLAIN_NORMS = ("llama.LlamaRMSNorm", "gpt_oss.GptOssRMSNorm", "nemotron_h.NemotronHRMSNorm")
_CENTRED_NORMS = ("gemma.GemmaRMSNorm", "qwen3_5.Qwen3_5RMSNorm")  # they scale by 1 + weight
_GATES = {"silu": Gate("silu"), "swish": Gate("silu"), "gelu_pytorch_tanh": Gate("gelu_pytorch_tanh")}


def swap_modules(parent: nn.Module, kernels: Kernels, now: Now) -> None:
    """One at a time, so that no more than one module's weights are held twice."""
    for name in [name for name, _ in parent.named_children()]:
        if (replacement := _replacement(getattr(parent, name), kernels, now)) is not None:
            replacement.forward = unwatched(replacement.forward)
            setattr(parent, name, replacement)
        else:
            swap_modules(getattr(parent, name), kernels, now)


def _replacement(module: Any, kernels: Kernels, now: Now) -> nn.Module | None:
    if type(module) in (nn.Linear, Conv1D):
        return Linear(kernels, module)
    if norm := rms_norm_of(module):
        return _Normalize(norm, module.weight, kernels)
    if is_like(module, "llama.LlamaMLP") and (gate := gate_of(module.act_fn)):
        return _GatedMlp(kernels, (module.gate_proj, module.up_proj), gate, module.down_proj)
    if is_like(module, "phi3.Phi3MLP") and (gate := gate_of(module.activation_fn)):
        return _GatedMlp(kernels, (module.gate_up_proj,), gate, module.down_proj)
    if is_experts(module):
        return _Mixture(mixture_of(kernels, _experts_of(module), module), getattr(module, "finish", None))
    if is_like(module, "qwen3_5.Qwen3_5GatedDeltaNet"):
        return GatedDelta(module, kernels, now)
    if is_like(module, "nemotron_h.NemotronHMamba2Mixer"):
        return Mamba2(module, kernels, now)
    if isinstance(module, nn.Conv1d):
        raise Obstacle("it has a recurrent or convolutional layer of a kind that has no kernel")
    if getattr(module, "rope_type", None) == "longrope":
        return _LongRope(module, now)
    if "dynamic" in str(getattr(module, "rope_type", "")):
        _settle(module)
    return None


def rms_norm_of(module: Any) -> Norm | None:
    methods = ("forward", "_norm")
    centred = is_like(module, *_CENTRED_NORMS, methods=methods)
    if not (centred or is_like(module, *_PLAIN_NORMS, "gemma4.Gemma4RMSNorm", methods=methods)):
        return None
    if not hasattr(module, "weight") or module.weight.dim() != 1:
        return None
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return Norm(module.weight.data.float() + centred, eps)


def gate_of(activation: Any) -> Gate | None:
    return next((gate for name, gate in _GATES.items() if _is(activation, name)), None)


def _is(activation: Any, name: str) -> bool:
    return type(activation) is type(ACT2FN[name])


def _experts_of(module: Any) -> Experts:
    activation, gate = getattr(module, "act_fn", None), None
    if not module.has_gate:
        known = _is(activation, "relu2")
    elif is_like(module, "gpt_oss.GptOssExperts", methods=("_apply_gate",)):
        known, gate = True, Gate("silu", module.alpha, module.limit, shift=1.0)
    else:
        gate = gate_of(activation)
        known = gate is not None and type(module)._apply_gate is _default_apply_gate
    if not known or getattr(module, "has_post_expert_norm", False):
        raise Obstacle("its experts have an activation or a norm that has no kernel")

    name = "gate_up_proj" if gate else "up_proj"
    up, down = getattr(module, name).data, module.down_proj.data
    up_bias, down_bias = (
        getattr(module, f"{own}_bias").data if module.has_bias else None for own in (name, "down_proj")
    )
    if module.is_transposed:
        up, down = up.mT, down.mT
    if gate and not module.is_concatenated:
        up = joined([up[:, ::2], up[:, 1::2]])
        up_bias = None if up_bias is None else torch.cat([up_bias[:, ::2], up_bias[:, 1::2]], dim=1)
    return Experts(up, down, gate, up_bias, down_bias)


def _settle(rotary: Any) -> None:
    """Stops it from reading positions on the host. Dynamic RoPE changes only past our limit."""
    kinds = rotary.rope_type
    rotary.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"


class _Normalize(nn.Module):
    def __init__(self, norm: Norm, weight: Tensor, kernels: Kernels) -> None:
        super().__init__()
        self._norm, self._kernels = norm, kernels
        self.weight = weight  # some layers read its type

    def forward(self, x: Tensor) -> Tensor:
        return self._kernels.normalize(x.reshape(-1, x.shape[-1]).contiguous(), self._norm).view(x.shape)


class _GatedMlp(nn.Module):
    def __init__(self, kernels: Kernels, gate_up: tuple[nn.Linear, ...], gate: Gate, down: nn.Linear) -> None:
        super().__init__()
        self._gated, self._down = Linear(kernels, *gate_up, after=gate), Linear(kernels, down)

    def forward(self, x: Tensor) -> Tensor:
        return self._down.forward(self._gated.forward(x))


class _Mixture(nn.Module):
    def __init__(self, mixture: Mixture, finish: Product | None) -> None:
        super().__init__()
        self._mixture = mixture
        self._finish = finish  # sums the ranks' parts, if the experts are split

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = self._mixture(hidden_states, top_k_index, top_k_weights)
        return self._finish(out) if self._finish else out


class _LongRope(nn.Module):
    """transformers chooses between two sets of frequencies for the whole batch, and this for each row."""

    def __init__(self, rotary: Any, now: Now) -> None:
        super().__init__()
        self._short, self._long, self._now = rotary, copy.deepcopy(rotary), now
        first_long = rotary.config.rope_parameters["original_max_position_embeddings"]
        for module, position in ((self._short, 0), (self._long, first_long)):
            module(rotary.inv_freq, torch.tensor([[position]], device=rotary.inv_freq.device))
            _settle(module)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        stretched = self._now.step.batch.stretched[:, None] > 0
        pairs = zip(self._long(x, position_ids), self._short(x, position_ids), strict=True)
        return tuple(torch.where(stretched, long, short) for long, short in pairs)
