"""A job's record, and each change of its status."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from sqlalchemy import ColumnElement, Connection, Row, func, select, update

from ..protocol.errors import LineError, RequestError
from ..protocol.ids import new_id
from ..protocol.states import UNFINISHED, Status
from ..protocol.warnings import JobWarning
from ..rows.spec import JobSpec
from . import deliveries, files, models, tables
from .columns import NOW
from .database import Database, insert_new
from .tables import jobs, shards

CALL_PRIORITY = 2**30  # synchronous calls go ahead of any job


@dataclass(frozen=True, slots=True)
class NewJob:
    owner: str
    spec: JobSpec
    input_file_id: str | None = None
    priority: int = 0
    webhook_url: str | None = None
    completion_window: str | None = None  # as the user wrote it
    window_seconds: float | None = None
    metadata: Mapping[str, str] | None = None
    dry_run: bool = False
    idempotency_key: str | None = None
    request_hash: str | None = None
    output_expires_seconds: int | None = None
    synchronous: bool = False
    retry_of: str | None = None
    seed: int = field(default_factory=lambda: secrets.randbits(53))  # unless the params have one


@dataclass(frozen=True, slots=True)
class Job:
    """One record of `tables.jobs`, which explains the fields."""

    number: int
    id: str
    owner: str
    status: Status
    spec: JobSpec
    model: str
    reward_model: str | None
    provenance: Mapping[str, Mapping[str, Any]]
    seed: int
    priority: int
    synchronous: bool
    dry_run: bool
    input_file_id: str | None
    retry_of: str | None
    webhook_url: str | None
    completion_window: str | None
    metadata: Mapping[str, str] | None
    idempotency_key: str | None
    request_hash: str | None
    output_file_id: str | None
    error_file_id: str | None
    output_expires_seconds: int | None
    errors: Sequence[LineError] | None
    warnings: Sequence[JobWarning]
    total: int
    completed: int
    failed: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int
    completed_bytes: int
    failed_bytes: int
    created_at: float
    planned_at: float | None
    cancelling_at: float | None
    ended_at: float | None
    expires_at: float | None
    deleted: bool
    lease_token: str | None
    lease_expires_at: float

    @classmethod
    def of(cls, record: Row[Any]) -> Self:
        values = dict(zip(record._fields, record, strict=True))
        errors = record.errors and [LineError(**error) for error in record.errors]
        values.update(status=Status(record.status), spec=JobSpec.load(record.spec), errors=errors)
        values.update(warnings=[JobWarning(**warning) for warning in record.warnings])
        return cls(**values)


def get(database: Database, owner: str, job_id: str) -> Job:
    with database.read() as connection:
        return find(connection, owner, job_id)


def find(connection: Connection, owner: str, job_id: str, *, lock: bool = False) -> Job:
    query = select(jobs).where(
        jobs.c.id == job_id, jobs.c.owner == owner, ~jobs.c.deleted, ~jobs.c.synchronous
    )
    record = connection.execute(query.with_for_update() if lock else query).first()
    if record is None:
        raise RequestError(f'there is no job "{job_id[:200]}"', status_code=404, code="not_found")
    return Job.of(record)


def repeated(connection: Connection, owner: str, key: str | None, request_hash: str | None) -> Job | None:
    """The job that an earlier request with this idempotency key made."""
    if key is None:
        return None
    same_key = select(jobs).where(jobs.c.owner == owner, jobs.c.idempotency_key == key)
    record = connection.execute(same_key).first()
    if record and record.request_hash != request_hash:
        message = f"this Idempotency-Key made {record.id} from a different request; use a new key"
        raise RequestError(message, code="idempotency_key_reused")
    return Job.of(record) if record else None


def create(connection: Connection, new: NewJob) -> Job | None:
    """None if another request has just taken the idempotency key."""
    spec = new.spec
    seed = spec.params.get("seed")
    values = {name: getattr(new, name) for name in NewJob.__slots__ if name in jobs.columns} | {
        "id": new_id("batch_"),
        "status": Status.VALIDATING,
        "spec": spec.dump(),
        "model": spec.model,
        "reward_model": spec.reward_model,
        "provenance": {
            name: asdict(models.pin(connection, name)) for name in (spec.model, spec.reward_model) if name
        },
        "seed": new.seed if seed is None else (int(seed) + 2**63) % 2**64 - 2**63,
        "expires_at": None if new.window_seconds is None else NOW + new.window_seconds,
    }
    record = connection.execute(insert_new(connection, jobs).values(values).returning(jobs)).first()
    return Job.of(record) if record else None


def change(connection: Connection, job: Job, **values: Any) -> Job:
    """The caller holds the job's lock. The guard asserts that an ended job never changes."""
    unfinished = update(jobs).where(jobs.c.number == job.number, jobs.c.status.in_(UNFINISHED))
    return Job.of(connection.execute(unfinished.values(values).returning(jobs)).one())


def end(connection: Connection, job: Job, status: Status) -> Job:
    """End a locked job. Its shards go, which fences their workers, and its webhooks enter the outbox."""
    connection.execute(shards.delete().where(shards.c.job == job.number))
    output_id = error_id = None
    if not (job.synchronous or job.dry_run or status is Status.FAILED):
        output_id, error_id = files.add_views(connection, replace(job, status=status))
    job = change(
        connection, job, status=status, ended_at=NOW, output_file_id=output_id, error_file_id=error_id
    )
    if not job.synchronous:
        deliveries.announce(connection, job)
    return job


def cancel(database: Database, owner: str, job_id: str) -> Job:
    with database.write() as connection:
        job = find(connection, owner, job_id, lock=True)
        match job.status:
            case Status.VALIDATING:  # the planner ends it, once every row can be accounted for
                return change(connection, job, status=Status.CANCELLING, cancelling_at=NOW)
            case Status.IN_PROGRESS:
                return end(connection, change(connection, job, cancelling_at=NOW), Status.CANCELLED)
            case Status.CANCELLING | Status.CANCELLED:
                return job
        raise RequestError(f"{job.id} has already ended as {job.status}", code="job_ended")


def expire(database: Database) -> list[Job]:
    """End the jobs whose completion window has closed."""
    overdue = select(jobs).where(jobs.c.status == Status.IN_PROGRESS, jobs.c.expires_at < NOW).limit(100)
    with database.read() as connection:
        if connection.execute(overdue).first() is None:
            return []
    with database.write() as connection:
        records = connection.execute(overdue.with_for_update(skip_locked=True)).all()
        return [end(connection, Job.of(record), Status.EXPIRED) for record in records]


def hide(connection: Connection, *conditions: ColumnElement[bool]) -> None:
    """Delete jobs as far as users can tell. `retention.purge` frees the space."""
    hidden = update(jobs).where(*conditions).values(deleted=True, idempotency_key=None).returning(jobs.c.id)
    for job_id in connection.scalars(hidden).all():
        for table in (tables.files, tables.deliveries):
            connection.execute(table.delete().where(table.c.job_id == job_id))


def delete(database: Database, owner: str, job_id: str) -> None:
    with database.write() as connection:
        job = find(connection, owner, job_id, lock=True)
        if not job.status.ended:
            raise RequestError(
                f"{job.id} is {job.status}; cancel it before deleting it", code="job_unfinished"
            )
        hide(connection, jobs.c.number == job.number)


def queued_rows(connection: Connection, owner: str) -> int:
    left = func.sum(jobs.c.total - jobs.c.completed - jobs.c.failed)
    return int(
        connection.scalar(select(left).where(jobs.c.status.in_(UNFINISHED), jobs.c.owner == owner)) or 0
    )
