"""`worker --any`: loads whichever listed model has work, one at a time. `turns.py` says which, and when."""

import logging
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine.model_info import EngineOptions, ModelError
from ..processes import logs
from ..processes.stopping import stop_on_signal
from ..protocol.ids import new_id
from ..settings import Settings
from ..store import listings, schema, standbys, workers
from ..store.database import UNAVAILABLE, Database
from ..store.listings import Listing
from .engine_process import Loader, load_engine
from .load_errors import without_paths
from .turns import TURN_LOADS, Choice, Turns, Visit
from .worker import beat_seconds
from .worker_process import Fault, WorkerProcess

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.2
LOOK_SHARE = 0.02  # of the time, at most, goes on reading long queues
MOST_LOOK_SECONDS = 10.0
RETRY_SECONDS = 30.0  # after a failed load; it doubles with each
MOST_RETRY_SECONDS = 1800.0


@dataclass(frozen=True, slots=True)
class OnDemand:
    flags: Mapping[str, Any] = field(default_factory=dict)  # of EngineOptions, in place of a listing's own
    exit_after_idle: float | None = None
    alone: bool = False  # no other worker will come, so a model that cannot load ends this one


def run_on_demand(settings: Settings, terms: OnDemand, load: Loader = load_engine) -> None:
    """Until SIGTERM or SIGINT, or until it has been idle for long enough."""
    logs.configure(settings)
    stopping = stop_on_signal()
    with closing(Database(settings)) as database:
        schema.check(database)
        with closing(_Standby(settings, database, terms, load, stopping)) as standby:
            failing = False
            while not stopping.is_set():
                try:
                    standby.look()
                    failing = False
                except UNAVAILABLE as error:
                    if not failing:
                        log.warning(
                            "cannot use the database; trying again", extra={"error": logs.reason(error)}
                        )
                    failing = True
                stopping.wait(LOOK_SECONDS)


@dataclass(slots=True)
class _Experience:
    """What this worker has learnt of a listed name. Another, with more memory, may fare better."""

    max_length: int | None = None
    retry_seconds: float = 0
    retry_at: float = 0


@dataclass(frozen=True, slots=True)
class _Present:
    listing: Listing
    process: WorkerProcess
    rescue: bool


