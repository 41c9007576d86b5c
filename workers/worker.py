"""A worker: one model, with its adapters. It loads the engine, registers, heartbeats and drains."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict

from ..engine.model_info import EngineOptions, ModelError
from ..processes import logs
from ..processes.stopping import stop_on_signal
from ..processes.tickets import Tickets, consume, model_queue
from ..settings import Settings
from ..store import schema, workers
from ..store.database import UNAVAILABLE, Database
from ..store.workers import Worker, WorkerStats
from .drain import Drain
from .engine_process import Loader, load_engine
from .held_rows import HeldRows
from .joining import join

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0
ASK_SECONDS = 0.1

# Told who it is and how long it has been idle, or None while it has rows; says whether it is to leave.
Leaves = Callable[[Sequence[Worker], float | None], bool]


def beat_seconds(settings: Settings) -> float:
    return min(BEAT_SECONDS, settings.lease_seconds / 3)


def after_idle(limit_seconds: float) -> Leaves:
    return lambda _, idle_seconds: idle_seconds is not None and idle_seconds >= limit_seconds


def run_worker(
    settings: Settings,
    name: str,
    options: EngineOptions,
    load: Loader = load_engine,
    *,
    leaves: Leaves | None = None,
    on_demand: bool = False,
) -> None:
    """Serve the model as `name` until SIGTERM or SIGINT. Raises ModelError if it cannot be served.

    Once `leaves` says so, it finishes the rows that it holds, and returns.
    """
    logs.configure(settings)
    stopping = stop_on_signal()
    with closing(Database(settings)) as database, closing(Tickets(settings)) as tickets:
        schema.check(database)
        if (joined := join(settings, database, name, options, load, stopping, on_demand)) is None:
            return
        with (
            closing(joined.engine),
            closing(
                HeldRows(settings, joined.translator, joined.engine, joined.start_engine, joined.adapters)
            ) as held,
        ):
            drain = Drain(settings, database, tickets, joined.workers, held)
            _Service(settings, database, joined.workers, held, drain, stopping).run(leaves)


class _Service:
    """Drains when a ticket comes or a look at SQL finds work, and heartbeats in the caller's thread."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        own: Sequence[Worker],
        held: HeldRows,
        drain: Drain,
        stopping: threading.Event,
    ) -> None:
        self._settings = settings
        self._database = database
        self._workers = own
        self._held = held
        self._drain = drain
        self._stopping = stopping
        self._beat_seconds = beat_seconds(settings)
        self._draining = threading.Lock()
        self._failure: Exception | None = None
        self._tokens = 0
        self._counted_at = 0.0

    def run(self, leaves: Leaves | None) -> None:
        if leaves:
            leaves(self._workers, None)  # so that it has been heard from before a row can bring it down
            threading.Thread(target=self._leave_when, args=(leaves,), name="leave", daemon=True).start()
        consume(self._settings, [model_queue(worker.model) for worker in self._workers], self._run_drain)
        threading.Thread(target=self._look, name="look", daemon=True).start()
        # Left to itself, the collector walks the rows in flight, and every module, many times a second.
        gc.freeze()
        gc.disable()
        try:
            while not self._stopping.is_set():
                gc.collect()
                with suppress(*UNAVAILABLE):
                    self._beat()
                self._stopping.wait(self._beat_seconds)
        finally:
            self._stopping.set()
            with self._draining, suppress(*UNAVAILABLE):  # without the database, the leases just run out
                self._drain.hand_back(suspect=not isinstance(self._failure, ModelError | None))
                workers.leave(self._database, self._workers)
        if self._failure:
            raise self._failure

    def _look(self) -> None:
        """So that work needs no ticket to start, and a broker that is down costs seconds."""
        while not self._stopping.is_set():
            self._run_drain()
            self._stopping.wait(self._beat_seconds)

    def _leave_when(self, leaves: Leaves) -> None:
        while not self._stopping.wait(ASK_SECONDS):
            if leaves(self._workers, (since := self._drain.idle_since) and time.monotonic() - since):
                log.info("worker leaves", extra={"worker": self._workers[0].id})
                self._drain.leaving = True
                self._run_drain()
                self._stopping.set()

    def _run_drain(self) -> None:
        with self._draining:
            try:
                self._drain.run(self._stopping)
            except Exception as error:  # Celery would log it and go on, with the rows in an unknown state
                self._failure = error
                self._stopping.set()

    def _beat(self) -> None:
        totals, now = self._held.engine.stats, time.monotonic()
        tokens = totals.prompt_tokens + totals.generated_tokens
        fresh = max(tokens - self._tokens, 0)  # a new engine counts from 0
        stats = WorkerStats(
            **asdict(totals),
            tokens_per_second=fresh / (now - self._counted_at),
            lease_losses=self._drain.lease_losses,
            engine_restarts=self._held.engine_restarts,
        )
        self._tokens, self._counted_at = tokens, now
        if self._drain.leaving:  # it takes no more rows, so nobody should count on it
            workers.leave(self._database, self._workers)
        else:
            self._announce(stats)
        if self._settings.alive_file:
            self._settings.alive_file.touch()

    def _announce(self, stats: WorkerStats) -> None:
        for worker in self._workers:
            own = stats if worker is self._workers[0] else WorkerStats()  # so that the engine is counted once
            if not workers.beat(self._database, worker, own, self._settings.lease_seconds):
                if not worker.on_demand:
                    raise ModelError(
                        f"{worker.model} is now served with another revision or dtype; this worker stops"
                    )
                self._stopping.set()  # its listing has changed
