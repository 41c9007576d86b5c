"""Reads each unread weight into transformers' model. Linear layers and experts hold theirs quantised."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from ..kernels.interface import is_experts
from ..kernels.quantised import Quantised, Weight, dense
from .rounding import is_rounded, rounded
from .unread import Unread

_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_IN_TURN = "batchyard_in_turn"


def hold(model: Any, dtype: torch.dtype, rounds: bool, keep: Callable[[str, Weight], Weight] | None) -> None:
    """One weight at a time. A quantised one becomes a buffer, which moves with its module."""
    if rounds:
        _straighten(model.base_model)
    smaller = to_round(model) if rounds else set()
    read: dict[Tensor, Weight] = {}  # some are tied
    for path, module in model.named_modules():
        are_experts = is_experts(module)
        for name, held in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if not isinstance(held, Unread | nn.Parameter):
                continue
            if held not in read:
                is_matrix = name in _matrices(module)
                turned = is_matrix and are_experts and module.is_transposed
                weight = (held if isinstance(held, Unread) else Unread.of(held.data)).weight(turned)
                if not is_matrix or held.dtype != dtype:
                    weight = dense(weight)
                elif held in smaller:
                    weight = rounded(dense(weight))
                if keep:
                    weight = _kept(partial(keep, f"{path}.{name}".lstrip(".")), weight, turned)
                read[held] = _owned(weight, isinstance(held, nn.Parameter))
            _set(module, name, read[held])
        if are_experts:
            module.is_transposed, module.config._experts_implementation = False, _IN_TURN


def to_round(model: Any) -> set[Tensor]:
    """The weights that `--quantize fp8` rounds."""
    ends = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    return {
        getattr(module, name)
        for path, module in model.base_model.named_modules()
        if is_rounded(path) and module is not model.get_output_embeddings()
        for name in _matrices(module)
    } - set(ends)


def _matrices(module: nn.Module) -> list[str]:
    """The names of its weights that have a kernel."""
    if is_experts(module):
        return [name for name in _STACKS if hasattr(module, name)]
    return ["weight"] * (type(module) is nn.Linear)


def _straighten(body: nn.Module) -> None:
    """GPT-2's layers are linear ones with their weights turned."""
    for name, module in list(body.named_modules()):
        if isinstance(module, Conv1D):
            layer = nn.Linear(len(module.weight), module.nf, device="meta")
            layer.weight, layer.bias = nn.Parameter(module.weight.data.mT), module.bias
            body.set_submodule(name, layer)


def _kept(keep: Callable[[Weight], Weight], weight: Weight, turned: bool) -> Weight:
    """It takes a plain weight as transformers has it."""
    return dense(keep(weight.mT)).mT if turned and isinstance(weight, Tensor) else keep(weight)


def _owned(weight: Weight, is_parameter: bool) -> Weight:
    """A copy, so that the files can be closed: their pages would count as memory beside the weights."""
    if isinstance(weight, Quantised):
        return weight.clone()
    copy = weight.clone(memory_format=torch.contiguous_format)
    return nn.Parameter(copy, requires_grad=False) if is_parameter else copy


def _set(module: Any, name: str, weight: Weight) -> None:
    if isinstance(weight, Quantised):
        delattr(module, name)
        module.register_buffer(name, weight)
    else:
        setattr(module, name, weight)


def _in_turn(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """One expert after another. transformers' own ways would multiply all of them out."""

    def through(name: str, expert: int, x: Tensor) -> Tensor:
        bias = getattr(module, f"{name}_bias")[expert] if module.has_bias else None
        return functional.linear(x, getattr(module, name)[expert], bias)

    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in top_k_index.unique().tolist():
        tokens, ranks = torch.where(top_k_index == expert)
        x = through("gate_up_proj" if module.has_gate else "up_proj", expert, hidden_states[tokens])
        x = through("down_proj", expert, module._apply_gate(x) if module.has_gate else module.act_fn(x))
        if getattr(module, "has_post_expert_norm", False):
            x = module._apply_post_expert_norm(x, top_k_index[tokens, ranks])
        out.index_add_(0, tokens, (x * top_k_weights[tokens, ranks, None]).float())
    return out.to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(_IN_TURN, _in_turn)
