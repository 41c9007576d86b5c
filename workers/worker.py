"""A worker: one model on one device. It loads the engine, registers, heartbeats and drains."""

import gc
import logging
import threading
import time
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
from .batch import Batch
from .drain import Drain
from .engine_process import Loader, load_engine
from .joining import join

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0


def run_worker(settings: Settings, name: str, options: EngineOptions, load: Loader = load_engine) -> None:
    """Serve the model as `name` until SIGTERM or SIGINT. Raises ModelError if it cannot be served."""
    logs.configure(settings)
    stopping = stop_on_signal()
    with closing(Database(settings)) as database, closing(Tickets(settings)) as tickets:
        schema.check(database)
        if (joined := join(settings, database, name, options, load, stopping)) is None:
            return
        with closing(joined.engine):
            worker = joined.worker
            batch = Batch(settings, joined.translator, joined.engine, joined.start_engine)
            drain = Drain(settings, database, tickets, worker, batch)
            try:
                tickets.offer(model_queue(name))  # for whatever queued up before
                _Service(settings, database, worker, batch, drain, stopping).run()
            finally:
                batch.engine.close()


class _Service:
    """Drains in Celery's thread, and heartbeats in the caller's."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        worker: Worker,
        batch: Batch,
        drain: Drain,
        stopping: threading.Event,
    ) -> None:
        self._settings = settings
        self._database = database
        self._worker = worker
        self._batch = batch
        self._drain = drain
        self._stopping = stopping
        self._draining = threading.Lock()  # its holder may use the batch
        self._failure: Exception | None = None
        self._tokens = 0
        self._counted_at = 0.0

    def run(self) -> None:
        consume(self._settings, model_queue(self._worker.model), self._on_ticket)
        # Left to itself, the collector walks the rows in flight, and every module, many times a second.
        gc.freeze()
        gc.disable()
        try:
            while not self._stopping.is_set():
                gc.collect()
                self._tend_idle_engine()
                with suppress(*UNAVAILABLE):
                    self._beat()
                    self._drain.keep_leases()
                self._stopping.wait(min(BEAT_SECONDS, self._settings.lease_seconds / 3))
        finally:
            self._stopping.set()
            with self._draining, suppress(*UNAVAILABLE):  # without the database, the leases just run out
                self._drain.hand_back()
                workers.leave(self._database, self._worker)
        if self._failure:
            raise self._failure

    def _on_ticket(self) -> None:
        with self._draining:
            try:
                self._drain.run(self._stopping)
            except Exception as error:  # Celery would log it and go on, with the batch in an unknown state
                self._failure = error
                self._stopping.set()

    def _tend_idle_engine(self) -> None:
        """Read its last report, or start it again before the next job has to wait for that."""
        if self._draining.acquire(blocking=False):
            try:
                self._batch.collect(0)
            finally:
                self._draining.release()

    def _beat(self) -> None:
        totals, now = self._batch.engine.stats, time.monotonic()
        tokens = totals.prompt_tokens + totals.generated_tokens
        fresh = max(tokens - self._tokens, 0)  # a new engine counts from 0
        stats = WorkerStats(
            **asdict(totals),
            tokens_per_second=fresh / (now - self._counted_at),
            lease_losses=self._drain.lease_losses,
            engine_restarts=self._batch.engine_restarts,
        )
        self._tokens, self._counted_at = tokens, now
        if not workers.beat(self._database, self._worker, stats, self._settings.lease_seconds):
            raise ModelError(
                f"{self._worker.model} is now served with another revision or dtype; this worker stops"
            )
        if self._settings.alive_file:
            self._settings.alive_file.touch()
