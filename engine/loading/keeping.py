"""Lets a caller keep only a part of each weight, before the next one is read."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

from torch import Tensor, nn
from torch.nn.modules import module as registrations

from ..kernels.quantised import Weight

Keep = Callable[[str, Weight], Weight]  # takes a parameter's name in transformers' model, and all of it

_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"  # or transformers' threads read ahead, up to the whole model


@contextmanager
def keeping(keep: Keep | None) -> Iterator[None]:
    """Around `from_pretrained`. Each parameter goes through `keep` once, as it is set on its module."""
    places: dict[nn.Module, tuple[nn.Module, str]] = {}
    kept: set[Tensor] = set()  # a tied one is set twice

    def path(module: nn.Module, name: str) -> str:
        if module not in places:
            return name
        parent, own = places[module]
        return path(parent, f"{own}.{name}")

    def on_module(parent: nn.Module, name: str, module: nn.Module) -> None:
        places.setdefault(module, (parent, name))

    def on_parameter(module: nn.Module, name: str, weight: Tensor) -> None:
        if keep and weight.numel() and not weight.is_meta and weight not in kept:
            kept.add(weight)
            weight.data = cast(Tensor, keep(path(module, name), weight.data))

    with ExitStack() as stack:
        if keep:
            stack.enter_context(registrations.register_module_module_registration_hook(on_module))
            stack.enter_context(registrations.register_module_parameter_registration_hook(on_parameter))
            stack.callback(os.environ.__setitem__, _IN_TURN, os.environ.get(_IN_TURN, ""))
            stack.callback(places.clear)  # `path` refers to itself, so only a collection would free it
            stack.callback(kept.clear)
            os.environ[_IN_TURN] = "1"
        yield
