"""The coordinator: plans jobs, and sweeps SQL for whatever is due or was dropped. Several may run at once."""

import logging
import time
from contextlib import closing
from functools import partial

from ..processes import logs
from ..processes.stopping import stop_on_signal
from ..processes.tickets import PLAN_QUEUE, Tickets, consume, model_queue
from ..protocol.states import Status
from ..settings import Settings
from ..store import deliveries, files, jobs, plans, retention, schema, shards
from ..store.database import UNAVAILABLE, Database
from . import webhooks
from .lanes import Lanes
from .planning import plan_next

log = logging.getLogger(__name__)

PLANNERS = 4  # so that a small file does not wait behind a large one
SENDERS_PER_URL = 4
SENDERS_PER_OWNER = 64
SWEEPS_PER_TIDY = 30


def run_coordinator(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT."""
    logs.configure(settings)
    stopping = stop_on_signal()
    with closing(Database(settings)) as database, closing(Tickets(settings)) as tickets:
        schema.check(database)
        coordinator = Coordinator(settings, database, tickets)
        consume(settings, PLAN_QUEUE, coordinator.plan)
        log.info("coordinator started")
        while not stopping.is_set():
            try:
                coordinator.sweep()
                if settings.alive_file:
                    settings.alive_file.touch()
            except UNAVAILABLE as error:
                log.warning("cannot use the database; trying again", extra={"error": logs.reason(error)})
            stopping.wait(settings.sweep_seconds)


class Coordinator:
    def __init__(self, settings: Settings, database: Database, tickets: Tickets) -> None:
        self._settings = settings
        self._database = database
        self._tickets = tickets
        self._lanes = Lanes()
        self._tidy_at = 0.0

    def plan(self) -> None:
        """The task that a ticket starts."""
        self._lanes.start(self._plan_all, {"plan": PLANNERS})

    def sweep(self) -> None:
        if plans.waiting(self._database):
            self._tickets.offer(PLAN_QUEUE)
        self._offer_shards()
        for job in jobs.expire(self._database):
            log.info("job expired", extra={"job": job.id, "completed": job.completed, "rows": job.total})
        for receiver in deliveries.receivers_due(self._database):
            send = partial(webhooks.send_due, self._settings, self._database, receiver)
            self._lanes.start(send, {receiver: SENDERS_PER_URL, ("owner", receiver.owner): SENDERS_PER_OWNER})
        if time.monotonic() >= self._tidy_at:
            self._tidy_at = time.monotonic() + SWEEPS_PER_TIDY * self._settings.sweep_seconds
            self._lanes.start(self._tidy, {"tidy": 1})

    def _plan_all(self) -> None:
        while job := plan_next(self._settings, self._database):
            if job.status is Status.IN_PROGRESS:
                self._offer_shards()

    def _offer_shards(self) -> None:
        for model, live_workers in shards.waiting(self._database).items():
            self._tickets.offer(model_queue(model), live_workers)

    def _tidy(self) -> None:
        days = self._settings.retention_days
        retention_seconds = days and days * 86_400
        retention.retire(self._database, retention_seconds)
        retention.purge(self._database)
        files.sweep(self._database, retention_seconds)
