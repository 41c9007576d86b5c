"""From a source to its shards: store its rows page by page, and queue them as workers need them."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from sqlalchemy import Connection

from ..formats.errors import FileError, too_many_rows
from ..locations.urls import LocationError
from ..processes import logs
from ..protocol.errors import LineError, printable
from ..protocol.limits import past_limit
from ..protocol.states import Status
from ..protocol.warnings import Warnings
from ..rows.results import placed
from ..settings import MIB, Settings
from ..store import jobs, plans, retention, shards
from ..store.attempts import Attempt
from ..store.database import UNAVAILABLE, Database
from ..store.job_records import Job
from ..store.plans import Claim, LeaseLost, Plan
from ..store.rows import Waiting
from .columns import check_together
from .first_pass import first_pass
from .inputs import Input
from .leases import once_available, renewing
from .passes import Checking, InputRefused, Ordering, input_check

log = logging.getLogger(__name__)

PAGE_ROWS = 5000
PAGE_BYTES = 4 * MIB
# The least that is sorted together. Beyond it, rows gather for as long as the workers have others.
WINDOW_ROWS = 50_000
WINDOW_BYTES = 64 * MIB
SUSPECT = 2  # attempts. A process plans one such source at a time, so that it takes no other down with it
EXHAUSTED = 4  # strikes
MAX_ATTEMPTS = 32  # rows that one planner survived may yet kill others, which have less memory
_PASSING = (*UNAVAILABLE, sqlite3.OperationalError, OSError)  # the last two: no room for a temporary file
_planning_suspect = threading.Lock()

OnShards = Callable[[str], object]  # told a model whose queue has grown


def lack_of_room(settings: Settings, connection: Connection, owner: str, new_rows: int) -> str | None:
    limit = settings.max_queued_rows
    if jobs.queued_rows(connection, owner) + new_rows <= limit:
        return None
    return past_limit("your jobs would have too many rows queued", "max_queued_rows", limit)


def plan_next(settings: Settings, database: Database, on_shards: OnShards = lambda model: None) -> Job | None:
    """Plan one waiting source, if there is one. After a crash it is read again, past what was stored."""
    with ExitStack() as held:
        free = _planning_suspect.acquire(blocking=False)
        if free:
            held.callback(_planning_suspect.release)
        claim = plans.claim(database, settings.lease_seconds, 2**30 if free else SUSPECT - 1)
        if claim is None:
            return None
        if claim.source.attempts <= SUSPECT:  # this claim is among them
            held.close()
        return _attempt(settings, database, claim, on_shards)


def _attempt(settings: Settings, database: Database, claim: Claim, on_shards: OnShards) -> Job:
    job, attempt = claim.job, Attempt(claim.source)
    try:
        with renewing(partial(plans.renew, database, claim), settings.lease_seconds):
            job = _plan(settings, database, claim, attempt, on_shards)
        if job.status.ended and (job.terms.dry_run or not job.total) and job.status is not Status.CANCELLED:
            retention.remove_rows(database, job.number)
        log.info("source planned", extra={"job": job.id, "status": job.status, "rows": job.total})
        _announce(job, on_shards)
    except LeaseLost:
        log.info("planning stopped: the job ended, or another coordinator took over", extra={"job": job.id})
        once_available(partial(attempt.excuse, database, wholly=False), settings.lease_seconds)
    except _PASSING as error:
        log.warning(
            "planning stopped, and will start again", extra={"job": job.id, "error": logs.reason(error)}
        )
        once_available(partial(attempt.excuse, database, wholly=True), settings.lease_seconds)
    return job


def _plan(settings: Settings, database: Database, claim: Claim, attempt: Attempt, on_shards: OnShards) -> Job:
    try:
        if attempt.strikes_before >= EXHAUSTED or claim.source.attempts > MAX_ATTEMPTS:
            deaths = EXHAUSTED if attempt.strikes_before >= EXHAUSTED else MAX_ATTEMPTS
            message = f"the coordinator died {deaths} times while reading the input; is there memory enough?"
            raise FileError(message, "coordinator_crashed")
        with ExitStack() as cleanup:
            plan = _read(settings, database, claim, attempt, on_shards, cleanup)
            with database.write() as connection:
                job = plans.finish(connection, claim, plan)
                check_together(connection, job, claim.source)
                return job
    except InputRefused as refused:
        errors = refused.errors
    except FileError as error:
        errors = [LineError(error.code, placed(error.message, None, claim.source.name), error.line)]
    except LocationError as error:
        if error.passing and attempt.strikes_before + 1 < EXHAUSTED:
            attempt.blame(database)  # it is tried again once its lease runs out
            log.warning("a file was not read; trying again", extra={"job": claim.job.id, "code": error.code})
            return claim.job
        errors = [LineError(error.code, printable(error.message), param="input_url")]
    except (LeaseLost, *_PASSING):
        raise
    except Exception as error:  # trying again would only fail again
        log.error("planning failed", extra={"job": claim.job.id, "error": logs.origin(error)})
        message = f"the input could not be read ({type(error).__name__}); the coordinator's log has more"
        errors = [LineError("planning_failed", placed(message, None, claim.source.name))]
    with database.write() as connection:
        return plans.fail(connection, claim, errors)


def _read(
    settings: Settings,
    database: Database,
    claim: Claim,
    attempt: Attempt,
    on_shards: OnShards,
    cleanup: ExitStack,
) -> Plan:
    if (counted := first_pass(settings, database, claim, attempt)) is None:
        return Plan()
    warnings = Warnings()  # stored only with the finished plan, so one that starts again counts afresh
    source = Input(settings, database, counted, warnings, cleanup)
    claim = source.claim
    if claim.job.terms.dry_run:
        checking = Checking(settings, database, claim, warnings)
        for page, last in _pages(source.rows(), checking.add):
            if not last and _stops(claim := _store(settings, database, claim, attempt, page, None)):
                return checking.plan(None)
        return checking.plan(source.span)

    spec, survey = claim.source.spec_of(claim.job.spec), plans.survey_of(database, claim)
    ordering = cleanup.enter_context(
        closing(
            Ordering(
                settings,
                spec,
                warnings,
                survey,
                claim.source.queued_until,
                claim.job.stages,
                input_check(claim),
            )
        )
    )
    for page, last in _pages(source.rows(), ordering.add):
        claim = _store(settings, database, claim, attempt, page, ordering)
        if last:
            break
        if _stops(claim):
            return Plan(survey=survey, warnings=warnings)
        if _is_wanted(database, claim, ordering):
            ordering.check_columns()
            cuts = shards.cut(ordering.order.pieces(), settings.shard_rows)
            with database.write() as connection:
                claim = plans.queue(connection, claim, cuts, page[-1].row.index + 1, survey)
            ordering.order.clear()
            _announce(claim.job, on_shards)
    return ordering.plan(source.span)


def _pages(rows: Iterable[Waiting], take: Callable[[Waiting], None]) -> Iterator[tuple[list[Waiting], bool]]:
    """Each page, once its rows have been taken, and whether it is the last."""
    page: list[Waiting] = []
    size = 0
    for waiting in rows:
        if len(page) >= PAGE_ROWS or size >= PAGE_BYTES:
            yield page, False
            page, size = [], 0
        take(waiting)
        page.append(waiting)
        size += len(waiting.row.data) + waiting.record_bytes
    yield page, True


def _store(
    settings: Settings,
    database: Database,
    claim: Claim,
    attempt: Attempt,
    page: list[Waiting],
    ordering: Ordering | None,
) -> Claim:
    """A dry run has no ordering, and stores only how far it has got."""
    with database.write() as connection:
        now = plans.store(connection, claim, page if ordering else [], ordering.survey if ordering else None)
        if now.source.rows > claim.source.rows:  # only now is a file's length known
            if now.job.total > settings.max_rows:
                raise too_many_rows("rows", settings)
            if message := lack_of_room(settings, connection, now.job.owner, 0):
                raise InputRefused([LineError("too_many_queued_rows", message)])
        attempt.survived(connection, len(page))
        return now


def _stops(claim: Claim) -> bool:
    """Rows that came inline are stored already, and a cancelled job lists them all."""
    return claim.job.status is Status.CANCELLING and not claim.source.whole


def _is_wanted(database: Database, claim: Claim, ordering: Ordering) -> bool:
    if plans.is_held(claim) or (ordering.order.rows < WINDOW_ROWS and ordering.order.bytes < WINDOW_BYTES):
        return False
    with database.read() as connection:
        return shards.runs_low(connection, claim.job)


def _announce(job: Job, on_shards: OnShards) -> None:
    if not job.status.ended:
        for model in job.provenance if job.terms.retry_of else [job.spec.model]:
            on_shards(model)
