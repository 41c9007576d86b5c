"""What an adapter leaves on a layer that keeps the base's weights, and how plain transformers runs it."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional
from torch.utils import _pytree as trees
from transformers.pytorch_utils import Conv1D

from ..kernels.low_rank import Term, Terms
from ..kernels.quantised import Weight, dense

LINEAR = (nn.Linear, Conv1D)


class Lora(NamedTuple):
    """A linear layer's `lora`. Its output becomes output * scale + shift + the term."""

    term: Term
    scale: Tensor | None = None  # [outputs] float32, as `shift` is
    shift: Tensor | None = None


ExpertLora = dict[str, Terms]  # the `lora` of a module of experts: by the parameter's name, each expert's


def attach(module: nn.Module, lora: Lora | ExpertLora) -> None:
    vars(module)["lora"] = lora
    if isinstance(lora, Lora):
        module.register_forward_hook(_add, prepend=True)  # before a split layer's parts are summed
    else:
        module.register_forward_pre_hook(_merge)
        module.register_forward_hook(_restore, always_call=True)


def weight_of(layer: Any) -> Weight:
    """[outputs, inputs]"""
    weight: Weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
    return weight


def tensors_of(module: nn.Module) -> dict[str, Any]:
    """Its own, and not its children's. A quantised weight is a buffer."""
    return {name: held for name, held in (module._parameters | module._buffers).items() if held is not None}


def held_bytes(models: Iterable[nn.Module]) -> int:
    """What they share counts once."""
    held = [(tensors_of(module), vars(module).get("lora")) for model in models for module in model.modules()]
    return sum({id(leaf): getattr(leaf, "nbytes", 0) for leaf in trees.tree_leaves(held)}.values())


def put(module: nn.Module, name: str, value: Tensor) -> None:
    """In this module only, whoever else holds the tensor that was there."""
    module._buffers.pop(name, None)
    module._parameters[name] = value if isinstance(value, nn.Parameter) else nn.Parameter(value, False)


def merged_experts(module: Any, name: str, terms: Terms) -> Tensor:
    weight = dense(getattr(module, name).data).clone()
    for own, expert in zip(terms, weight.mT if module.is_transposed else weight, strict=True):
        for down, up, first in own:
            expert[first : first + len(up)] += up.float() @ down.float()
    return weight


def twin(model: nn.Module, made: dict[nn.Module, nn.Module] | None = None) -> Any:
    """Modules of its own, on the very same tensors."""
    made = {} if made is None else made
    if model not in made:
        made[model] = own = copy.copy(model)
        vars(own).update(
            {key: copy.copy(held) for key, held in vars(own).items() if isinstance(held, dict | set)}
        )
        for name, child in model._modules.items():
            own._modules[name] = None if child is None else twin(child, made)
    return made[model]


def _add(layer: Any, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor:
    (down, up, _), scale, shift = layer.lora
    total = out if scale is None else out * scale
    total = total if shift is None else total + shift
    added: Tensor = total + functional.linear(functional.linear(inputs[0], down), up)
    return added.to(out.dtype)


def _merge(experts: Any, _: Any) -> None:
    """For one call, as peft does it, so that no adapter holds a copy of every expert."""
    experts.unmerged = (dict(experts._parameters), dict(experts._buffers))
    for name, terms in experts.lora.items():
        put(experts, name, merged_experts(experts, name, terms))


def _restore(experts: Any, *_: Any) -> None:
    experts._parameters, experts._buffers = experts.unmerged
