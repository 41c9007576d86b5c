"""How long an engine's steps took, as sums from which the time of a far larger job can be told."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from ..engine.requests import Stats

_LEAST_SPREAD = 0.1  # of the batch's sizes, relative to their mean, through which a line is fitted


class StepTimes(NamedTuple):
    seconds: float = 0
    steps: float = 0
    spare: float = 0  # of those steps, how many a full batch would have saved
    # The sums that fit a line to the steps that only decode: their seconds against their sequences.
    fitted: float = 0
    sizes: float = 0
    squares: float = 0
    times: float = 0
    products: float = 0

    @classmethod
    def of_step(cls, seconds: float, before: Stats, after: Stats) -> Self:
        size = after.generated_tokens - before.generated_tokens
        spare = 0 if after.waiting else max(1 - max(size, after.running) / max(after.capacity, 1), 0)
        if after.waiting == before.waiting and 0 < after.running <= min(size, before.running):
            return cls(seconds, 1, spare, 1, size, size * size, seconds, size * seconds)
        return cls(seconds, 1, spare)

    @classmethod
    def of(cls, parts: Iterable["StepTimes"]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))

    def share(self, part: float) -> Self:
        return type(self)(*(part * value for value in self))

    def seconds_for(self, factor: float) -> float:
        """For `factor` times the rows. The further ones run in full batches, and the job has one tail."""
        return self.seconds + (factor - 1) * max(self.seconds - self.spare * self._fixed_seconds(), 0)

    def _fixed_seconds(self) -> float:
        """What a step takes however few sequences it has. 0 if the steps were too alike to tell."""
        spread = self.fitted * self.squares - self.sizes**2
        if spread <= (_LEAST_SPREAD * self.sizes) ** 2:
            return 0
        slope = max((self.fitted * self.products - self.sizes * self.times) / spread, 0)
        return max((self.times - slope * self.sizes) / self.fitted, 0)
