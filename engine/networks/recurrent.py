"""The recurrent layers of hybrid models, on packed tokens. transformers' own would let rows leak."""

from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.interface import Convolution, Kernels, Norm, Recurrence, Signals
from .linear import Linear
from .steps import Now, Obstacle


class GatedDelta(nn.Module):
    """Qwen3.5's gated delta net."""

    def __init__(self, module: Any, kernels: Kernels, now: Now) -> None:
        super().__init__()
        self._kernels, self._now = kernels, now
        heads = module.num_v_heads
        self._project = Linear(
            kernels, module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b
        )
        self._widths = (module.conv_dim, module.value_dim, heads, heads)
        self._parts = (module.key_dim, module.key_dim, module.value_dim)
        self._sizes = (module.head_k_dim, module.head_k_dim, module.head_v_dim)
        self._convolution = _convolution(module)
        self._recurrence = _recurrence(module, torch.zeros_like(module.A_log))
        self._norm = Norm(module.norm.weight.data.float().repeat(heads), module.norm.variance_epsilon)
        self._out = Linear(kernels, module.out_proj)

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        step = self._now.step
        qkv, gate, steps, strengths = self._project.forward(hidden_states[0]).split_with_sizes(
            self._widths, 1
        )
        queries, keys, values = _heads(step.convolve(qkv, self._convolution), self._parts, self._sizes)
        mixed = step.recur(Signals(queries, keys, values, steps, strengths), self._recurrence)
        normed = self._kernels.normalize_gated(mixed, gate, self._norm, values.shape[2], False)
        return self._out.forward(normed)[None]


class Mamba2(nn.Module):
    """Nemotron-H's Mamba-2 mixer. Its B and C are keys and queries."""

    def __init__(self, module: Any, kernels: Kernels, now: Now) -> None:
        super().__init__()
        least, most = module.time_step_limit
        if least > 1e-12 or most < torch.inf:  # transformers limits a prompt's steps, but not an answer's
            raise Obstacle("it sets time_step_limit")
        self._kernels, self._now = kernels, now
        key_width = module.n_groups * module.ssm_state_size
        self._project = Linear(kernels, module.in_proj)
        self._widths = (module.intermediate_size, module.conv_dim, module.num_heads)
        self._parts = (module.intermediate_size, key_width, key_width)
        self._sizes = (module.head_dim, module.ssm_state_size, module.ssm_state_size)
        self._convolution = _convolution(module)
        self._recurrence = _recurrence(module, module.D)
        self._norm = Norm(module.norm.weight.data.float().clone(), module.norm.variance_epsilon)
        self._group = getattr(module.norm, "group_size", module.intermediate_size)
        self._out = Linear(kernels, module.out_proj)

    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        step = self._now.step
        gate, inputs, steps = self._project.forward(hidden_states[0]).split_with_sizes(self._widths, 1)
        values, keys, queries = _heads(step.convolve(inputs, self._convolution), self._parts, self._sizes)
        mixed = step.recur(Signals(queries, keys, values, steps, None), self._recurrence)
        normed = self._kernels.normalize_gated(mixed, gate, self._norm, self._group, True)
        return self._out.forward(normed)[None]


def _convolution(module: Any) -> Convolution:
    if module.activation not in ("silu", "swish"):
        raise Obstacle(f"its convolution's activation is {module.activation}")
    weight, bias = module.conv1d.weight.data[:, 0].T.float().contiguous(), module.conv1d.bias
    return Convolution(weight, torch.zeros_like(weight[0]) if bias is None else bias.data.float().clone())


def _recurrence(module: Any, skip: Tensor) -> Recurrence:
    return Recurrence(
        -module.A_log.data.float().exp(), module.dt_bias.data.float().clone(), skip.data.float().clone()
    )


def _heads(x: Tensor, widths: tuple[int, ...], sizes: tuple[int, ...]) -> list[Tensor]:
    return [
        part.unflatten(1, (-1, size)) for part, size in zip(x.split_with_sizes(widths, 1), sizes, strict=True)
    ]
