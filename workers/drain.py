"""The task that a ticket starts: lease shards and commit their outcomes, until no shard is left.

All of a worker's leases are this loop's. Rows are tokenized ahead of it, and the engine never waits for it.
"""

import logging
import threading
import time
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate

from ..processes import logs
from ..processes.tickets import Tickets, model_queue
from ..protocol.errors import RequestError
from ..settings import MIB, Settings
from ..store import leases, results
from ..store.database import UNAVAILABLE, Database
from ..store.job_records import CALL_TIER
from ..store.leases import Lease
from ..store.outcomes import Advance, Outcome
from ..store.shares import ALONE, EXHAUSTED, Room
from ..store.workers import Worker
from .held_rows import HeldRows
from .row_work import refuse

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.1  # how long a busy worker goes without looking for more urgent shards
COMMIT_SECONDS = 0.1  # outcomes gather this long, unless someone is waiting for one
COMMIT_BYTES = 16 * MIB  # a driver makes several copies of a statement
RENEW_SECONDS = 1.0  # renewing is also how a worker learns of a cancel
OUTAGE_PAUSE_SECONDS = 0.5


class Drain:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        tickets: Tickets,
        workers: Sequence[Worker],
        held: HeldRows,
    ) -> None:
        self.lease_losses = 0
        self.idle_since: float | None = None  # None until it has found nothing to do
        self.leaving = False  # once set, it finishes what it holds and claims no more
        self._settings = settings
        self._database = database
        self._tickets = tickets
        self._workers = {worker.model: worker for worker in workers}  # the one served longest ago first
        self._held = held
        self._leases: dict[Lease, int] = {}  # with how many of its rows are not yet committed
        self._alone: Lease | None = None  # waits for all the others to end
        self._outcomes: list[Outcome] = []
        self._crashed: dict[Lease, int] = {}
        self._served_at: dict[str, float] = {}
        self._more_queued = True  # the last claim filled the worker, so the queue may not be empty
        self._claimed_at = self._committed_at = self._renewed_at = 0.0

    def run(self, stopping: threading.Event) -> None:
        failing = False
        while not stopping.is_set():
            try:
                self._held.check()
                self._take_news()
                self._renew()
                self._claim()
                if self._crashed or (self._outcomes and self._commit_is_due()):
                    self._commit()
                elif not self._leases and self._held.engine.started:
                    self.idle_since = self.idle_since or time.monotonic()
                    return
                else:
                    self._held.news.wait(LOOK_SECONDS)
                failing = False
            except UNAVAILABLE as error:  # the engine carries on, and its results wait here
                if not failing:
                    log.warning("cannot use the database; trying again", extra={"error": logs.reason(error)})
                failing = True
                stopping.wait(OUTAGE_PAUSE_SECONDS)

    def hand_back(self, suspect: bool = False) -> None:
        """Commit what is finished, and free the rest. The claims count only if a row may be to blame."""
        self._held.drop(self._leases)
        self._take_news()
        self._commit()
        if self._leases:
            leases.release(
                self._database,
                {
                    lease: lease.shard.attempts + (suspect and lease is not self._alone)
                    for lease in self._leases
                },
            )
            log.info("shards handed back", extra={"shards": len(self._leases)})

    def _take_news(self) -> None:
        outcomes, crashed = self._held.take()
        self._outcomes += outcomes
        self._crashed |= crashed

    def _claim(self) -> None:
        if self._alone or self.leaving or not self._held.engine.started:
            return self._start_alone()
        if sum(outcome.size for outcome in self._outcomes) > COMMIT_BYTES:
            return None
        held = self._held.shards()
        room = Room(self._held.room, self._settings.held_bytes, held, self._served_at)
        has_room = (
            sum(each.sequences for each in held) < room.sequences
            and sum(each.bytes for each in held) < room.bytes
        )
        hungry = not self._leases or (self._more_queued and has_room)
        if not hungry and time.monotonic() - self._claimed_at < LOOK_SECONDS:
            return None
        claimed = leases.claim(self._database, [*self._workers.values()], room, self._settings.lease_seconds)
        self._claimed_at = time.monotonic()
        self._more_queued = bool(claimed) or not has_room
        again = {lease.shard.id for lease in claimed}  # our own, if it expired unnoticed
        self._forget({lease for lease in self._leases if lease.shard.id in again})
        for lease in claimed:
            self._served_at[lease.shard.owner] = time.monotonic()
            self._workers[lease.model] = self._workers.pop(lease.model)
            self._accept(lease)
        return self._start_alone()

    def _accept(self, lease: Lease) -> None:
        self._leases[lease], self.idle_since = len(lease.rows), None
        if lease.shard.attempts >= EXHAUSTED:
            [(row, _)] = lease.rows
            log.error("a row brings its worker down", extra={"job": lease.job.id, "row": row.index})
            message = "the worker died on this row, again and again, and with no other row running"
            error = RequestError(message, status_code=500, code="worker_crashed")
            self._outcomes.append(refuse(self._held.workshop.read(lease, row), error))
        elif lease.shard.attempts == ALONE:
            self._alone = lease
        else:
            self._held.add(lease)

    def _start_alone(self) -> None:
        if self._alone and [*self._leases] == [self._alone] and self._held.engine.started:
            leases.count_attempt(self._database, self._alone)
            self._held.add(self._alone)
            self._alone = None

    def _renew(self) -> None:
        lease_seconds = self._settings.lease_seconds
        if not self._leases or time.monotonic() - self._renewed_at < min(RENEW_SECONDS, lease_seconds / 4):
            return
        gone = leases.renew(self._database, self._leases, lease_seconds)
        self._renewed_at = time.monotonic()
        for lease, taken in gone.items():
            if taken:
                self.lease_losses += 1
                log.warning("a lease was lost", extra={"job": lease.job.id, "shard": lease.shard.id})
        self._forget(gone)

    def _forget(self, gone: Collection[Lease]) -> None:
        if gone:
            self._held.drop(gone)
            self._leases = {lease: left for lease, left in self._leases.items() if lease not in gone}
            self._alone = None if self._alone in gone else self._alone

    def _commit_is_due(self) -> bool:
        return (
            time.monotonic() - self._committed_at >= COMMIT_SECONDS
            or len(self._outcomes) >= min(sum(self._leases.values()), self._held.room)
            or sum(outcome.size for outcome in self._outcomes) > COMMIT_BYTES
            or any(outcome.lease.shard.tier == CALL_TIER for outcome in self._outcomes)
        )

    def _commit(self) -> None:
        while self._outcomes:
            sizes = list(accumulate(outcome.size for outcome in self._outcomes))
            self._commit_first(max(bisect_right(sizes, COMMIT_BYTES), 1))
            self._renew()
        if self._crashed:
            leases.release(self._database, self._crashed)
            self._forget(self._crashed)
            for model in {lease.model for lease in self._crashed}:
                self._tickets.offer(model_queue(model))
            self._crashed = {}

    def _commit_first(self, count: int) -> None:
        committed = self._outcomes[:count]
        for job in results.commit(self._database, committed, self._settings.shard_rows):
            if not job.terms.hidden:
                log.info(
                    "job completed", extra={"job": job.id, "completed": job.completed, "failed": job.failed}
                )
        self._outcomes, self._committed_at = self._outcomes[count:], time.monotonic()
        models = set()
        for outcome in committed:
            if outcome.lease in self._leases:
                self._leases[outcome.lease] -= 1
            if isinstance(outcome.fate, Advance):
                models.add(outcome.lease.job.queue_of(outcome.fate.stage))
        self._leases = {lease: left for lease, left in self._leases.items() if left}
        for model in models:
            self._tickets.offer(model_queue(model))
