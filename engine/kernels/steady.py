"""Replaces the torch functions whose last bits depend on the batch, within code that is not ours."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .interface import Product

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)


class Steady(TorchFunctionMode):
    """`linear` packs a product as `Kernels.linear` does, and `others` are what else the device needs."""

    def __init__(
        self, linear: Callable[[Tensor, Tensor | None], Product], others: Mapping[Function, Function]
    ) -> None:
        super().__init__()
        self._pack = linear
        self._products: dict[tuple[Tensor, Tensor | None], Product] = {}
        self._replacements = {functional.linear: self._linear, **others}

    def __torch_function__(self, function: Function, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(function, function)(*args, **kwargs or {})

    def around(self, function: F) -> F:
        def steadied(*args: Any) -> Any:
            with self:
                return function(*args)

        return cast(F, steadied)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """For routers and heads, which are small."""
        if not all(isinstance(part, nn.Parameter | None) for part in (weight, bias)):  # made for this call
            return self._pack(weight, bias)(input)
        if (weight, bias) not in self._products:
            self._products[weight, bias] = self._pack(weight.data, None if bias is None else bias.data)
        return self._products[weight, bias](input)


def unwatched(function: F) -> F:
    """For our own code within transformers'. Asking `Steady` about each of its calls would only take time."""

    def direct(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return cast(F, direct)
