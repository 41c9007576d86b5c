"""An image as the model's processor leaves it, and where it lies in a prompt. Needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Picture:
    """Hashed and compared by its digest alone."""

    digest: str
    text: str = field(compare=False, repr=False)  # what takes its placeholder's place in a prompt
    tokens: int = field(compare=False)  # the image tokens in that text, which the vision tower fills
    arrays: Mapping[str, NDArray[Any]] = field(compare=False, repr=False)  # by the model's names for them
    # If `pixel_values` is still in bytes: the float32 that each of the 256 stands for.
    levels: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)
    marks: str | None = field(default=None, compare=False)  # the model's input that marks image tokens

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


def places_of(token_ids: Sequence[int], pictures: Sequence[Picture], token_id: int) -> list[NDArray[np.intp]]:
    """Each picture's positions. The pictures take the prompt's image tokens in turn."""
    found = np.flatnonzero(np.asarray(token_ids) == token_id)
    return np.split(found, np.cumsum([picture.tokens for picture in pictures]))[:-1]
