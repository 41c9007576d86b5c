"""From a job's input to its shards: store the rows, check them, and put them in order."""

import logging
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from sqlalchemy import Connection

from ..engine.model_info import ModelError
from ..formats.errors import FileError
from ..formats.reading import open_file
from ..processes import logs
from ..protocol.errors import LineError, RequestError
from ..protocol.limits import past_limit
from ..protocol.states import Status
from ..protocol.warnings import Warnings
from ..rows.lines import Row
from ..rows.parsing import parse_row
from ..rows.spec import JobSpec
from ..rows.validation import MAX_LISTED_ERRORS, BatchCheck
from ..settings import MIB, Settings
from ..store import files, jobs, models, plans, retention, rows
from ..store.database import UNAVAILABLE, Database
from ..store.jobs import Job
from ..store.plans import LeaseLost, Plan
from ..translation import Translator
from .ordering import PrefixOrder

log = logging.getLogger(__name__)

PAGE_ROWS = 5000
PAGE_BYTES = 4 * MIB
_PASSING = (*UNAVAILABLE, sqlite3.OperationalError, OSError)  # the last two: no room for a temporary file


@contextmanager
def make_plan(settings: Settings, spec: JobSpec, source: Iterable[Row], warnings: Warnings) -> Iterator[Plan]:
    """In a job a bad row runs like any other and gets its error as its result. It fails a batch.

    Whatever yields the rows may add to `warnings` too.
    """
    with closing(PrefixOrder()) as order:
        check = BatchCheck() if spec.batch else None
        for row in source:
            parsed = parse_row(row, spec, settings)
            order.add(row.index, parsed.body)
            warnings.add(row.line, *parsed.remarks)
            if check:
                check.add(parsed)
        errors = check.errors() if check else []
        if errors:
            yield Plan(errors=errors)
        else:
            yield Plan(order.total, order.shards(settings.shard_rows), warnings=warnings)


def lack_of_room(settings: Settings, connection: Connection, owner: str, new_rows: int) -> str | None:
    limit = settings.max_queued_rows
    if jobs.queued_rows(connection, owner) + new_rows <= limit:
        return None
    return past_limit("your jobs would have too many rows queued", "max_queued_rows", limit)


def plan_next(
    settings: Settings, database: Database, on_shards: Callable[[str], None] = lambda _: None
) -> Job | None:
    """Plan one waiting job, if there is one. After a crash the whole plan is simply made again."""
    job = plans.claim(database, settings.lease_seconds)
    if job is None:
        return None
    try:
        with _renewing(database, job, settings.lease_seconds):
            job = _plan(settings, database, job)
        if job.status is Status.IN_PROGRESS:
            on_shards(job.model)
        if job.dry_run or job.status is Status.FAILED:
            retention.remove_rows(database, job.number)
        log.info("job planned", extra={"job": job.id, "status": job.status, "rows": job.total})
    except LeaseLost:
        log.warning("another coordinator took over the plan", extra={"job": job.id})
    except _PASSING as error:
        log.warning(
            "planning stopped, and will start again", extra={"job": job.id, "error": logs.reason(error)}
        )
    return job


def _plan(settings: Settings, database: Database, job: Job) -> Job:
    def finish(plan: Plan) -> Job:
        with database.write() as connection:
            # Only now is a file's length known.
            queued = 0 if job.dry_run else plan.total
            if queued and (message := lack_of_room(settings, connection, job.owner, queued)):
                plan = Plan(errors=[LineError("too_many_queued_rows", message)])
            return plans.finish(connection, job, plan)

    try:
        warnings = Warnings()  # stored only with the finished plan, so one that starts again counts afresh
        with _source(settings, database, job, warnings) as (job, source):
            if job.dry_run:
                return finish(_dry_run(settings, database, job, source, warnings))
            with make_plan(settings, job.spec, source, warnings) as plan:
                return finish(plan)
    except FileError as error:
        return finish(Plan(errors=[LineError(error.code, error.message, error.line)]))
    except (LeaseLost, *_PASSING):
        raise
    except Exception as error:  # trying again would only fail again, for ever
        log.error("planning failed", extra={"job": job.id, "error": logs.origin(error)})
        message = f"the input could not be read ({type(error).__name__}); the coordinator's log has more"
        return finish(Plan(errors=[LineError("planning_failed", message)]))


@contextmanager
def _source(
    settings: Settings, database: Database, job: Job, warnings: Warnings
) -> Iterator[tuple[Job, Iterator[Row]]]:
    """The job, which now knows its file, and its rows. Any but a file's were stored on accept."""
    if job.input_file_id is None or job.retry_of:
        yield job, rows.stream(database, job)
        return
    chunks = files.read_chunks(database, job.input_file_id)
    with open_file(chunks, job.spec.file_options, settings, warnings) as file:
        if (spec := file.described_in(job.spec)) != job.spec:
            job = plans.respecify(database, job, spec)
        yield job, _stored_in_passing(settings, database, job, file.rows)


def _stored_in_passing(
    settings: Settings, database: Database, job: Job, source: Iterable[Row]
) -> Iterator[Row]:
    page: list[Row] = []
    size = 0
    for row in source:
        yield row
        if job.dry_run:
            continue
        page.append(row)
        size += len(row.data)
        if len(page) >= PAGE_ROWS or size >= PAGE_BYTES:
            plans.renew(database, job, settings.lease_seconds, page)
            page, size = [], 0
    plans.renew(database, job, settings.lease_seconds, page)


def _dry_run(
    settings: Settings, database: Database, job: Job, source: Iterable[Row], warnings: Warnings
) -> Plan:
    """Take each row as far as its tokens, by the worker's own path."""
    info, tokenizer = models.require(database, job.model).info, models.tokenizer_files(database, job.model)
    try:
        translator = Translator(
            job.model, info, tokenizer, max_n=settings.max_n, trust_remote_code=settings.trust_remote_code
        )
    except ModelError as error:
        return Plan(errors=[LineError("tokenizer_unavailable", str(error))])
    errors: list[LineError] = []
    total = bad_rows = tokens = 0
    for row in source:
        total += 1
        parsed = parse_row(row, job.spec, settings)
        warnings.add(row.line, *parsed.remarks)
        try:
            if parsed.error:
                raise parsed.error
            prepared = translator.prepare(parsed.endpoint, parsed.body, job.seed, job.owner)
            tokens += prepared.prompt_tokens
            warnings.add(row.line, *prepared.remarks)
        except RequestError as error:
            bad_rows += 1
            if bad_rows <= MAX_LISTED_ERRORS:
                errors.append(
                    LineError(error.code, f"line {row.line}: {error.message}", row.line, error.param)
                )
    return Plan(total, errors=errors, warnings=warnings, bad_rows=bad_rows, input_tokens=tokens)


@contextmanager
def _renewing(database: Database, job: Job, lease_seconds: float) -> Iterator[None]:
    """Keep the lease through steps that write nothing, such as a long sort."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(lease_seconds / 3):
            with suppress(LeaseLost, *UNAVAILABLE):  # the planner's next write meets the same
                plans.renew(database, job, lease_seconds)

    threading.Thread(target=renew, name="plan-lease", daemon=True).start()
    try:
        yield
    finally:
        done.set()
