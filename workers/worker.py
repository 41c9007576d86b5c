"""A worker: one model on one device. It loads the engine, registers, heartbeats and drains."""

import logging
import threading
import time
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial

from ..engine.model_info import EngineOptions, ModelError
from ..protocol.ids import new_id
from ..settings import Settings
from ..store import models, schema, workers
from ..store.database import UNAVAILABLE, Database
from ..store.workers import Worker, WorkerStats
from . import logs
from .batch import Batch
from .drain import Drain
from .engine_process import EngineLost, EngineProcess, Loader, load_engine
from .stopping import stop_on_signal
from .tickets import Tickets, consume, model_queue
from .translation import Translator

log = logging.getLogger(__name__)

BEAT_SECONDS = 2.0


def run_worker(settings: Settings, name: str, options: EngineOptions, load: Loader = load_engine) -> None:
    """Serve the model as `name` until SIGTERM or SIGINT. Raises ModelError if it cannot be served."""
    logs.configure(settings)
    stopping = stop_on_signal()
    with closing(Database(settings)) as database, closing(Tickets(settings)) as tickets:
        schema.check(database)
        start_engine = partial(EngineProcess, settings, options, load)
        with closing(start_engine()) as engine:
            _wait_for_load(engine, options, stopping)
            if engine.loaded is None:
                return
            info, files = engine.loaded.info, engine.loaded.tokenizer_files
            translator = Translator(
                name, info, files, max_n=settings.max_n, trust_remote_code=options.trust_remote_code
            )
            models.register(database, name, info, files)
            worker = Worker(new_id("worker_"), name, info.fingerprint)
            log.info(
                "worker started",
                extra={"worker": worker.id, "model": name, "backend": info.backend, "dtype": info.dtype},
            )
            batch = Batch(settings, translator, engine, start_engine)
            drain = Drain(settings, database, tickets, worker, batch, stopping)
            try:
                tickets.offer(model_queue(name))  # for whatever queued up before
                _serve(settings, database, worker, batch, drain, stopping)
            finally:
                batch.engine.close()


def _wait_for_load(engine: EngineProcess, options: EngineOptions, stopping: threading.Event) -> None:
    try:
        while engine.loaded is None and not stopping.is_set():
            engine.receive(0.2)
    except EngineLost as lost:
        raise ModelError(
            f"the engine {lost} while loading {options.model}; is there memory enough?"
        ) from None


def _serve(
    settings: Settings,
    database: Database,
    worker: Worker,
    batch: Batch,
    drain: Drain,
    stopping: threading.Event,
) -> None:
    draining = threading.Lock()
    failures: list[Exception] = []

    def on_ticket() -> None:
        with draining:
            try:
                drain.run()
            except Exception as error:  # Celery would log it and go on, with the batch in an unknown state
                failures.append(error)
                stopping.set()

    consume(settings, model_queue(worker.model), on_ticket)
    try:
        _beat_until_stopped(settings, database, worker, batch, drain, stopping)
    finally:
        stopping.set()
        with draining, suppress(*UNAVAILABLE):  # without the database, the leases just run out
            drain.hand_back()
            workers.leave(database, worker)
    if failures:
        raise failures[0]


def _beat_until_stopped(
    settings: Settings,
    database: Database,
    worker: Worker,
    batch: Batch,
    drain: Drain,
    stopping: threading.Event,
) -> None:
    tokens_before, before = 0, 0.0
    while not stopping.is_set():
        totals, now = batch.engine.stats, time.monotonic()
        tokens = totals.prompt_tokens + totals.generated_tokens
        stats = WorkerStats(
            **asdict(totals),
            tokens_per_second=max(tokens - tokens_before, 0) / (now - before),  # a new engine counts from 0
            lease_losses=drain.lease_losses,
            engine_restarts=batch.engine_restarts,
        )
        tokens_before, before = tokens, now
        with suppress(*UNAVAILABLE):
            if not workers.beat(database, worker, stats, settings.lease_seconds):
                raise ModelError(
                    f"{worker.model} is now served with another revision or dtype; this worker stops"
                )
            if settings.alive_file:
                settings.alive_file.touch()
        stopping.wait(min(BEAT_SECONDS, settings.lease_seconds / 3))
