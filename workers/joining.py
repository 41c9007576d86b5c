"""A worker joins the fleet: it loads its model, and registers it unless the name stands for another."""

import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

from ..engine.model_info import EngineOptions, ModelError
from ..protocol.ids import new_id
from ..settings import Settings
from ..store import models
from ..store.database import Database
from ..store.errors import Conflict
from ..store.workers import Worker
from ..translation import Translator
from .engine_process import EngineLost, EngineProcess, Loader, Started

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class Joined:
    worker: Worker
    translator: Translator
    engine: EngineProcess  # the caller closes it
    start_engine: Callable[[], EngineProcess]


def join(
    settings: Settings,
    database: Database,
    name: str,
    options: EngineOptions,
    load: Loader,
    stopping: threading.Event,
) -> Joined | None:
    """None if it was told to stop first. Raises ModelError if the model cannot be served as `name`."""
    resumed = models.resuming(database, name, options)
    while True:
        start_engine = partial(EngineProcess, settings, resumed, load)
        with ExitStack() as unless_joined:
            engine = unless_joined.enter_context(closing(start_engine()))
            try:
                loaded = _wait_for_load(engine, options, stopping)
            except ModelError as error:
                raise ModelError(f"{error}{_kept_note(name, options, resumed)}") from None
            if loaded is None:
                return None
            info, trusted = loaded.info, options.trust_remote_code
            translator = Translator(
                name, info, loaded.tokenizer_files, max_n=settings.max_n, trust_remote_code=trusted
            )
            worker = Worker(new_id("worker_"), name, info.fingerprint, info.max_length)
            try:
                if not _register(settings, database, worker, loaded, stopping):
                    return None
            except Conflict as conflict:  # a job may have been submitted while the model loaded
                tried, resumed = resumed, models.resuming(database, name, resumed, info)
                if resumed == tried:
                    raise ModelError(conflict.message) from None
                continue
            facts = {"backend": info.backend, "dtype": info.dtype, "max_length": info.max_length}
            log.info("worker started", extra={"worker": worker.id, "model": name, **facts})
            unless_joined.pop_all()
            return Joined(worker, translator, engine, start_engine)


def _wait_for_load(
    engine: EngineProcess, options: EngineOptions, stopping: threading.Event
) -> Started | None:
    try:
        while engine.started is None and not stopping.is_set():
            engine.receive(POLL_SECONDS)
    except EngineLost as lost:
        raise ModelError(
            f"the engine {lost} while loading {options.model}; is there memory enough?"
        ) from None
    return engine.started


def _register(
    settings: Settings, database: Database, worker: Worker, loaded: Started, stopping: threading.Event
) -> bool:
    """A killed worker counts as live for a while, so one in the way must be heard from again to stand."""
    first_seen_at = None
    while not stopping.is_set():
        try:
            first_beat = (worker, settings.lease_seconds)
            models.register(database, worker.model, loaded.info, loaded.tokenizer_files, first_beat)
            return True
        except models.Taken as taken:
            if first_seen_at is None:
                first_seen_at = taken.seen_at
                log.warning("%s has a worker that differs from this one; seeing if it lives", worker.model)
            elif taken.seen_at > first_seen_at:
                raise
        stopping.wait(POLL_SECONDS)
    return False


def _kept_note(name: str, options: EngineOptions, resumed: EngineOptions) -> str:
    flags = {"dtype": "--dtype", "max_model_len": "--max-model-len"}
    kept = " ".join(
        f"{flag} {getattr(resumed, option)}"
        for option, flag in flags.items()
        if getattr(resumed, option) != getattr(options, option)
    )
    return f" (until {name}'s unfinished jobs end or are cancelled, it runs with {kept})" if kept else ""
