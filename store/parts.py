"""The leases under which a finalizing job's results are written to its `output_url`.

A job has one *task* at first, which cuts it into parts. Then it has one for each part, and after the last of
those, one that closes the folder. A task's record goes when it is done.
"""

import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from sqlalchemy import Connection, delete, exists, func, insert, select, update

from ..protocol.errors import LineError
from ..protocol.states import UNFINISHED, Status
from . import jobs, tables
from .columns import NOW
from .database import Database
from .job_records import Job
from .tables import parts

_UNCLAIMED = parts.c.lease_expires_at < NOW


@dataclass(frozen=True, slots=True)
class Task:
    """One record of `tables.parts`, which explains the fields."""

    job: int
    number: int
    total: int | None
    start: int
    stop: int
    claim: str
    attempts: int
    lease_token: str


_COLUMNS = [parts.c[each.name] for each in fields(Task)]


def waiting(database: Database) -> int:
    with database.read() as connection:
        return connection.execute(select(func.count()).where(_UNCLAIMED)).scalar_one()


def claim(database: Database, lease_seconds: float) -> tuple[Job, Task] | None:
    """Every job's first part goes before any job's second, so that a large job holds up no other."""
    turn = func.coalesce(func.nullif(parts.c.number, parts.c.total), 0)  # closing is quick, and goes first
    best = select(parts.c.job, parts.c.number).where(_UNCLAIMED).order_by(turn, parts.c.job).limit(1)
    lease = {"lease_token": secrets.token_hex(8), "lease_expires_at": NOW + lease_seconds}
    with database.write() as connection:
        if (found := connection.execute(best.with_for_update(skip_locked=True)).first()) is None:
            return None
        taken = update(parts).where(parts.c.job == found.job, parts.c.number == found.number)
        taken = taken.values(attempts=parts.c.attempts + 1, **lease)
        task = Task(*connection.execute(taken.returning(*_COLUMNS)).one())
        return jobs.by_number(connection, [task.job])[task.job], task


def renew(database: Database, task: Task, lease_seconds: float) -> None:
    with database.write() as connection:
        connection.execute(update(parts).where(*_own(task)).values(lease_expires_at=NOW + lease_seconds))


def excuse(database: Database, task: Task) -> None:
    """The database failed this attempt. Another coordinator may have taken the task since."""
    same = (parts.c.job == task.job, parts.c.number == task.number, parts.c.attempts > 0)
    with database.write() as connection:
        connection.execute(update(parts).where(*same).values(attempts=parts.c.attempts - 1))


def put_off(database: Database, task: Task, seconds: float, error: str) -> None:
    later = {"lease_token": None, "lease_expires_at": NOW + seconds, "error": error}
    with database.write() as connection:
        connection.execute(update(parts).where(*_own(task)).values(later))


def cut(database: Database, task: Task, ranges: Sequence[range], claim: str) -> None:
    shared = {"job": task.job, "total": len(ranges), "claim": claim}
    new = [shared | {"number": at, "start": rows.start, "stop": rows.stop} for at, rows in enumerate(ranges)]
    with database.write() as connection:
        if _take(connection, task):
            connection.execute(insert(parts), new)


def written(database: Database, task: Task) -> None:
    with database.write() as connection:
        if _take(connection, task) and not connection.scalar(select(exists().where(parts.c.job == task.job))):
            closing = {"job": task.job, "number": task.total, "total": task.total, "claim": task.claim}
            connection.execute(insert(parts).values(closing))


def end(database: Database, task: Task, error: LineError | None = None) -> Job | None:
    """Ends the task's job, unless another process has taken the task over. Its results stay in any case."""
    with database.write() as connection:
        if not (job := _take(connection, task)):
            return None
        if error is None:
            return jobs.end(connection, job, Status.COMPLETED)
        connection.execute(delete(parts).where(parts.c.job == job.number))
        return jobs.end(connection, jobs.change(connection, job, errors=[asdict(error)]), Status.FAILED)


def notice(connection: Connection, job: Job) -> str:
    """How far a finalizing job has got."""
    left = func.count().filter(parts.c.number < parts.c.total)
    query = select(func.max(parts.c.total), left, func.max(parts.c.error)).where(parts.c.job == job.number)
    total, to_write, error = connection.execute(query).one()
    done = f"{total - to_write:,} of {total:,} are written" if total else "none is written yet"
    return f"Writing the parts: {done}." + (f" Trying again after: {error}" if error else "")


def reserved_urls(connection: Connection) -> Sequence[str]:
    """The outputs of the unfinished jobs, whose folders show nothing of them yet."""
    url = tables.jobs.c.output_url
    return connection.scalars(select(url).where(tables.jobs.c.status.in_(UNFINISHED), url.is_not(None))).all()


def _own(task: Task) -> tuple[Any, ...]:
    return parts.c.job == task.job, parts.c.number == task.number, parts.c.lease_token == task.lease_token


def _take(connection: Connection, task: Task) -> Job | None:
    """The fence. Locks the job and removes the task, if its lease is still the caller's."""
    job = jobs.by_number(connection, [task.job], lock=True).get(task.job)
    return job if connection.execute(delete(parts).where(*_own(task))).rowcount else None
