"""A weight that stays quantised. Every scheme is read into this one form, so a device needs one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as trees

from ..model_info import ModelError

Number = Literal["e4m3", "e2m1", "uint4"]  # the last two have two codes in a byte, the first in its low half

MIDDLE = 8  # the zero of unsigned codes that have no `zeros`
SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.uint8)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_TILE_WEIGHTS = 2**22  # that plain torch multiplies out at a time


@dataclass(frozen=True, slots=True, eq=False)
class Quantised:
    """Stands for a tensor of [rows, columns] or [experts, rows, columns]: (code - zero) * scale.

    Each row has scales of its own, even where a checkpoint shares them, so rows can be cut and joined freely.
    """

    number: Number
    codes: Tensor  # [..., rows, columns or half as many] uint8
    scales: Tensor  # [..., rows, groups], of SCALE_TYPES; as uint8, a power of two's exponent plus 127
    group: int  # neighbouring columns that share a scale; the last group may be short
    dtype: torch.dtype  # of the tensor that it stands for
    zeros: Tensor | None = None  # like `scales`, uint8; only for uint4
    groups: Tensor | None = None  # [..., columns] int32: each column's group, where they are not neighbours
    rounds_inputs: bool = False  # it was made for inputs in FP8, so a kernel may round them

    @property
    def per_byte(self) -> int:
        return 1 if self.number == "e4m3" else 2

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.codes.shape[:-1], self.codes.shape[-1] * self.per_byte))

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts().values())

    @property
    def data(self) -> Self:
        return self

    @property
    def form(self) -> tuple[object, ...]:
        """All but its shape that decides which code a kernel runs."""
        return self.number, self.group, self.dtype, self.scales.dtype, self.rounds_inputs, *self._parts()

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> Self:
        """A view, as of a tensor. Rows may be chosen in any way, and columns by a slice."""
        given = index if isinstance(index, tuple) else (index,)
        gap = next((at for at, part in enumerate(given) if part is ...), len(given))
        before, after = given[:gap], given[gap + 1 :]
        axes: list[Any] = [*before, *[slice(None)] * (self.ndim - len(before) - len(after)), *after]
        *leading, columns = axes
        chosen = {name: part[tuple(leading)] for name, part in self._parts().items() if name != "groups"}
        groups = None if self.groups is None else self.groups[tuple(leading[:-1])]
        return self._with(chosen | {"groups": groups})._columns(columns)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        return self[(*[slice(None)] * (dim % self.ndim), slice(start, start + length))]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As a tensor's. Another type changes only what it stands for."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        return replace(self._each(lambda part: part.to(like.device)), dtype=like.dtype)

    def is_floating_point(self) -> bool:
        return True

    def column_groups(self) -> Tensor:
        if self.groups is not None:
            return self.groups
        groups = torch.arange(self.shape[-1], dtype=torch.int32, device=self.device) // self.group
        return groups.expand(*self.shape[:-2], -1)

    def contiguous(self) -> Self:
        return self._each(Tensor.contiguous)

    def clone(self) -> Self:
        """Shares no memory with what it was cut from."""
        return self._each(lambda part: part.clone(memory_format=torch.contiguous_format))

    def multiplied_out(self) -> Tensor:
        if self.number == "e4m3":
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(-2)
            values = nibbles.float()
            if self.number == "e2m1":
                values = values.new_tensor([*_E2M1, *(-size for size in _E2M1)])[nibbles.int()]
            else:
                values -= MIDDLE if self.zeros is None else self._by_column(self.zeros)
        return values.mul_(self._by_column(widened(self.scales))).to(self.dtype)

    def product(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """x @ self.T + bias, in plain torch and bounded memory."""
        rows = max(_TILE_WEIGHTS // self.shape[1], 1)
        tiles = [slice(first, first + rows) for first in range(0, len(self), rows)]
        biases = [None if bias is None else bias[tile] for tile in tiles]
        pairs = zip(tiles, biases, strict=True)
        return torch.cat([functional.linear(x, self[tile].multiplied_out(), own) for tile, own in pairs], -1)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For transformers' own code, which takes it for a tensor."""
        if function is functional.linear and len(args) > 1 and isinstance(args[1], cls):
            return args[1].product(args[0], *args[2:], **kwargs or {})
        args, kwargs = trees.tree_map_only(cls, cls.multiplied_out, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.multiplied_out() @ other

    def __getattr__(self, name: str) -> Any:
        """Likewise."""
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.multiplied_out(), name)

    def _columns(self, columns: slice) -> Self:
        width = self.shape[-1]
        start, stop, step = columns.indices(width)
        assert step == 1
        if (start, stop) == (0, width):
            return self
        whole_groups = self.groups is None and self.group < width
        unit = self.group if whole_groups else self.per_byte
        if start % unit or (stop % unit and stop < width):
            raise ModelError(
                f"columns {start:,} to {stop:,} of a quantised weight would cut one of its groups of {unit}"
            )
        codes = self.codes[..., start // self.per_byte : stop // self.per_byte]
        if self.groups is not None:
            return replace(self, codes=codes, groups=self.groups[..., start:stop])
        kept = slice(start // self.group, -(-stop // self.group))
        cut = self._each(lambda part: part[..., kept])
        return replace(cut, codes=codes, group=min(self.group, stop - start))

    def _by_column(self, by_group: Tensor) -> Tensor:
        if self.groups is not None:
            return by_group.gather(-1, self.groups.long().unsqueeze(-2).expand(self.shape))
        return by_group.repeat_interleave(self.group, -1)[..., : self.shape[-1]]

    def _parts(self) -> dict[str, Tensor]:
        parts = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros, "groups": self.groups}
        return {name: part for name, part in parts.items() if part is not None}

    def _each(self, change: Callable[[Tensor], Tensor]) -> Self:
        return self._with({name: change(part) for name, part in self._parts().items()})

    def _with(self, parts: dict[str, Any]) -> Self:
        return replace(self, **parts)


Weight = Tensor | Quantised


def dense(weight: Weight) -> Tensor:
    return weight.multiplied_out() if isinstance(weight, Quantised) else weight


def widened(scales: Tensor) -> Tensor:
    return (scales.int() << 23).view(torch.float32) if scales.dtype == torch.uint8 else scales.float()


def joinable(weights: Sequence[Weight]) -> bool:
    """A checkpoint may leave some of a layer's matrices unquantised, or give each an order of its own."""
    first, quantised = weights[0], [weight for weight in weights if isinstance(weight, Quantised)]
    if not isinstance(first, Quantised) or len(quantised) < len(weights):
        return not quantised
    return all(
        other.form == first.form
        and (first.groups is None or other.groups is None or torch.equal(other.groups, first.groups))
        for other in quantised[1:]
    )


def joined(weights: Sequence[Weight]) -> Weight:
    """The rows of one after those of another. They stay quantised if they are `joinable`."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if not (isinstance(first, Quantised) and joinable(weights)):
        return torch.cat([dense(weight) for weight in weights], -2)
    names = first._parts().keys() - {"groups"}
    return first._with({name: torch.cat([getattr(each, name) for each in weights], -2) for name in names})


def stacked(weights: Sequence[Weight]) -> Weight:
    """Experts of one shape. They stay quantised if they have one form, in whatever orders of columns."""
    experts = [weight for weight in weights if isinstance(weight, Quantised)]
    if any(expert.groups is not None for expert in experts):
        experts = [replace(expert, groups=expert.column_groups()) for expert in experts]
    if len(experts) < len(weights) or len({expert.form for expert in experts}) > 1:
        return torch.stack([dense(weight) for weight in weights])
    parts = experts[0]._parts()
    return experts[0]._with({name: torch.stack([getattr(one, name) for one in experts]) for name in parts})
