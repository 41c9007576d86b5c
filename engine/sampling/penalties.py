"""What a row's settings do to single tokens' logits, kept between steps in the kernel's form."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..kernels.interface import Entries
from ..kernels.transfers import upload
from ..requests import Sampling


class Marks:
    """Some of a row's tokens, with their values."""

    __slots__ = ("tokens", "values")

    def __init__(self, tokens: Iterable[int] = (), values: Iterable[float] = ()) -> None:
        self.tokens, self.values = array("i", tokens), array("f", values)


class Penalties:
    """A new token changes one entry, so that no step walks through the prompt or the answer again."""

    __slots__ = ("_counted", "_sampling", "biases", "repeats", "shifts")

    def __init__(self, sampling: Sampling, context: Sequence[int]) -> None:
        self._sampling = sampling
        self._counted: dict[int, list[int]] = {}  # each generated token's place among them, and its count
        self.biases = Marks(*zip(*sampling.logit_bias, strict=True))
        scales = sampling.repetition_penalty != 1
        self.repeats = Marks(set(context) if scales else (), [sampling.repetition_penalty])
        self.shifts = Marks()

    @classmethod
    def of(cls, sampling: Sampling, context: Sequence[int]) -> "Penalties | None":
        counts = sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
        return cls(sampling, context) if counts or sampling.logit_bias else None

    def count(self, token: int) -> None:
        sampling = self._sampling
        shifts = sampling.presence_penalty or sampling.frequency_penalty
        if (counted := self._counted.get(token)) is None:
            counted = self._counted[token] = [len(self._counted), 0]
            if sampling.repetition_penalty != 1:
                self.repeats.tokens.append(token)
            if shifts:
                self.shifts.tokens.append(token)
                self.shifts.values.append(0)
        if shifts:
            counted[1] += 1
            shift = sampling.frequency_penalty * counted[1] + sampling.presence_penalty
            self.shifts.values[counted[0]] = -shift


NO_PENALTIES = Penalties(Sampling(0), ())  # stands for a row that has none


def entries_of(rows: list[Marks], device: torch.device) -> Entries | None:
    lists = [marks.tokens for marks in rows]
    if not any(lists):
        return None
    tokens, values = bytearray().join(lists), bytearray().join([marks.values for marks in rows])
    return Entries(
        upload(list(map(len, lists)), np.int32, device),
        upload(np.frombuffer(tokens, np.int32), np.int32, device),
        upload(np.frombuffer(values, np.float32), np.float32, device),
    )
