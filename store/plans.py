"""A planner's lease on a source, and the writes that store its rows, queue them and start their job."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any

from sqlalchemy import Connection, func, select, update

from ..formats.surveys import Survey
from ..protocol.errors import LineError
from ..protocol.states import UNPLANNED, Status
from ..protocol.warnings import JobWarning, Warnings
from ..rows.lines import Row
from ..rows.validation import MAX_LISTED_ERRORS
from . import attempts, jobs, rows, shards, sources, tables
from .columns import NOW
from .database import Database
from .job_records import Job, Tally
from .rows import Waiting
from .shards import Cut
from .sources import NewSource, Source

_sources = tables.sources
_UNCLAIMED = (_sources.c.pending, _sources.c.lease_expires_at < NOW)


class LeaseLost(Exception):
    """Another planner has taken the source over, or its job has ended."""


@dataclass(frozen=True, slots=True)
class Claim:
    job: Job
    source: Source


@dataclass(frozen=True, slots=True)
class Plan:
    """What is left to record when a planner stops reading."""

    span: int | None = None  # None if it stopped before the source's end
    cuts: Iterable[Cut] = ()  # the rows that are not queued yet, in the order they should run
    survey: Survey | None = None
    warnings: Iterable[JobWarning] = ()
    checked: Tally = field(default_factory=Tally)  # this and the next are a dry run's
    findings: Sequence[LineError] = ()


def add_inline(connection: Connection, job: Job, given: Sequence[Row], plan: Plan | None, span: int) -> Job:
    """Store the rows of a job that nobody else can see yet. With their plan, it needs no planner.

    `span` is how many rows were sent, of which a trial has only some.
    """
    count = len(given)
    progress: dict[str, Any] = {"rows": count, "stored_until": span}
    if plan:
        progress |= {"pending": False, "queued_until": span, "survey": plan.survey and plan.survey.dump()}
    [source] = sources.add(connection, job.number, [NewSource(span=span)], **progress)
    rows.add(connection, job.owner, source, given)
    if plan is None:
        return jobs.change(connection, job, total=count)
    shards.add(connection, job, source.number, plan.cuts)
    started = {"status": Status.IN_PROGRESS, "planned_at": NOW, "warnings": [*map(asdict, plan.warnings)]}
    return jobs.change(connection, job, total=count, **started)


def waiting(database: Database) -> int:
    """How many sources a planner could claim."""
    with database.read() as connection:
        return connection.execute(select(func.count()).where(*_UNCLAIMED)).scalar_one()


def claim(database: Database, lease_seconds: float, most_attempts: int = 2**30) -> Claim | None:
    """Every job's first source goes before any job's second, so a job of many files holds up no other."""
    best = select(_sources.c.number).where(*_UNCLAIMED, _sources.c.attempts <= most_attempts)
    best = best.order_by(_sources.c.place, _sources.c.number).limit(1).with_for_update(skip_locked=True)
    lease = {"lease_token": secrets.token_hex(8), "lease_expires_at": NOW + lease_seconds}
    with database.write() as connection:
        if (number := connection.scalar(best)) is None:
            return None
        source = _change(connection, number, **attempts.CLAIMED, **lease)
        return Claim(jobs.by_number(connection, [source.job])[source.job], source)


def renew(database: Database, claim: Claim, lease_seconds: float) -> None:
    own = (_sources.c.number == claim.source.number, _sources.c.lease_token == claim.source.lease_token)
    with database.write() as connection:
        connection.execute(update(_sources).where(*own).values(lease_expires_at=NOW + lease_seconds))


def describe(database: Database, claim: Claim, **found: Any) -> Claim:
    """Record what opening the source's file showed."""
    with database.write() as connection:
        now = _fence(connection, claim)
        return Claim(now.job, _change(connection, claim.source.number, **found))


def keep_answers(
    connection: Connection, claim: Claim, source: Source, by_position: Mapping[int, bytes]
) -> Job:
    """Leave a memo's lines for the workers, as the records that these rows start with."""
    if by_position:
        rows.put_records(connection, source.number, 0, by_position, skip_taken=True)
    return _fence(connection, claim).job


def set_spans(connection: Connection, claim: Claim, spans: Mapping[int, int]) -> Claim:
    """End the first pass, which frees the other sources. `spans` has all, by number and in order."""
    _fence(connection, claim)
    for (number, span), start in zip(spans.items(), accumulate(spans.values(), initial=0), strict=False):
        freed = {} if number == claim.source.number else {"lease_expires_at": 0}
        _change(connection, number, span=span, start=start, **freed)
    return _fence(connection, claim)


def store(connection: Connection, claim: Claim, page: Sequence[Waiting], survey: Survey | None) -> Claim:
    """Store those of the rows that are new, and return the job and the source as they are now."""
    new = [each for each in page if each.row.index >= claim.source.stored_until]
    # Before the lock, which commits wait for.
    rows.add(connection, claim.job.owner, claim.source, [each.row for each in new])
    rows.copy_records(connection, claim.source, [each.row.index for each in new if each.stage])
    now = _fence(connection, claim)
    if not new:
        return now
    progress = {"rows": now.source.rows + len(new), "stored_until": new[-1].row.index + 1}
    source = _change(connection, now.source.number, survey=survey and survey.dump(), **progress)
    return Claim(jobs.change(connection, now.job, total=now.job.total + len(new)), source)


