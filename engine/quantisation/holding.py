"""Reads each unread weight into transformers' model. Linear layers and experts hold theirs quantised."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.pytorch_utils import Conv1D

from ..kernels.quantised import Quantised, Weight, dense
from .rounding import is_rounded, rounded
from .unread import Unread

log = logging.getLogger(__name__)

_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_IN_TURN = "batchyard_in_turn"
_NOTABLE_BYTES = 2**28


def hold(model: Any, dtype: torch.dtype, rounds: bool, keep: Callable[[str, Weight], Weight] | None) -> None:
    """One weight at a time. A quantised one becomes a buffer, which moves with its module."""
    if rounds:
        _straighten(model.base_model)
    smaller = to_round(model) if rounds else set()
    read: dict[Tensor, Weight] = {}  # some are tied
    widened = 0
    for path, module in model.named_modules():
        are_experts = hasattr(module, "is_concatenated")
        for name, unread in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if not isinstance(unread, Unread):
                continue
            is_matrix = name in _matrices(module)
            has_kernel = is_matrix and unread.dtype == dtype
            if unread not in read:
                turned = is_matrix and are_experts and module.is_transposed
                weight = unread.weight(turned)
                if has_kernel and unread in smaller:
                    weight = rounded(dense(weight))
                elif isinstance(weight, Quantised) and not has_kernel:
                    weight = weight.multiplied_out()
                    widened += weight.nbytes
                if keep:
                    weight = _kept(partial(keep, f"{path}.{name}".lstrip(".")), weight, turned)
                read[unread] = _owned(weight, isinstance(unread, nn.Parameter))
            _set(module, name, read[unread])
        if are_experts:
            module.is_transposed, module.config._experts_implementation = False, _IN_TURN
    if widened > _NOTABLE_BYTES:
        log.warning(
            "%.1f GiB of quantised weights are multiplied out: their layers have no kernel", widened / 2**30
        )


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
    if hasattr(module, "is_concatenated"):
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
