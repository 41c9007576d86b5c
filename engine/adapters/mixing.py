"""Puts what several adapters change into one body, in which each token then gets its own adapter's."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as trees

from ..kernels.interface import is_experts
from .lora import LINEAR, tensors_of

_BY_TOKEN = ("Norm", "Router", "Gate")  # in the names of modules that take each token on its own


class Mix:
    """Which adapter each token of the running step has, for layers that transformers calls without it.

    The body's own model counts as adapter 0. Making this takes the other bodies apart. A linear layer or a
    module of experts is left with `mix`, and with `others`: the same layer of each other adapter.
    """

    def __init__(self, body: nn.Module, others: Sequence[nn.Module]) -> None:
        self.count = 1 + len(others)
        self.used = False  # by any layer
        self.switched: list[str] = []  # norms and routers that differ, and so must stay modules
        self.unmixable: list[str] = []
        self.asks_host = False  # during a step
        self._tokens = torch.zeros(1, dtype=torch.int32, device=next(body.parameters()).device)
        self._read: Tensor | None = None
        self._join("", body, others)

    def around(self, network: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
        def mixed(step: Any) -> Tensor:
            self._tokens = step.batch.adapters
            self._read = None if step.read is None else self._tokens.index_select(0, step.read)
            return network(step)

        return mixed

    def of(self, rows: int) -> Tensor:
        """A layer sees all the tokens, or past the last attention the fewer that are read."""
        adapters = self._tokens if self._read is None or rows == len(self._tokens) else self._read
        assert len(adapters) == rows, "an adapted layer has one row for each token"
        return adapters

    def along(self, x: Tensor, axes: int) -> tuple[int, Tensor]:
        """Which of the first `axes` counts tokens, and their adapters. In memory they come before heads."""
        axis = max(range(axes), key=lambda axis: (x.shape[axis] > 1, x.stride(axis)))
        return axis, self.of(1 if len(self._tokens) == 1 else x.shape[axis])

    def _join(self, path: str, module: nn.Module, others: Sequence[nn.Module]) -> nn.Module:
        differing = {number: other for number, other in enumerate(others, 1) if _differs(module, other)}
        adapted = any("lora" in vars(each) for each in (module, *others))
        if not (differing or adapted):
            for name, child in list(module.named_children()):
                if name != "pooler":
                    theirs: list[Any] = [other._modules.pop(name) for other in others]
                    setattr(module, name, self._join(f"{path}.{name}".lstrip("."), child, theirs))
            return module
        self.used, experts = True, is_experts(module)
        if type(module) in LINEAR or (experts and not differing):
            vars(module).update(mix=self, others=list(others))
            self.asks_host |= experts
        elif isinstance(module, nn.Embedding):
            return Switch(self, module, differing)
        elif _takes_tokens_apart(module) and not adapted:
            self.switched.append(path)
            return Switch(self, module, differing)
        else:
            self.unmixable.append(path)
        return module


class Switch(nn.Module):
    """A small module of which some adapters have their own. Each runs on all the tokens."""

    def __init__(self, mix: Mix, usual: nn.Module, others: dict[int, nn.Module]) -> None:
        super().__init__()
        self._mix, self._numbers = mix, list(others)
        self.versions = nn.ModuleList([usual, *others.values()])

    @property
    def weight(self) -> Any:
        """Some layers read its type."""
        return self.versions[0].weight

    def forward(self, x: Tensor) -> Any:
        looks_up = not x.is_floating_point()
        axis, adapters = self._mix.along(x, x.dim() - (not looks_up))
        # An adapter may have tokens that the others lack.
        versions: list[Any] = list(self.versions)
        outputs = (own(x.clamp(max=len(own.weight) - 1) if looks_up else x) for own in versions)
        chosen = next(outputs)
        for number, output in zip(self._numbers, outputs, strict=True):

            def choose(theirs: Tensor, ours: Tensor, taken: Tensor = adapters == number) -> Tensor:
                after = ours.dim() - 1 - (axis if ours.dim() >= x.dim() else 0)  # a router flattens its rows
                return torch.where(taken.view(-1, *[1] * after), theirs, ours)

            chosen = trees.tree_map(choose, output, chosen)
        return chosen


def _differs(module: nn.Module, other: nn.Module) -> bool:
    theirs = tensors_of(other)
    return any(held is not theirs.get(name) for name, held in tensors_of(module).items())


def _takes_tokens_apart(module: nn.Module) -> bool:
    named = any(word in type(module).__name__ for word in _BY_TOKEN)
    return named and not module._modules and len(inspect.signature(module.forward).parameters) == 1
