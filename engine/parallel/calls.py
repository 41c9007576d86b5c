"""A call as it travels to the other ranks: its description through a pipe, and its tensors in one buffer."""

import io
import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer that has less


class Call(NamedTuple):
    description: bytes
    buffer_bytes: int
    inference: bool


class _Place(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def pack(value: object, common: Sequence[object], device: torch.device) -> tuple[Call, Tensor]:
    """Each of `common` is sent as its number, and stands for the receiver's own."""
    packer = _Packer(description := io.BytesIO(), common, device)
    packer.dump(value)
    buffer = torch.empty(packer.size, dtype=torch.uint8, device=device)
    for tensor, place in packer.tensors:
        _view(buffer, place).copy_(tensor)
    return Call(description.getvalue(), packer.size, torch.is_inference_mode_enabled()), buffer


def unpack(call: Call, common: Sequence[object], buffer: Tensor) -> Any:
    return _Unpacker(io.BytesIO(call.description), common, buffer).load()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, common: Sequence[object], device: torch.device) -> None:
        super().__init__(file)
        self.tensors: list[tuple[Tensor, _Place]] = []
        self.size = 0
        self._known: dict[int, int | _Place] = {id(each): number for number, each in enumerate(common)}
        self._device = device

    def persistent_id(self, found: Any) -> int | _Place | None:
        if id(found) not in self._known and isinstance(found, Tensor) and found.device == self._device:
            place = self._known[id(found)] = _Place(self.size, tuple(found.shape), found.dtype)
            self.tensors.append((found, place))
            self.size += found.nbytes + -found.nbytes % _ALIGNMENT
        return self._known.get(id(found))


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, common: Sequence[object], buffer: Tensor) -> None:
        super().__init__(file)
        self._common, self._buffer = common, buffer

    def persistent_load(self, place: int | _Place) -> object:
        return self._common[place] if isinstance(place, int) else _view(self._buffer, place)


def _view(buffer: Tensor, place: _Place) -> Tensor:
    size = math.prod(place.shape) * place.dtype.itemsize
    return buffer[place.start : place.start + size].view(place.dtype).view(place.shape)