def is_held(claim: Claim) -> bool:
    """Rows cannot run before they have indices, nor a batch's before all its lines are known to be good."""
    return claim.source.start is None or claim.job.spec.batch


def survey_of(database: Database, claim: Claim) -> Survey:
    """As far as an earlier planner got."""
    with database.read() as connection:
        return Survey.load(
            connection.scalar(select(_sources.c.survey).where(_sources.c.number == claim.source.number))
        )


def queue(connection: Connection, claim: Claim, cuts: Iterable[Cut], until: int, survey: Survey) -> Claim:
    """Let the rows before position `until` run while the rest is read."""
    now = _fence(connection, claim)
    if now.job.status is Status.VALIDATING:
        shards.add(connection, now.job, now.source.number, cuts)
    return Claim(now.job, _change(connection, now.source.number, queued_until=until, survey=survey.dump()))


def finish(connection: Connection, claim: Claim, plan: Plan) -> Job:
    """The last source to finish starts its job. If that was cancelled, the first ends it."""
    now = _fence(connection, claim)
    job, source = now.job, now.source
    done: dict[str, Any] = {"pending": False, "survey": plan.survey and plan.survey.dump()}
    if plan.span is not None:
        span = max(plan.span, source.span or 0)
        done |= {"span": span, "stored_until": span, "queued_until": span}
    _number_following(connection, _change(connection, source.number, **done))
    warnings = Warnings(job.warnings)
    for warning in plan.warnings:
        warnings.merge(warning, source.name)
    values: dict[str, Any] = {"warnings": [*map(asdict, warnings)]}
    if job.terms.dry_run:
        values |= _checked(job, plan)
    if job.status is Status.CANCELLING:
        return _stop(connection, jobs.change(connection, job, planned_at=NOW, **values), Status.CANCELLED)

    last = not connection.scalar(select(sources.awaiting(_sources.c.job == job.number)))
    may_run = source.start is not None and (last or not job.spec.batch)
    shards.add(connection, job, source.number, plan.cuts, held=not may_run)
    if may_run:
        shards.let_go(connection, job)
    if last:
        values |= {"status": Status.IN_PROGRESS, "planned_at": NOW}
    return jobs.complete_if_done(connection, jobs.change(connection, job, **values))


def fail(connection: Connection, claim: Claim, errors: Sequence[LineError]) -> Job:
    """Refuse the job's input as a whole."""
    job = jobs.change(connection, _fence(connection, claim).job, errors=[*map(asdict, errors)])
    if not job.last_seq:
        job = jobs.change(connection, job, total=0, completed=0, failed=0)
        connection.execute(
            update(_sources).where(_sources.c.job == job.number).values(rows=0, stored_until=0)
        )
    return _stop(connection, job, Status.FAILED)


def _checked(job: Job, plan: Plan) -> dict[str, Any]:
    tally = Tally.of([job.tallies[0], plan.checked])
    errors = [*map(asdict, [*(job.errors or ()), *plan.findings][:MAX_LISTED_ERRORS])]
    counts = {"completed": tally.completed, "failed": tally.failed, "total": tally.completed + tally.failed}
    return counts | {"tallies": [tally, *job.tallies[1:]], "errors": errors or None}


def _stop(connection: Connection, job: Job, status: Status) -> Job:
    """End a job whose input may not all have been read. It counts the rows that have indices."""
    every = sources.of_job(connection, job.number)
    if not job.terms.dry_run:
        job = jobs.change(connection, job, total=sum(each.rows for each in every if each.start is not None))
    if status is Status.CANCELLED and not all(each.whole and each.start is not None for each in every):
        message = f"the input was read no further than row {job.total:,}; a retry reads the rest"
        warning = JobWarning("input_not_read", message, 1, job.total + 1)
        job = jobs.change(connection, job, warnings=[*map(asdict, [*job.warnings, warning])])
    return jobs.end(connection, job, status)


def _number_following(connection: Connection, source: Source) -> None:
    while source.start is not None and source.span is not None:
        following = update(_sources).where(
            _sources.c.job == source.job, _sources.c.place == source.place + 1, _sources.c.start.is_(None)
        )
        record = connection.execute(
            following.values(start=source.start + source.span).returning(*sources.COLUMNS)
        )
        if (found := record.first()) is None:
            return
        source = Source.of(found)


def _change(connection: Connection, number: int, **values: Any) -> Source:
    changed = update(_sources).where(_sources.c.number == number).values(values)
    return Source.of(connection.execute(changed.returning(*sources.COLUMNS)).one())


def _fence(connection: Connection, claim: Claim) -> Claim:
    """Lock the job and the source and return them as they are now, if the lease is still the caller's."""
    job = jobs.by_number(connection, [claim.job.number], lock=True).get(claim.job.number)
    held = select(*sources.COLUMNS).where(
        _sources.c.number == claim.source.number,
        _sources.c.pending,
        _sources.c.lease_token == claim.source.lease_token,
    )
    record = connection.execute(held.with_for_update()).first()
    if job is None or job.status not in UNPLANNED or record is None:
        raise LeaseLost
    return Claim(job, Source.of(record))
