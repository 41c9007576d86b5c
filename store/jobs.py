"""Making and finding jobs, and each change of their status."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, insert, select, update

from ..protocol.ids import new_id
from ..protocol.states import UNFINISHED, Status
from ..protocol.warnings import JobWarning
from ..rows.spec import JobSpec, Stage
from . import deliveries, models, output_files, tables
from .columns import NOW
from .database import Database, insert_new
from .errors import Conflict, NotFound
from .job_records import Job, Output, Tally, Terms
from .sources import NewSource
from .tables import jobs, shards, sources


@dataclass(frozen=True, slots=True)
class NewJob:
    owner: str
    spec: JobSpec
    stages: Sequence[Stage]
    terms: Terms = Terms()  # noqa: RUF009
    sources: Sequence[NewSource] = ()  # none: its rows come inline
    window_seconds: float | None = None
    idempotency_key: str | None = None
    request_hash: str | None = None
    seed: int = field(default_factory=lambda: secrets.randbits(53))  # unless the params have one
    warnings: Sequence[JobWarning] = ()


def get(database: Database, owner: str, job_id: str) -> Job:
    with database.read() as connection:
        return find(connection, owner, job_id)


def find(connection: Connection, owner: str, job_id: str, *, lock: bool = False) -> Job:
    query = select(jobs).where(jobs.c.id == job_id, jobs.c.owner == owner, ~jobs.c.deleted, ~jobs.c.hidden)
    record = connection.execute(query.with_for_update() if lock else query).first()
    if record is None:
        raise NotFound(f'there is no job "{job_id[:200]}"', code="not_found")
    return Job.of(record)


def by_number(connection: Connection, numbers: Collection[int], *, lock: bool = False) -> dict[int, Job]:
    """Whoever locks jobs does so in this order, and before their sources and shards."""
    query = select(jobs).where(jobs.c.number.in_(numbers)).order_by(jobs.c.number)
    found = connection.execute(query.with_for_update() if lock else query)
    return {record.number: Job.of(record) for record in found}


def repeated(connection: Connection, owner: str, key: str | None, request_hash: str | None) -> Job | None:
    """The job that an earlier request with this idempotency key made."""
    if key is None:
        return None
    same_key = select(jobs).where(jobs.c.owner == owner, jobs.c.idempotency_key == key)
    record = connection.execute(same_key).first()
    if record and record.request_hash != request_hash:
        message = f"this Idempotency-Key made {record.id} from a different request; use a new key"
        raise Conflict(message, code="idempotency_key_reused")
    return Job.of(record) if record else None


def seed_of(new: NewJob) -> int:
    seed = new.spec.params.get("seed")
    return new.seed if seed is None else (int(seed) + 2**63) % 2**64 - 2**63


def create(connection: Connection, new: NewJob) -> Job | None:
    """Without its sources. None if another request has just taken the idempotency key."""
    used = (new.spec.model, *(stage.model for stage in new.stages))
    values = asdict(new.terms) | {
        "id": new_id("batch_"),
        "owner": new.owner,
        "status": Status.VALIDATING,
        "spec": new.spec.dump(),
        "stages": [*map(asdict, new.stages)],
        "model": new.spec.model,
        "provenance": {name: asdict(models.pin(connection, name)) for name in dict.fromkeys(used) if name},
        "seed": seed_of(new),
        "idempotency_key": new.idempotency_key,
        "request_hash": new.request_hash,
        "warnings": [*map(asdict, new.warnings)],
        "tallies": [Tally()] * len(new.stages),
        "output": Output().dump(),
        "expires_at": None if new.window_seconds is None else NOW + new.window_seconds,
    }
    record = connection.execute(insert_new(connection, jobs).values(values).returning(jobs)).first()
    return Job.of(record) if record else None


def change(connection: Connection, job: Job, **values: Any) -> Job:
    """The caller holds the job's lock. The guard asserts that an ended job never changes."""
    unfinished = update(jobs).where(jobs.c.number == job.number, jobs.c.status.in_(UNFINISHED))
    return Job.of(connection.execute(unfinished.values(values).returning(jobs)).one())


