"""The task that a ticket starts: lease shards, keep the engine full and commit, until no shard is left."""

import logging
import threading
import time
from bisect import bisect_right
from collections.abc import Collection
from itertools import accumulate

from ..processes import logs
from ..processes.tickets import Tickets, model_queue
from ..settings import MIB, Settings
from ..store import results, shards
from ..store.database import UNAVAILABLE, Database
from ..store.results import Outcome
from ..store.shards import Lease
from ..store.workers import Worker
from .batch import Batch

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.1  # how long a busy worker goes without looking for more urgent shards
COMMIT_SECONDS = 0.1  # results gather this long, unless someone is waiting for one
COMMIT_BYTES = 64 * MIB  # PostgreSQL refuses a statement of 1 GB, however often it is tried
RENEW_SECONDS = 1.0  # renewing is also how a worker learns of a cancel
OUTAGE_PAUSE_SECONDS = 0.5


class Drain:
    def __init__(
        self, settings: Settings, database: Database, tickets: Tickets, worker: Worker, batch: Batch
    ) -> None:
        self.lease_losses = 0
        self._settings = settings
        self._database = database
        self._tickets = tickets
        self._worker = worker
        self._batch = batch
        self._leases: dict[Lease, int] = {}  # with how many of its rows are not yet committed
        self._outcomes: list[Outcome] = []
        self._more_queued = True  # the last claim filled the batch, so the queue may not be empty
        self._translating = False
        self._claimed_at = self._committed_at = self._renewed_at = 0.0

    def run(self, stopping: threading.Event) -> None:
        failing = False
        while not stopping.is_set():
            try:
                self._batch.collect(LOOK_SECONDS if self._leases else 0)
                self._renew()
                self._claim()
                if not self._leases:
                    return
                self._translating = True
                self._batch.feed()
                self._outcomes += self._batch.take_outcomes()
                self._translating = False
                if self._outcomes and self._commit_is_due():
                    self._commit()
                failing = False
            except UNAVAILABLE as error:  # the engine carries on, and its results wait here
                if not failing:
                    log.warning("cannot use the database; trying again", extra={"error": logs.reason(error)})
                failing = True
                stopping.wait(OUTAGE_PAUSE_SECONDS)

    def keep_leases(self) -> None:
        """For another thread: a row that outlasts a lease in the tokenizer would go from worker to worker."""
        if self._translating:
            shards.renew(self._database, list(self._leases), self._settings.lease_seconds)

    def hand_back(self) -> None:
        """Commit what is finished, and free the rest for other workers."""
        self._outcomes += self._batch.take_outcomes()
        self._commit()
        if self._leases:
            shards.release(self._database, self._leases)
            log.info("shards handed back", extra={"shards": len(self._leases)})

    def _claim(self) -> None:
        held, room = self._batch.rows_by_priority(), self._batch.room
        hungry = not self._leases or (self._more_queued and held.total() < room)
        if not hungry and time.monotonic() - self._claimed_at < LOOK_SECONDS:
            return
        leases = shards.claim(self._database, self._worker, held, room, self._settings.lease_seconds)
        self._claimed_at = time.monotonic()
        self._more_queued = bool(leases) or held.total() >= room
        again = {lease.shard for lease in leases}  # our own, if it expired unnoticed
        self._forget({lease for lease in self._leases if lease.shard in again})
        for lease in leases:
            self._leases[lease] = len(lease.rows)
            self._batch.add(lease)

    def _renew(self) -> None:
        lease_seconds = self._settings.lease_seconds
        if not self._leases or time.monotonic() - self._renewed_at < min(RENEW_SECONDS, lease_seconds / 4):
            return
        gone = shards.renew(self._database, self._leases, lease_seconds)
        self._renewed_at = time.monotonic()
        for lease, taken in gone.items():
            if taken:
                self.lease_losses += 1
                log.warning("a lease was lost", extra={"job": lease.job.id, "shard": lease.shard})
        self._forget(gone)

    def _forget(self, leases: Collection[Lease]) -> None:
        if leases:
            self._batch.drop(leases)
            self._leases = {lease: left for lease, left in self._leases.items() if lease not in leases}

    def _commit_is_due(self) -> bool:
        return (
            time.monotonic() - self._committed_at >= COMMIT_SECONDS
            or len(self._outcomes) >= min(sum(self._leases.values()), self._batch.room)
            or any(outcome.lease.job.synchronous for outcome in self._outcomes)
        )

    def _commit(self) -> None:
        while self._outcomes:
            sizes = list(accumulate(outcome.size for outcome in self._outcomes))
            self._commit_first(max(bisect_right(sizes, COMMIT_BYTES), 1))

    def _commit_first(self, count: int) -> None:
        committed = self._outcomes[:count]
        for job in results.commit(self._database, committed):
            if not job.synchronous:
                log.info(
                    "job completed", extra={"job": job.id, "completed": job.completed, "failed": job.failed}
                )
        self._outcomes, self._committed_at = self._outcomes[count:], time.monotonic()
        for outcome in committed:
            if outcome.lease in self._leases:
                self._leases[outcome.lease] -= 1
        self._leases = {lease: left for lease, left in self._leases.items() if left}
        for model in {
            outcome.lease.job.reward_model for outcome in committed if isinstance(outcome.value, bytes)
        }:
            self._tickets.offer(model_queue(str(model)))
