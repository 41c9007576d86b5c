"""Read-only summaries for people and monitors: job lists, progress, errors by cause, workers and backlog."""

import json
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Select, func, select

from ..protocol.states import Status
from ..rows.results import unpack
from .browsing import HAS_CAUSE
from .columns import NOW
from .database import Database
from .job_records import Job
from .tables import deliveries, delivery_attempts, jobs, results, shards, workers

MAX_ERROR_GROUPS = 20
THROUGHPUT_POINTS = 120
SEARCH_PAGE = 1000

_LISTED = ~jobs.c.deleted & ~jobs.c.hidden


@dataclass(frozen=True, slots=True)
class ThroughputPoint:
    time: float
    rows: int  # that had a result by then


@dataclass(frozen=True, slots=True)
class ErrorGroup:
    """Failed rows of one cause. All but the count describes the first of them."""

    count: int
    index: int
    code: str | None
    message: str


@dataclass(frozen=True, slots=True)
class Causes:
    commonest: list[ErrorGroup]
    others: int  # how many more causes there are


@dataclass(frozen=True, slots=True)
class ListedWorker:
    id: str
    model: str
    host: str
    pid: int
    max_length: int
    created_at: float
    seen_at: float
    stats: Mapping[str, float]
    live: bool


def list_jobs(
    database: Database,
    owner: str,
    after: str | None,
    limit: int,
    *,
    search: str | None = None,
    status: Status | None = None,
    model: str | None = None,
    has_failures: bool = False,
) -> list[Job]:
    query = select(jobs).where(jobs.c.owner == owner, _LISTED).order_by(jobs.c.id.desc())
    query = query.where(
        *(jobs.c[name] == value for name, value in (("status", status), ("model", model)) if value)
    )
    if has_failures:
        query = query.where((jobs.c.failed > 0) | (jobs.c.status == Status.FAILED))
    with database.read() as connection:
        if search:
            query = query.where(jobs.c.id.in_([*islice(_matches(connection, query, after, search), limit)]))
        query = query.where(jobs.c.id < after) if after else query
        return [*map(Job.of, connection.execute(query.limit(limit)))]


def _matches(connection: Connection, query: Select[Any], after: str | None, search: str) -> Iterator[str]:
    """Not in SQL, which holds these as escaped JSON, and could neither fold case nor pass over keys."""
    query, search = query.with_only_columns(jobs.c.id, jobs.c.metadata).limit(SEARCH_PAGE), _folded(search)
    while page := connection.execute(query.where(jobs.c.id < after) if after else query).all():
        for job in page:
            if any(search in _folded(text) for text in [job.id, *(job.metadata or {}).values()]):
                yield job.id
        after = page[-1].id


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def retries_of(database: Database, job: Job) -> list[Job]:
    """And their retries in turn, oldest first."""
    found: list[Job] = []
    later, parents = select(jobs).where(jobs.c.owner == job.owner, _LISTED), [job]
    with database.read() as connection:
        while parents:
            children = later.where(jobs.c.retry_of.in_([parent.id for parent in parents]))
            parents = [*map(Job.of, connection.execute(children))]
            found += parents
    return sorted(found, key=lambda retry: retry.number)


def first_of(database: Database, job: Job) -> Job:
    """The job of which this one is a retry, or a retry's retry, as far back as none has been deleted."""
    with database.read() as connection:
        while parent := connection.execute(
            select(jobs).where(jobs.c.id == (job.terms.retry_of or ""), _LISTED)
        ).first():
            job = Job.of(parent)
    return job


def rows_per_second(database: Database, job: Job) -> float | None:
    """Of a running job, over the later half of its results, which leaves out its wait in the queue."""
    if not (done := job.last_seq):
        return None
    if job.times.ended_at is not None:
        return done / max(job.times.ended_at - _began_at(database, job), 1e-3)
    halfway = select(NOW - results.c.created_at).where(
        results.c.job == job.number, results.c.seq == (done + 1) // 2
    )
    with database.read() as connection:
        seconds = connection.scalar(halfway)
    # Results come in bursts, so a shorter span would say little.
    return done / 2 / seconds if seconds and seconds > 1 else None


def throughput(database: Database, job: Job) -> list[ThroughputPoint]:
    if not (done := job.last_seq) and (job.times.planned_at is None or job.status.ended):
        return []
    sampled = {done * step // THROUGHPUT_POINTS for step in range(1, THROUGHPUT_POINTS + 1)}
    query = select(results.c.created_at, results.c.seq).where(
        results.c.job == job.number, results.c.seq.in_(sampled)
    )
    rows_by_time = {_began_at(database, job): 0}
    with database.read() as connection:
        for time, rows in connection.execute(query.order_by(results.c.seq)):
            rows_by_time[max(time, *rows_by_time)] = rows
    return [ThroughputPoint(time=time, rows=rows) for time, rows in rows_by_time.items()]


def _began_at(database: Database, job: Job) -> float:
    """When its input had been read, or when it was made if rows ran before that."""
    first = select(results.c.created_at).where(results.c.job == job.number, results.c.seq == 1)
    with database.read() as connection:
        first_at = connection.scalar(first)
    planned_at = job.times.planned_at
    return planned_at if planned_at and planned_at <= (first_at or planned_at) else job.times.created_at


def causes_of(database: Database, job: Job) -> Causes:
    size, first = func.count().label("size"), func.min(results.c.index).label("first")
    failed = select(size, first, func.count().over()).where(results.c.job == job.number, HAS_CAUSE)
    groups = failed.group_by(results.c.cause).order_by(size.desc(), first).limit(MAX_ERROR_GROUPS)
    found = []
    with database.read() as connection:
        commonest = connection.execute(groups).all()
        for count, index, _ in commonest:
            body = select(results.c.body).where(results.c.job == job.number, results.c.index == index)
            error = json.loads(unpack(connection.execute(body).scalar_one()))["error"]
            found.append(ErrorGroup(count=count, index=index, code=error["code"], message=error["message"]))
    return Causes(found, commonest[0][2] - len(found) if commonest else 0)


def list_workers(database: Database) -> list[ListedWorker]:
    columns = workers.c["id", "model", "host", "pid", "max_length", "created_at", "seen_at", "stats"]
    query = select(*columns, (workers.c.expires_at > NOW).label("live"))
    with database.read() as connection:
        return [
            ListedWorker(**row._mapping)
            for row in connection.execute(query.order_by(*workers.c["model", "id"]))
        ]


def backlog_rows(database: Database) -> dict[str, int]:
    query = select(shards.c.model, func.sum(shards.c.size)).group_by(shards.c.model)
    with database.read() as connection:
        return {model: int(size) for model, size in connection.execute(query) if model}


def jobs_by_status(database: Database) -> dict[str, int]:
    query = select(jobs.c.status, func.count()).where(_LISTED).group_by(jobs.c.status)
    with database.read() as connection:
        return dict(connection.execute(query).all())


def deliveries_by_state(database: Database) -> dict[str, int]:
    query = select(deliveries.c.state, func.count()).group_by(deliveries.c.state)
    with database.read() as connection:
        return dict(connection.execute(query).all())


def failed_attempts(database: Database) -> int:
    with database.read() as connection:
        return connection.execute(select(func.count(delivery_attempts.c.error))).scalar_one()
