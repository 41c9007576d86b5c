"""The rows that a worker holds, of whatever shard, job or adapter, and the engine that they go through.

One thread tokenizes rows ahead of the engine, and another turns its results into outcomes. Neither uses SQL.
"""

import heapq
import itertools
import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from ..engine.pictures import Picture
from ..engine.requests import Request, Result
from ..protocol.errors import RequestError
from ..settings import MIB, Settings
from ..store.job_records import CALL_TIER
from ..store.leases import Lease, Leased
from ..store.outcomes import Outcome
from ..store.shares import ALONE, SPLIT, SUSPECT, Shard
from ..store.step_times import StepTimes
from ..translation import Translator
from ..translation.images import IMAGES_AT_ONCE
from . import result_sizes
from .engine_process import EngineLost, EngineProcess
from .row_work import RowWork, Workshop, refuse

log = logging.getLogger(__name__)

GROUP_ROWS = 128  # that are tokenized together
GROUP_BYTES = MIB // 2
FEW_ROWS = 8  # so few that trying each costs less than loading the model once more
FROZEN_SECONDS = 1  # between two checks: the whole process was held up, and no row is to blame
RESULT_LIMITS = 4  # the rows in the engine may be expected to make this many results of the largest size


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
        self._waiting: defaultdict[str, list[tuple[int, int, int, Lease]]] = defaultdict(list)  # heaps
        self._ready: list[tuple[int, int, RowWork]] = []  # a heap
        self._running: dict[RowWork, int] = {}  # with the expected size of its results
        self._load: Counter[str] = Counter()  # of the running rows
        self._pictures: Counter[Picture] = Counter()  # with how many of those rows have each
        self._by_key: dict[int, RowWork] = {}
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
            heapq.heappush(
                self._waiting[lease.shard.owner],
                (lease.shard.tier, lease.shard.rank, next(self._numbers), lease),
            )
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
            while not (self._closed or (taken := self._next_rows())):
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
            self._put_back(taken[len(begun) :])
            for work in done:
                if isinstance(work, RowWork) and work.lease in self._left:
                    heapq.heappush(self._ready, (work.lease.shard.tier, next(self._numbers), work))
            self._settle([each for each in done if isinstance(each, Outcome)])
            self._feed()

    def _workshop_of(self, lease: Lease) -> Workshop:
        return self._adapted.get(lease.model, self.workshop)

    def _next_rows(self) -> list[tuple[Lease, Leased]]:
        """Owners by the age of their first leases, so that nobody's priorities put off another's rows."""
        taken: list[tuple[Lease, Leased]] = []
        size = 0
        while self._waiting and len(taken) < GROUP_ROWS and size < GROUP_BYTES:
            owner = min(
                self._waiting, key=lambda name: (self._waiting[name][0][0], self._waiting[name][0][2])
            )
            tier, _, _, lease = self._waiting[owner][0]
            if (self._ready and tier >= self._ready[0][0]) or (taken and tier > taken[0][0].shard.tier):
                break
            if taken and lease.model != taken[0][0].model:  # a group has one translator
                break
            while lease.rows and len(taken) < GROUP_ROWS and size < GROUP_BYTES:
                taken.append((lease, leased := lease.rows.popleft()))
                size += len(leased.row.data) + len(leased.records or b"")
            if not lease.rows:
                heapq.heappop(self._waiting[owner])
                if not self._waiting[owner]:
                    del self._waiting[owner]
        return taken

    def _put_back(self, rows: Sequence[tuple[Lease, Leased]]) -> None:
        """They are the next again."""
        for lease, leased in (each for each in reversed(rows) if each[0] in self._left):
            if not lease.rows:
                place = (lease.shard.tier, lease.shard.rank, -next(self._numbers), lease)
                heapq.heappush(self._waiting[lease.shard.owner], place)
            lease.rows.appendleft(leased)

    def _feed(self) -> None:
        """Give the engine the ready rows that it has room for."""
        orders: list[tuple[int, Request, bool]] = []
        most_bytes = RESULT_LIMITS * self._settings.max_result_bytes
        while self._ready and self.engine.started:
            tier, _, work = self._ready[0]
            full = self._load["sequences"] >= self.room and tier != CALL_TIER
            if full or self._load["bytes"] >= most_bytes * (1 + (tier == CALL_TIER)):
                break
            new, room = work.pictures - self._pictures.keys(), self._settings.held_image_bytes
            if new and self._load["picture_bytes"] >= room * (1 + (tier == CALL_TIER)):
                break
            heapq.heappop(self._ready)
            self._pictures.update(work.pictures)
            self._load["picture_bytes"] += sum(picture.nbytes for picture in new)
            self._running[work] = expected = sum(map(result_sizes.expected_size, work.requests))
            self._load["sequences"] += work.sequences
            self._load["bytes"] += expected
            work.unanswered = len(work.requests)
            adapter = work.lease.model if self._adapted and work.lease.model in self._adapted else None
            for request in work.requests:
                key = next(self._numbers)
                work.results[key], self._by_key[key] = None, work
                adapted = replace(request, adapter=adapter) if adapter else request
                orders.append((key, adapted, tier == CALL_TIER))
        if orders:
            self.engine.send(orders)
        if not self._ready or orders:
            self._changed.notify_all()

    def _stop(self, work: RowWork) -> None:
        self._load["sequences"] -= work.sequences
        self._load["bytes"] -= self._running.pop(work)
        for picture in work.pictures:
            self._pictures[picture] -= 1
            if not self._pictures[picture]:
                del self._pictures[picture]
                self._load["picture_bytes"] -= picture.nbytes
        if work.unanswered:
            self.engine.send(abort=[key for key in work.results if self._by_key.pop(key, None)])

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
            if work := self._by_key.pop(key, None):
                work.results[key] = result
                work.unanswered -= 1
                work.result_bytes += result_sizes.size_of(result)
                if not work.unanswered or work.result_bytes > self._settings.max_result_bytes:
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
            self._running, self._by_key, self._load, self._pictures = {}, {}, Counter(), Counter()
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