class _Standby:
    def __init__(
        self, settings: Settings, database: Database, terms: OnDemand, load: Loader, stopping: threading.Event
    ) -> None:
        self._settings = settings
        self._database = database
        self._terms = terms
        self._load = load
        self._stopping = stopping
        self._id = new_id("worker_")
        self._present: _Present | None = None
        self._reserved: Choice | None = None  # until it has loaded, so that others choose another
        self._experiences: dict[tuple[str, float], _Experience] = {}
        self._loads = 0
        self._worked_at = time.monotonic()
        self._beat_at = self._weigh_at = 0.0
        log.info("worker started, with no model", extra={"worker": self._id})

    def look(self) -> None:
        if self._present:
            self._follow(self._present)
        if time.monotonic() >= self._beat_at:
            self._beat()
        if self._stopping.is_set() or time.monotonic() < self._weigh_at:
            return
        listed = {name: self._usable(each) for name, each in listings.list_all(self._database).items()}
        if self._present:
            self._reconsider(self._present, listed)
        else:
            self._begin(listed)

    def close(self) -> None:
        if self._present:
            self._present.process.close()
        with suppress(*UNAVAILABLE):
            standbys.leave(self._database, self._id)

    def _beat(self) -> None:
        loading = self._reserved.name if self._reserved else None
        standbys.beat(self._database, self._id, loading, self._loads, self._settings.lease_seconds)
        if self._present and self._present.process.loaded_at:  # which touches the file itself
            listings.note_served(self._database, self._present.listing)
        elif self._settings.alive_file:
            self._settings.alive_file.touch()
        self._beat_at = time.monotonic() + beat_seconds(self._settings)

    def _begin(self, listed: Mapping[str, Listing]) -> None:
        choice = self._reserved
        if not (choice and choice.name in listed and listed[choice.name].has_work):
            self._reserve_nothing()
            if (choice := self._turns(listed).first()) is None:
                return self._exit_if_idle()
            if not self._reserve(choice, listed[choice.name]):
                return None
        listing = listed[choice.name]
        log.info("loading a model", extra={"model": listing.name})
        process = WorkerProcess(self._settings, listing.name, self._options(listing), self._load)
        self._present = _Present(listing, process, choice.rescue)
        return None

    def _reconsider(self, present: _Present, listed: Mapping[str, Listing]) -> None:
        name, process = present.listing.name, present.process
        if process.leaving:
            return None
        if name not in listed or listed[name].options != present.listing.options:
            return process.leave() if process.loaded_at else self._end(present)
        self._present = replace(present, listing=listed[name])
        if process.loaded_at:
            since = time.monotonic() - process.loaded_at
            visit = Visit(
                name, process.loaded_at - process.started_at, since, process.idle_seconds, present.rescue
            )
            turns = self._turns(listed, visit)
            if choice := turns.after(visit):
                if self._reserve(choice, listed[choice.name]):
                    process.leave()
                    workers.leave(self._database, process.workers)  # or others might leave the model to it
            elif (process.idle_seconds or 0) >= self._settings.unload_seconds:
                process.leave()
            elif process.idle_seconds is not None and not turns.first():
                self._exit_if_idle()
        return None

    def _follow(self, present: _Present) -> None:
        listing, process = present.listing, present.process
        loading, exit_code, now = process.loaded_at is None, process.poll(), time.monotonic()
        if process.loaded_at:
            if loading:
                for worker in process.workers:
                    self._experiences[worker.model, listing.created_at] = _Experience(worker.max_length)
                self._loads += 1
                self._reserve_nothing()
                seconds = round(now - process.started_at, 1)
                log.info("model loaded", extra={"model": listing.name, "seconds": seconds})
            self._worked_at = max(self._worked_at, now - (process.idle_seconds or 0))
        elif exit_code is None and now - process.started_at > self._settings.load_timeout_seconds:
            limit = self._settings.load_timeout_seconds
            self._fail(present, Fault(f"it took over {limit:g} seconds (BATCHYARD_LOAD_TIMEOUT_SECONDS)"))
        if exit_code is None or self._stopping.is_set():
            return
        if process.fault or (exit_code and not process.loaded_at):
            self._fail(present, process.fault or Fault(f"its process ended with code {exit_code}"))
        else:
            if exit_code:  # a row that is to blame is found out by its attempts
                log.error(f"a model's process ended with code {exit_code}", extra={"model": listing.name})
            self._end(present)

    def _fail(self, present: _Present, fault: Fault) -> None:
        listing, now = present.listing, time.monotonic()
        name = fault.adapter or listing.name
        if self._terms.alone:
            raise ModelError(f"{name} could not be loaded: {fault.message}")
        known = self._experience(listing, name)
        wait = max(RETRY_SECONDS, 2 * known.retry_seconds)
        if not present.process.loaded_at:
            wait = max(wait, TURN_LOADS * (now - present.process.started_at))
        wait = min(wait, MOST_RETRY_SECONDS)
        shown = without_paths(fault.message, listing.name, listing.options)
        listings.note_failure(self._database, listing, shown, wait, fault.adapter)
        known.retry_seconds, known.retry_at = wait, now + wait
        facts = {"model": name, "error": fault.message, "retry_seconds": round(wait)}
        log.error("a model cannot be served; going on with the others", extra=facts)
        self._end(present)

    def _end(self, present: _Present) -> None:
        present.process.close()
        self._present, self._weigh_at = None, 0
        if not present.process.loaded_at:
            return self._reserve_nothing()
        log.info("model unloaded", extra={"model": present.listing.name})
        workers.leave(self._database, present.process.workers)  # if it was killed, it could not
        return listings.note_served(self._database, present.listing)

    def _reserve(self, choice: Choice, listing: Listing) -> bool:
        if reserved := standbys.reserve(self._database, self._id, choice.name, listing.loading_workers):
            self._reserved = choice
        return reserved

    def _reserve_nothing(self) -> None:
        if self._reserved:
            self._reserved, self._beat_at = None, 0

    def _turns(self, listed: Mapping[str, Listing], visit: Visit | None = None) -> Turns:
        now, own = time.monotonic(), visit.name if visit else None
        able = {
            name: self._experience(listing)
            for name, listing in listed.items()
            if listing.has_work and self._experience(listing).retry_at <= now
        }
        others = {name: max(listing.workers - (name == own), 0) for name, listing in listed.items()}
        turns = Turns((), others, self._settings.turn_seconds)
        settled = visit and visit.idle_seconds is None and visit.seconds < turns.least_seconds(visit)
        if settled or not able.keys() - {own}:  # most looks need not read the queues
            return turns
        demands = listings.demands(self._database, [each for name in able for each in listed[name].members])
        self._weigh_at = now + min((time.monotonic() - now) / LOOK_SHARE, MOST_LOOK_SECONDS)
        fitting = [each for each in demands if each.length <= (able[each.name].max_length or each.length)]
        return replace(turns, demands=fitting)

    def _experience(self, listing: Listing, name: str | None = None) -> _Experience:
        return self._experiences.setdefault((name or listing.name, listing.created_at), _Experience())

    def _usable(self, listing: Listing) -> Listing:
        """An adapter that has failed is left out, until its wait is over and it has work."""
        now = time.monotonic()
        return listing.without(
            {
                name
                for name, _ in listing.options.lora
                if (known := self._experience(listing, name)).retry_seconds
                and (known.retry_at > now or not listing.members[name].has_work)
            }
        )

    def _options(self, listing: Listing) -> EngineOptions:
        flags = dict(self._terms.flags)
        if listing.options.dtype or listing.loaded:  # it decides answers, so ours is only a default
            flags.pop("dtype", None)
        return replace(listing.options, **flags)

    def _exit_if_idle(self) -> None:
        limit = self._terms.exit_after_idle
        if limit is not None and time.monotonic() - self._worked_at >= limit:
            log.info("worker exits, having been idle", extra={"worker": self._id})
            self._stopping.set()
