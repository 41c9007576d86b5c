"""What a row's settings do to single tokens' logits, kept between steps in the kernel's form."""

from array import array
from collections.abc import Iterable, Sequence

from ..requests import Sampling


class Marks:
    """Some of a row's tokens, with their values."""

    __slots__ = ("tokens", "values")

    def __init__(self, tokens: Iterable[int] = (), values: Iterable[float] = ()) -> None:
        self.tokens, self.values = array("i", tokens), array("f", values)


class Penalties:
    """A new token changes one entry, so that no step walks through the prompt or the answer again."""

    __slots__ = ("_counts", "_places", "_sampling", "biases", "repeats", "shifts")

    def __init__(self, sampling: Sampling, context: Sequence[int]) -> None:
        self._sampling = sampling
        self._places: dict[int, int] = {}  # of each generated token, in `_counts` and `shifts`
        self._counts = array("i")
        self.biases = Marks(*zip(*sampling.logit_bias, strict=True))
        scales = sampling.repetition_penalty != 1
        self.repeats = Marks(set(context) if scales else (), [sampling.repetition_penalty])
        self.shifts = Marks()

    @classmethod
    def of(cls, sampling: Sampling, context: Sequence[int]) -> "Penalties | None":
        return cls(sampling, context) if _counts_tokens(sampling) or sampling.logit_bias else None

    def count(self, token: int) -> None:
        sampling = self._sampling
        if not _counts_tokens(sampling):
            return
        if (place := self._places.setdefault(token, len(self._places))) == len(self._counts):
            self._counts.append(0)
            if sampling.repetition_penalty != 1:
                self.repeats.tokens.append(token)
            if sampling.presence_penalty or sampling.frequency_penalty:
                self.shifts.tokens.append(token)
                self.shifts.values.append(0)
        if self.shifts.tokens:
            self._counts[place] = count = self._counts[place] + 1
            self.shifts.values[place] = -(sampling.frequency_penalty * count + sampling.presence_penalty)


def _counts_tokens(sampling: Sampling) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)


NO_PENALTIES = Penalties(Sampling(0), ())  # stands for a row that has none
