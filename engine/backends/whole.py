"""The stepper for rows that are computed in one pass, with no cache: encoders, packed or padded."""

from collections import deque
from collections.abc import Callable

from torch import Tensor

from ..kernels.transfers import Download
from ..requests import Request
from ..scheduling.sequences import Pending
from .stepper import Occupancy, pooled_results

# Removes the next step's rows from the queue, given the most rows and tokens. Always takes at least one.
Take = Callable[[deque[Pending], int, int], list[Pending]]


def take_in_order(waiting: deque[Pending], max_rows: int, max_tokens: int) -> list[Pending]:
    taken: list[Pending] = []
    while waiting and len(taken) < max_rows:
        max_tokens -= len(waiting[0].request.token_ids)
        if taken and max_tokens < 0:
            break
        taken.append(waiting.popleft())
    return taken


class WholeStepper:
    def __init__(
        self, forward: Callable[[list[Request]], Tensor], take: Take, max_rows: int, max_step_tokens: int
    ) -> None:
        self._forward = forward
        self._take = take
        self._max_rows = max_rows
        self._max_step_tokens = self._full_step_tokens = max_step_tokens
        self._waiting: deque[Pending] = deque()
        self._taken: list[Pending] = []
        self._in_flight: tuple[list[Pending], Download] | None = None

    def add(self, pending: Pending) -> None:
        if pending.urgent:
            self._waiting.appendleft(pending)
        else:
            self._waiting.append(pending)

    def step(self) -> None:
        """On a GPU a step is queued before the last one's results are read."""
        taken = self._take(self._waiting, self._max_rows, self._max_step_tokens) if self._waiting else []
        self._taken = [pending for pending in taken if not pending.closed]
        values = self._forward([pending.request for pending in self._taken]) if self._taken else None
        launched = None if values is None else (self._taken, Download(values))
        self._collect()
        self._in_flight = launched
        if values is not None and not values.is_cuda:
            self._collect()

    def shrink(self) -> bool:
        self._waiting.extendleft(reversed(self._taken))
        self._max_step_tokens = sum(len(pending.request.token_ids) for pending in self._taken) // 2
        return len(self._taken) > 1

    def grow(self) -> None:
        self._max_step_tokens = min(2 * max(self._max_step_tokens, 1), self._full_step_tokens)

    def occupancy(self) -> Occupancy:
        return Occupancy(
            sum(not pending.closed for pending in self._taken), len(self._waiting), self._max_rows
        )

    def _collect(self) -> None:
        if self._in_flight:
            (pendings, download), self._in_flight = self._in_flight, None
            for pending, result in zip(pendings, pooled_results(download.wait()[0], pendings), strict=True):
                pending.finish(result)
