"""M-RoPE: an image's tokens lie on a grid, and the text after it counts on from the grid's far edge."""

from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from ..requests import Request
from ..scheduling.sequences import Sequence
from .plain import PIXELS, accepted, join

Shifts = NDArray[np.int32]  # [axes, tokens], from positions in a sequence to those that RoPE reads


class RopeAxes:
    def __init__(self, get_rope_index: Callable[..., Any]) -> None:
        self._get_rope_index = get_rope_index
        self._known: WeakKeyDictionary[Sequence, Shifts] = WeakKeyDictionary()

    @classmethod
    def of(cls, body: Any) -> Self | None:
        return cls(body.get_rope_index) if hasattr(body, "get_rope_index") else None

    def shifts(self, rows: list[tuple[Sequence, Any]]) -> list[Shifts]:
        """For some positions of each sequence. One at least has images."""
        found = [
            self.of_row(sequence, at) if sequence.pending.request.images else None for sequence, at in rows
        ]
        axes = next(len(own) for own in found if own is not None)
        return [
            np.zeros((axes, len(at)), np.int32) if own is None else own
            for own, (_, at) in zip(found, rows, strict=True)
        ]

    def of_row(self, sequence: Sequence, positions: Any) -> Shifts:
        if (shifts := self._known.get(sequence)) is None:
            shifts = self._known[sequence] = self._of_prompt(sequence.pending.request)
        taken: Shifts = shifts.take(positions, 1, mode="clip")
        return taken

    def _of_prompt(self, request: Request) -> Shifts:
        """With one more column, which holds for every generated token."""
        ids, pictures = torch.tensor([request.token_ids]), request.images
        names = pictures[0].arrays.keys() - {PIXELS}
        given = {
            name: torch.tensor(join([picture.arrays[name] for picture in pictures], 0)) for name in names
        }
        given["mm_token_type_ids"] = (ids == pictures[0].token_id).int()
        positions, later = self._get_rope_index(ids, **accepted(self._get_rope_index, given))
        shifts = positions[:, 0] - torch.arange(ids.shape[1])
        return torch.cat([shifts, later.expand(len(shifts), 1)], 1).int().numpy()
