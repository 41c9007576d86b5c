"""An image as the model's processor leaves it, and where it lies in a prompt. Needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Picture:
    """Hashed and compared by its digest alone."""

    digest: str
    text: str = field(compare=False, repr=False)  # what takes its placeholder's place in a prompt
    tokens: int = field(compare=False)  # the image tokens in that text, which the vision tower fills
    token_id: int = field(compare=False)  # of each of them
    arrays: Mapping[str, NDArray[Any]] = field(compare=False, repr=False)  # by the model's names for them
    # If `pixel_values` is still in bytes: the float32 that each of the 256 stands for.
    levels: NDArray[np.float32] | None = field(default=None, compare=False, repr=False)
    marks: str | None = field(default=None, compare=False)  # the model's input that marks image tokens

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


class Run(NamedTuple):
    """Image tokens side by side in a prompt. Text may part those of one picture, between its tiles."""

    start: int
    end: int
    picture: Picture
    skipped: int  # the picture's tokens in earlier runs


def runs_of(token_ids: Sequence[int], pictures: Sequence[Picture]) -> list[Run]:
    """The pictures take the prompt's image tokens in turn."""
    if not pictures:
        return []
    found = np.flatnonzero(np.asarray(token_ids) == pictures[0].token_id)
    runs = []
    for picture in pictures:
        own, found, skipped = found[: picture.tokens], found[picture.tokens :], 0
        for places in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1):
            runs.append(Run(int(places[0]), int(places[-1]) + 1, picture, skipped))
            skipped += len(places)
    return runs


def end_outside(runs: Sequence[Run], start: int, end: int) -> int:
    """Moves a chunk's end out of any run: to before it, or past it if the chunk has nothing else."""
    for run in runs:
        if run.start < end < run.end:
            return run.start if run.start > start else run.end
    return end
