"""The planner's lease on a job, and the write that starts the job."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from sqlalchemy import Connection, exists, select, update

from ..protocol.errors import LineError
from ..protocol.states import UNPLANNED, Status
from ..protocol.warnings import JobWarning
from ..rows.lines import Row
from ..rows.spec import JobSpec
from . import jobs, rows, shards, tables
from .columns import NOW
from .database import Database
from .jobs import Job

_jobs = tables.jobs
_UNCLAIMED = (_jobs.c.status.in_(UNPLANNED), _jobs.c.lease_expires_at < NOW)


class LeaseLost(Exception):
    """Another planner has taken the job over."""


@dataclass(frozen=True, slots=True)
class Plan:
    total: int = 0
    shards: Iterable[Sequence[int]] = ()  # each shard's row indices, in the order they should run
    errors: Sequence[LineError] = ()  # they fail the job, unless it is a dry run that could read its rows
    warnings: Iterable[JobWarning] = ()
    bad_rows: int = 0  # this and the next are a dry run's
    input_tokens: int = 0


def waiting(database: Database) -> bool:
    with database.read() as connection:
        return bool(connection.scalar(select(exists().where(*_UNCLAIMED))))


def claim(database: Database, lease_seconds: float) -> Job | None:
    best = (
        select(_jobs.c.number).where(*_UNCLAIMED).order_by(_jobs.c.priority.desc(), _jobs.c.number).limit(1)
    )
    lease = update(_jobs).values(lease_token=secrets.token_hex(8), lease_expires_at=NOW + lease_seconds)
    with database.write() as connection:
        number = connection.scalar(best.with_for_update(skip_locked=True))
        if number is None:
            return None
        return Job.of(connection.execute(lease.where(_jobs.c.number == number).returning(_jobs)).one())


def renew(database: Database, job: Job, lease_seconds: float, new_rows: Sequence[Row] = ()) -> None:
    """Extend the lease, and store rows under it."""
    with database.write() as connection:
        jobs.change(connection, _fence(connection, job), lease_expires_at=NOW + lease_seconds)
        rows.add(connection, job, new_rows)


def respecify(database: Database, job: Job, spec: JobSpec) -> Job:
    """Record what opening the job's file showed."""
    with database.write() as connection:
        return jobs.change(connection, _fence(connection, job), spec=spec.dump())


def finish(connection: Connection, job: Job, plan: Plan) -> Job:
    """Start the job, or end it if nothing is to run."""
    job = _fence(connection, job)
    cancelled = job.status is Status.CANCELLING
    errors = [asdict(error) for error in plan.errors] or None
    if errors and not (job.dry_run and plan.total):
        return jobs.end(connection, jobs.change(connection, job, errors=errors), Status.FAILED)
    planned = {"total": plan.total, "warnings": [*map(asdict, plan.warnings)], "planned_at": NOW}
    job = jobs.change(connection, job, status=Status.IN_PROGRESS, **planned)
    if job.dry_run:
        counts = {"completed": plan.total - plan.bad_rows, "failed": plan.bad_rows}
        job = jobs.change(connection, job, errors=errors, input_tokens=plan.input_tokens, **counts)
    if cancelled or job.dry_run:
        return jobs.end(connection, job, Status.CANCELLED if cancelled else Status.COMPLETED)
    shards.add(connection, job, plan.shards)
    return job


def _fence(connection: Connection, job: Job) -> Job:
    """Lock the job and return it as it is now, if the lease is still the caller's."""
    held = select(_jobs).where(
        _jobs.c.number == job.number, _jobs.c.status.in_(UNPLANNED), _jobs.c.lease_token == job.lease_token
    )
    record = connection.execute(held.with_for_update()).first()
    if record is None:
        raise LeaseLost
    return Job.of(record)
