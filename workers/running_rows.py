"""The rows that are in one run of the engine: whether another fits, and which row each result is for."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ..engine.pictures import Picture
from ..engine.requests import Request, Result
from ..settings import Settings
from ..store.job_records import CALL_TIER
from . import result_sizes
from .row_work import RowWork

RESULT_LIMITS = 4  # the rows may be expected to make this many results of the largest size


class RunningRows:
    def __init__(self, settings: Settings, most_sequences: int) -> None:
        self._settings = settings
        self._most_sequences = most_sequences
        self._rows: dict[RowWork, int] = {}  # with the expected size of its results
        self._by_key: dict[int, RowWork] = {}  # of the requests that have no result yet
        self._pictures: Counter[Picture] = Counter()  # with how many of the rows have each
        self._sequences = self._result_bytes = self._picture_bytes = 0
        self._keys = itertools.count()

    def __iter__(self) -> Iterator[RowWork]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def has_room_for(self, work: RowWork) -> bool:
        """A call may join a full batch, and has twice the room for bytes."""
        is_call = work.lease.shard.tier == CALL_TIER
        times, settings = 2 if is_call else 1, self._settings
        return (
            (is_call or self._sequences < self._most_sequences)
            and self._result_bytes < times * RESULT_LIMITS * settings.max_result_bytes
            and (
                self._picture_bytes < times * settings.held_image_bytes
                or self._pictures.keys() >= work.pictures
            )
        )

    def add(self, work: RowWork, adapter: str | None) -> list[tuple[int, Request, bool]]:
        """Returns what to send to the engine: each request with its key, and whether it is urgent."""
        self._rows[work] = expected = sum(map(result_sizes.expected_size, work.requests))
        self._sequences += work.sequences
        self._result_bytes += expected
        for picture in work.pictures:
            if picture not in self._pictures:
                self._picture_bytes += picture.nbytes
            self._pictures[picture] += 1
        work.unanswered = len(work.requests)
        orders, urgent = [], work.lease.shard.tier == CALL_TIER
        for request in work.requests:
            key = next(self._keys)
            work.results[key], self._by_key[key] = None, work
            orders.append((key, replace(request, adapter=adapter) if adapter else request, urgent))
        return orders

    def note(self, key: int, result: Result) -> RowWork | None:
        """The result's row, if that needs no more."""
        if (work := self._by_key.pop(key, None)) is None:
            return None
        work.results[key] = result
        work.unanswered -= 1
        work.result_bytes += result_sizes.size_of(result)
        return work if not work.unanswered or work.result_bytes > self._settings.max_result_bytes else None

    def remove(self, work: RowWork) -> list[int]:
        """Returns the keys that the engine is to abort."""
        self._sequences -= work.sequences
        self._result_bytes -= self._rows.pop(work)
        for picture in work.pictures:
            self._pictures[picture] -= 1
            if not self._pictures[picture]:
                del self._pictures[picture]
                self._picture_bytes -= picture.nbytes
        return [key for key in work.results if self._by_key.pop(key, None)]
