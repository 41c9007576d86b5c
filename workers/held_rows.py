"""The rows that a worker holds, of whatever shard, job or adapter, and the engine that they go through.

One thread tokenizes rows ahead of the engine, and another turns its results into outcomes. Neither uses SQL.
"""

import heapq
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from ..engine.requests import Request, Result
from ..protocol.errors import RequestError
from ..settings import Settings
from ..store.leases import Lease
from ..store.outcomes import Outcome
from ..store.shares import ALONE, SPLIT, SUSPECT, Shard
from ..store.step_times import StepTimes
from ..translation import Translator
from ..translation.images import IMAGES_AT_ONCE
from .engine_process import EngineLost, EngineProcess
from .row_work import RowWork, Workshop, refuse
from .running_rows import RunningRows
from .waiting_rows import WaitingRows

log = logging.getLogger(__name__)

FEW_ROWS = 8  # so few that trying each costs less than loading the model once more
FROZEN_SECONDS = 1  # between two checks: the whole process was held up, and no row is to blame


class HeldRows:
    def __init__(
        self,
        settings: Settings,
        translator: Translator,
        engine: EngineProcess,
        start_engine: Callable[[], EngineProcess],
        adapters: Mapping[str, Translator] | None = None,
    ) -> None:
        assert engine.started is not None
        self.engine = engine
        self.engine_restarts = self._checked_restarts = 0
        self.room = 2 * engine.stats.capacity  # sequences: one batch running and one ready behind it
        self.news = threading.Event()  # there are outcomes or crashed leases to take
        self._started, info = engine.started, engine.started.info
        self.workshop = Workshop(settings, translator, info.max_length, info.encoder_decoder)
        self._adapted = {
            name: replace(self.workshop, translator=own, max_length=self._started.of(name).info.max_length)
            for name, own in (adapters or {}).items()
        }
        self._settings = settings
        self._start_engine = start_engine
        self._numbers = itertools.count()
        self._changed = threading.Condition()  # guards all that follows
        self._left: dict[Lease, int] = {}  # with how many of its rows have no outcome yet
        self._waiting = WaitingRows()
        self._ready: list[tuple[int, int, RowWork]] = []  # a heap, by tier and arrival
        self._running = RunningRows(settings, self.room)
        self._outcomes: list[Outcome] = []
        self._crashed: dict[Lease, int] = {}
        self._closed = False
        self._failure: Exception | None = None
        self._busy_since: dict[str, float] = {}  # by thread
        self._checked_at = self._awake_at = 0.0
        for loop in (self._prepare_some, self._collect_some):
            threading.Thread(target=self._repeat, args=(loop,), name=loop.__name__, daemon=True).start()

    def add(self, lease: Lease) -> None:
        with self._changed:
            self._left[lease] = len(lease.rows)
            self._waiting.add(lease)
            self._changed.notify_all()

    def drop(self, leases: Collection[Lease]) -> None:
        """Forget these leases' rows, and abort the ones in the engine."""
        with self._changed:
            for lease in leases:
                self._left.pop(lease, None)
                lease.rows.clear()
            self._ready = sorted(entry for entry in self._ready if entry[2].lease in self._left)
            for work in [work for work in self._running if work.lease not in self._left]:
                self._stop(work)
            self._feed()

    def shards(self) -> list[Shard]:
        """Each with what is left of it."""
        with self._changed:
            return [_part(lease.shard, left) for lease, left in self._left.items()]

    def take(self) -> tuple[list[Outcome], dict[Lease, int]]:
        """The outcomes, and the leases that an engine's crash has ended, with the attempts against each."""
        with self._changed:
            self.news.clear()
            taken, self._outcomes, self._crashed = (self._outcomes, self._crashed), [], {}
            return taken

    def check(self) -> None:
        """Raises if the worker cannot go on."""
        if self._failure:
            raise self._failure
        now = time.monotonic()
        if now - self._checked_at > FROZEN_SECONDS:
            self._awake_at = now
        self._checked_at = now
        since = max(min([*self._busy_since.values()], default=now), self._awake_at)
        if now - since > self._settings.hang_seconds:
            raise TimeoutError(f"a row has held the worker up for {self._settings.hang_seconds:g} seconds")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self.engine.close()

    def _repeat(self, loop: Callable[[], None]) -> None:
        try:
            while not self._closed:
                loop()
        except Exception as error:
            self._failure = None if self._closed else error
            self.news.set()

    def _prepare_some(self) -> None:
        with self._changed:
            while not (self._closed or (taken := self._waiting.take(self._ready_tier))):
                self._changed.wait()
            if self._closed:
                return
        self._busy_since["prepare"] = time.monotonic()
        workshop, info = self._workshop_of(taken[0][0]), self._started.of(taken[0][0].model).info
        begun = workshop.begin(taken, IMAGES_AT_ONCE if info.image_placeholder else None)
        done = [
            workshop.finish(each) if isinstance(each, RowWork) and not each.requests else each
            for each in begun
        ]
        del self._busy_since["prepare"]
        with self._changed:
            self._waiting.put_back([each for each in taken[len(begun) :] if each[0] in self._left])
            for work in done:
                if isinstance(work, RowWork) and work.lease in self._left:
                    heapq.heappush(self._ready, (work.lease.shard.tier, next(self._numbers), work))
            self._settle([each for each in done if isinstance(each, Outcome)])
            self._feed()

    def _workshop_of(self, lease: Lease) -> Workshop:
        return self._adapted.get(lease.model, self.workshop)

    @property
    def _ready_tier(self) -> int | None:
        return self._ready[0][0] if self._ready else None

    def _feed(self) -> None:
        """Give the engine the ready rows that it has room for."""
        orders: list[tuple[int, Request, bool]] = []
        while self._ready and self.engine.started and self._running.has_room_for(self._ready[0][2]):
            _, _, work = heapq.heappop(self._ready)
            adapter = work.lease.model if self._adapted and work.lease.model in self._adapted else None
            orders += self._running.add(work, adapter)
        if orders:
            self.engine.send(orders)
        if not self._ready or orders:
            self._changed.notify_all()

    def _stop(self, work: RowWork) -> None:
        if keys := self._running.remove(work):
            self.engine.send(abort=keys)

    def _collect_some(self) -> None:
        try:
            results = self.engine.receive(0.2)
        except EngineLost as lost:
            if self.engine.started is None:
                raise  # no row is to blame for a crash while loading
            return self._recover(lost)
        if self.engine.started and self.engine_restarts > self._checked_restarts:
            self._started.check_successor(self.engine.started)
            self._checked_restarts = self.engine_restarts
        with self._changed:
            answered = deque(self._note(results))
            self._feed()
        del results
        self._busy_since["finish"] = time.monotonic()
        outcomes = [
            self._workshop_of(answered[0].lease).finish(answered.popleft()) for _ in range(len(answered))
        ]
        del self._busy_since["finish"]
        if outcomes or not self._running:  # with no row running, the time went on rows that were dropped
            _charge(outcomes, self.engine.times)
            self.engine.times = StepTimes()
        with self._changed:
            return self._settle(outcomes)

    def _note(self, results: Sequence[tuple[int, Result]]) -> list[RowWork]:
        """The rows that need no more."""
        answered = []
        for key, result in results:
            if work := self._running.note(key, result):
                self._stop(work)
                answered.append(work)
        return answered

    def _settle(self, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if left := self._left.get(outcome.lease):
                self._outcomes.append(outcome)
                self._left[outcome.lease] = left - 1
                if left == 1:
                    del self._left[outcome.lease]
        if outcomes:
            self.news.set()

    def _recover(self, lost: EngineLost) -> None:
        """The rows that were in flight become suspects, in SQL, so any worker may go on with them."""
        with self._changed:
            if self._closed:
                return
            rows = list(self._running)
            job_ids = sorted({work.lease.job.id for work in rows})
            log.error(f"the engine {lost}; starting it again", extra={"rows": len(rows), "jobs": job_ids})
            self._running = RunningRows(self._settings, self.room)
            self.engine.close()
            self.engine = self._start_engine()
            self.engine_restarts += 1
            if len(rows) == 1 and rows[0].lease.shard.attempts >= ALONE:
                log.error("a row brings the engine down", extra={"job": job_ids[0], "row": rows[0].row.index})
                message = f"the engine {lost} on this row, again and again, and with no other row running"
                self._settle([refuse(rows[0], RequestError(message, status_code=500, code="engine_crashed"))])
                return
            least = ALONE if len(rows) == 1 else SPLIT if len(rows) <= FEW_ROWS else SUSPECT
            self._crashed |= {
                work.lease: min(max(work.lease.shard.attempts + 1, least), ALONE) for work in rows
            }
            self.drop(self._crashed)
            self.news.set()


def _charge(outcomes: Sequence[Outcome], times: StepTimes) -> None:
    """Shares out the engine's time since the last outcomes. Only a trial has a use for it."""
    tokens = [outcome.usage.input_tokens + outcome.usage.output_tokens + 1 for outcome in outcomes]
    total = sum(tokens)
    for outcome, own in zip(outcomes, tokens, strict=True):
        if outcome.lease.spec.is_trial:
            outcome.times = times.share(own / total)


def _part(shard: Shard, rows: int) -> Shard:
    if rows == shard.size:
        return shard
    return shard._replace(
        sequences=-(-shard.sequences * rows // shard.size), bytes=shard.bytes * rows // shard.size
    )
