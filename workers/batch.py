"""The rows that a worker holds, whatever shard or job they come from, and the engine that they go through."""

import heapq
import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection

from ..engine.model_info import ModelError
from ..engine.requests import Request
from ..protocol.errors import RequestError
from ..rows.lines import Row
from ..settings import Settings
from ..store.results import Outcome
from ..store.shards import Lease
from ..translation import Translator
from . import row_work
from .engine_process import EngineLost, EngineProcess
from .row_work import RowWork

log = logging.getLogger(__name__)

FEED_SECONDS = 0.1  # of tokenizing, before the engine gets what is ready
LONE_CRASHES = 2  # the first may have had nothing to do with the row


class Batch:
    def __init__(
        self,
        settings: Settings,
        translator: Translator,
        engine: EngineProcess,
        start_engine: Callable[[], EngineProcess],
    ) -> None:
        assert engine.loaded is not None
        self.engine = engine
        self.engine_restarts = 0
        self.room = 2 * engine.stats.capacity  # one batch running and one ready behind it
        self._settings = settings
        self._translator = translator
        self._start_engine = start_engine
        self._info = engine.loaded.info
        self._numbers = itertools.count()
        self._waiting: list[tuple[int, int, Lease, Row, bytes | None]] = []  # a heap: by priority, then age
        self._suspects: deque[list[RowWork]] = deque()  # after a crash, groups that each get the engine alone
        self._running: dict[RowWork, int] = {}  # with its number of sequences
        self._by_key: dict[int, RowWork] = {}
        self._answered: list[RowWork] = []
        self._refused: list[Outcome] = []
        self._behind = False  # the last feed ran out of time

    def add(self, lease: Lease) -> None:
        for row, candidates in lease.rows:
            heapq.heappush(self._waiting, (-lease.job.priority, next(self._numbers), lease, row, candidates))

    def drop(self, leases: Collection[Lease]) -> None:
        """Forget these leases' rows, and abort the ones in the engine."""
        self._waiting = sorted(entry for entry in self._waiting if entry[2] not in leases)
        kept = ([work for work in group if work.lease not in leases] for group in self._suspects)
        self._suspects = deque(filter(None, kept))
        self._running = {work: count for work, count in self._running.items() if work.lease not in leases}
        self.engine.send(abort=[key for key, work in self._by_key.items() if work.lease in leases])
        self._by_key = {key: work for key, work in self._by_key.items() if work.lease not in leases}

    def rows_by_priority(self) -> Counter[int]:
        """The rows that the engine has yet to answer."""
        counts = Counter(-entry[0] for entry in self._waiting)
        counts.update(work.lease.job.priority for work in itertools.chain(self._running, *self._suspects))
        return counts

    def feed(self) -> None:
        if self.engine.loaded is None:
            return
        if not self._suspects:
            self._run(self._next_rows())
        elif not self._running:
            self._run(self._suspects[0])

    def collect(self, wait_seconds: float) -> None:
        try:
            results = self.engine.receive(0 if self._behind else wait_seconds)
        except EngineLost as lost:
            if self.engine.loaded is None:
                raise  # no row is to blame for a crash while loading
            self._recover(lost)
            return
        if self.engine.loaded and self.engine.loaded.info != self._info:
            raise ModelError("the model's files changed while it was being served; start the worker again")
        for key, result in results:
            work = self._by_key.pop(key)
            work.results[key] = result
            work.unanswered -= 1
            if not work.unanswered:
                del self._running[work]
                self._answered.append(work)
        if self._suspects and not any(work.unanswered for work in self._suspects[0]):
            self._suspects.popleft()

    def take_outcomes(self) -> list[Outcome]:
        answers = [row_work.finish(self._settings, self._translator, work) for work in self._answered]
        outcomes, self._refused, self._answered = self._refused + answers, [], []
        return outcomes

    def _next_rows(self) -> list[RowWork]:
        chosen = []
        sequences = sum(self._running.values())
        deadline = time.monotonic() + FEED_SECONDS
        self._behind = False
        while self._waiting and not self._behind:
            if sequences >= self.room and not self._waiting[0][2].job.synchronous:
                break
            _, _, lease, row, candidates = heapq.heappop(self._waiting)
            begun = row_work.begin(self._settings, self._translator, lease, row, candidates)
            if isinstance(begun, Outcome):
                self._refused.append(begun)
            else:
                chosen.append(begun)
                sequences += begun.sequences
            self._behind = time.monotonic() > deadline
        return chosen

    def _run(self, rows: list[RowWork]) -> None:
        orders: list[tuple[int, Request, bool]] = []
        for work in rows:
            work.results, work.unanswered = {}, len(work.requests)
            self._running[work] = work.sequences
            for request in work.requests:
                key = next(self._numbers)
                work.results[key], self._by_key[key] = None, work
                orders.append((key, request, work.lease.job.synchronous))
        if orders:
            self.engine.send(orders)

    def _recover(self, lost: EngineLost) -> None:
        """Halve the rows that were in flight, until a row that brings the engine down stands alone."""
        rows = list(self._running)
        job_ids = sorted({work.lease.job.id for work in rows})
        log.error(f"the engine {lost}; starting it again", extra={"rows": len(rows), "jobs": job_ids})
        self.engine.close()
        self.engine = self._start_engine()
        self.engine_restarts += 1
        self._running, self._by_key, self._behind = {}, {}, False
        if rows and self._suspects:
            self._suspects.popleft()  # they are what was left of this group
        if len(rows) > 1:
            middle = len(rows) // 2
            self._suspects.extendleft([rows[middle:], rows[:middle]])
        elif rows:
            [work] = rows
            work.lone_crashes += 1
            if work.lone_crashes < LONE_CRASHES:
                self._suspects.appendleft(rows)
                return
            log.error(
                "a row brings the engine down", extra={"job": work.lease.job.id, "row": work.parsed.index}
            )
            message = f"the engine {lost} on this row, {LONE_CRASHES} times, with no other row running"
            error = RequestError(message, status_code=500, code="engine_crashed")
            self._refused.append(row_work.refuse(work.lease, work.parsed, error))