def complete_if_done(connection: Connection, job: Job) -> Job:
    done = job.status is Status.IN_PROGRESS and job.completed + job.failed == job.total
    if not done:
        return job
    if job.terms.output_url is None or job.terms.dry_run:
        return end(connection, job, Status.COMPLETED)
    connection.execute(insert(tables.parts).values(job=job.number, number=0))
    return change(connection, job, status=Status.FINALIZING, finalizing_at=NOW)


def end(connection: Connection, job: Job, status: Status) -> Job:
    """End a locked job. Its shards go, which fences their workers, and its webhooks enter the outbox."""
    connection.execute(shards.delete().where(shards.c.job == job.number))
    if job.status is not Status.IN_PROGRESS:
        connection.execute(update(sources).where(sources.c.job == job.number).values(pending=False))
    output_id, error_id = output_files.add(connection, replace(job, status=status))
    job = change(
        connection, job, status=status, ended_at=NOW, output_file_id=output_id, error_file_id=error_id
    )
    if not job.terms.hidden:
        deliveries.announce(connection, job)
    return job


def cancel(database: Database, owner: str, job_id: str) -> Job:
    with database.write() as connection:
        job = find(connection, owner, job_id, lock=True)
        match job.status:
            case Status.VALIDATING:  # a planner ends it, with the page that it is reading
                connection.execute(shards.delete().where(shards.c.job == job.number))
                return change(connection, job, status=Status.CANCELLING, cancelling_at=NOW)
            case Status.IN_PROGRESS:
                return end(connection, change(connection, job, cancelling_at=NOW), Status.CANCELLED)
            case Status.CANCELLING | Status.CANCELLED:
                return job
            case Status.FINALIZING:
                message = f"{job.id} has run all its rows, and ends once its parts are written"
                raise Conflict(message, code="job_finalizing")
        raise Conflict(f"{job.id} has already ended as {job.status}", code="job_ended")


def expire(database: Database) -> list[Job]:
    """End the jobs whose completion window has closed."""
    overdue = select(jobs).where(jobs.c.status == Status.IN_PROGRESS, jobs.c.expires_at < NOW).limit(100)
    with database.read() as connection:
        if connection.execute(overdue).first() is None:
            return []
    with database.write() as connection:
        records = connection.execute(overdue.with_for_update(skip_locked=True)).all()
        return [end(connection, Job.of(record), Status.EXPIRED) for record in records]


def mark_deleted(connection: Connection, *conditions: ColumnElement[bool]) -> None:
    """Delete jobs as far as users can tell. `retention.purge` frees the space."""
    marked = update(jobs).where(*conditions).values(deleted=True, idempotency_key=None).returning(jobs.c.id)
    for job_id in connection.scalars(marked).all():
        for table in (tables.files, tables.deliveries):
            connection.execute(table.delete().where(table.c.job_id == job_id))


def delete(database: Database, owner: str, job_id: str) -> None:
    with database.write() as connection:
        job = find(connection, owner, job_id, lock=True)
        if not job.status.ended:
            raise Conflict(f"{job.id} is {job.status}; cancel it before deleting it", code="job_unfinished")
        mark_deleted(connection, jobs.c.number == job.number)


def is_deleted(connection: Connection, number: int) -> bool:
    return connection.scalar(select(jobs.c.deleted).where(jobs.c.number == number)) is not False


def queued_rows(connection: Connection, owner: str) -> int:
    left = func.sum(jobs.c.total - jobs.c.completed - jobs.c.failed)
    return int(
        connection.scalar(select(left).where(jobs.c.status.in_(UNFINISHED), jobs.c.owner == owner)) or 0
    )
