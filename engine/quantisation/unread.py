"""A weight that is still on disk. transformers renames, stacks and checks it as it would any tensor."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import _pytree as trees

from ..kernels.quantised import Weight, dense, joined, stacked

aten = torch.ops.aten


class Unread(Tensor):
    """`read(turned)` gives the weight, and if `turned` with its last two axes swapped.

    Casting, stacking, joining, slicing and turning are put off. Any other operation multiplies it out.
    """

    read: Callable[[bool], Weight]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Callable[[bool], Weight]) -> Self:
        unread: Self = Tensor._make_wrapper_subclass(
            cls, tuple(shape), dtype=dtype, device=torch.device("cpu")
        )
        unread.read = read
        return unread

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def of(cls, stored: Tensor) -> Self:
        return cls(stored.shape, stored.dtype, lambda turned: stored.mT if turned else stored)

    def weight(self, turned: bool = False) -> Weight:
        return self.read(turned).to(dtype=self.dtype)

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (later := _LATER.get(function)) and (result := later(*args, **kwargs)) is not None:
            return result
        args, kwargs = trees.tree_map_only(cls, lambda unread: dense(unread.weight()), (args, kwargs))
        return function(*args, **kwargs)


def _same(whole: Unread, dtype: torch.dtype | None = None, **_: Any) -> Unread:
    return Unread(whole.shape, dtype or whole.dtype, whole.read)


def _transpose(whole: Unread, first: int, second: int) -> Unread | None:
    if {first % whole.ndim, second % whole.ndim} != {whole.ndim - 2, whole.ndim - 1}:
        return None
    *others, rows, columns = whole.shape
    return Unread((*others, columns, rows), whole.dtype, lambda turned: whole.read(not turned))


def _stack(parts: Sequence[Unread], dim: int = 0) -> Unread | None:
    if dim or not _are_alike(parts, lambda shape: shape) or parts[0].ndim != 2:
        return None
    shape = (len(parts), *parts[0].shape)
    return Unread(shape, parts[0].dtype, lambda turned: stacked([part.weight(turned) for part in parts]))


def _cat(parts: Sequence[Unread], dim: int = 0) -> Unread | None:
    first = parts[0]
    if dim % first.ndim != first.ndim - 2 or not _are_alike(parts, lambda shape: (shape[:-2], shape[-1])):
        return None

    def read(turned: bool) -> Weight:
        whole = joined([part.weight() for part in parts])
        return dense(whole).mT if turned else whole

    rows = sum(part.shape[-2] for part in parts)
    return Unread((*first.shape[:-2], rows, first.shape[-1]), first.dtype, read)


def _split(whole: Unread, sizes: Sequence[int], dim: int = 0) -> list[Unread] | None:
    if whole.ndim != 2 or dim % 2 or sum(sizes) != len(whole):
        return None

    def rows(first: int, count: int) -> Unread:
        def read(turned: bool) -> Weight:
            part = whole.read(False)[first : first + count]
            return dense(part).mT if turned else part

        return Unread((count, whole.shape[1]), whole.dtype, read)

    return [rows(sum(sizes[:at]), count) for at, count in enumerate(sizes)]


def _split_evenly(whole: Unread, size: int, dim: int = 0) -> list[Unread] | None:
    return _split(whole, [size] * (whole.shape[dim] // size), dim)


def _are_alike(parts: Sequence[Tensor], aspect: Callable[[torch.Size], object]) -> bool:
    return all(isinstance(part, Unread) and aspect(part.shape) == aspect(parts[0].shape) for part in parts)


_LATER: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(
        [aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default], _same
    ),
    aten.transpose.int: _transpose,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
    aten.split_with_sizes.default: _split,
    aten.split.Tensor: _split_evenly,
}
