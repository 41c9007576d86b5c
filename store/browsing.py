"""Finds rows for somebody who reads a job: a page from any place, the row on a line, or a sample.

A page walks one index from where it starts, so it takes as long in a million rows as in a hundred. Only
successes have no index of their own, and are found by passing over the failures.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, func, select, text

from ..protocol.states import Status
from ..rows.results import RowResult
from . import bulk, sources
from .database import Database
from .job_records import Job
from .results import FIELDS
from .rows import ROW_BYTES
from .sources import Source
from .tables import results, rows

Show = Literal["all", "succeeded", "failed", "cut"]
Sized = tuple[int, int]  # an index, and about the bytes of its row and result

HAS_CAUSE = text("status_code <> 200")  # as a literal, or no database could tell that its index serves
_SHOWN: dict[Show, Sequence[ColumnElement[bool]]] = {
    "all": (),
    "succeeded": (results.c.cause.is_(None),),
    "failed": (results.c.cause.is_not(None),),
    "cut": (results.c.cut.is_not(None),),
}


class Narrowing(NamedTuple):
    show: Show = "all"
    like: int | None = None  # only the rows that failed for the same cause as this one


class Marks(NamedTuple):
    cut: str | None
    mended_by: str | None  # the newest of the job's retries in which the row succeeded


def walk(database: Database, job: Job, only: Narrowing, start: int, count: int, back: bool) -> list[Sized]:
    """Up to `count` rows from the index `start` on, or from it back. As in an export, a row that has no
    result is among them only once its job has been cancelled or has expired."""
    with _in_index_order(database) as connection:
        if only == Narrowing() and job.status in (Status.CANCELLED, Status.EXPIRED):
            return _walk_input(connection, job, start, count, back)
        conditions: Sequence[Any] = _SHOWN[only.show]
        if only.like is not None:
            own = select(results.c.cause).where(results.c.job == job.number, results.c.index == only.like)
            if (cause := connection.scalar(own)) is None:
                return []
            conditions = (HAS_CAUSE, results.c.cause == cause)
        index = results.c.index
        query = select(index, results.c.size).where(results.c.job == job.number, *conditions)
        query = query.where(index <= start if back else index >= start)
        found = connection.execute(query.order_by(index.desc() if back else index).limit(count))
        return [(index, size) for index, size in found]


def _walk_input(connection: Connection, job: Job, start: int, count: int, back: bool) -> list[Sized]:
    found: list[Sized] = []
    position = rows.c.position
    for source in sources.numbered(connection, job.number)[:: -1 if back else 1]:
        first = source.start or 0
        if len(found) == count or (first > start if back else first + source.stored_until <= start):
            continue
        query = select(position, ROW_BYTES).where(
            rows.c.source == source.number,
            position <= start - first if back else position >= start - first,
            position < source.stored_until,
        )
        query = query.order_by(position.desc() if back else position).limit(count - len(found))
        found += [(first + place, size) for place, size in connection.execute(query)]
    return found


def index_on(database: Database, job: Job, line: int) -> int | None:
    """Of the last row that starts on or before this line of the job's one file."""
    with _in_index_order(database) as connection:
        match sources.numbered(connection, job.number):
            case [source]:
                return _position_on(connection, source, line)
    return None


def _position_on(connection: Connection, source: Source, line: int) -> int | None:
    """Lines rise with positions, so halving finds it without an index of lines."""
    query = select(rows.c.position, rows.c.line).where(rows.c.source == source.number)
    low, high, best = 0, source.stored_until, None
    while low < high:
        middle = (low + high) // 2
        after = query.where(rows.c.position >= middle).order_by(rows.c.position).limit(1)
        if (found := connection.execute(after).first()) and found.line <= line:
            low, best = found.position + 1, found.position
        else:
            high = middle
    return best


def marks(database: Database, job: Job, retries: Sequence[Job], indices: Sequence[int]) -> dict[int, Marks]:
    with database.read() as connection:
        own = bulk.fetch(connection, results, job.number, indices, ["cut", "cause"])
        unanswered = [index for index in indices if index not in own or own[index].cause is not None]
        mended = {
            index: retry.id
            for retry in (retries if unanswered else ())
            for index, found in bulk.fetch(connection, results, retry.number, unanswered, ["cause"]).items()
            if found.cause is None
        }
    return {index: Marks(own[index].cut if index in own else None, mended.get(index)) for index in indices}


def count_cut(database: Database, job: Job) -> int:
    query = select(func.count()).where(results.c.job == job.number, *_SHOWN["cut"])
    with database.read() as connection:
        return connection.execute(query).scalar_one()


def count_mended(database: Database, retries: Sequence[Job]) -> int:
    """The rows that succeeded in any of a job's retries."""
    answered = [retry for retry in retries if retry.completed]
    if len(answered) < 2:
        return sum(retry.completed for retry in answered)
    query = select(func.count(results.c.index.distinct())).where(
        results.c.job.in_([retry.number for retry in answered]), *_SHOWN["succeeded"]
    )
    with database.read() as connection:
        return connection.execute(query).scalar_one()


def sample(database: Database, job: Job, most_rows: int, most_bytes: int) -> list[RowResult]:
    """Successes that are spread evenly over the order of completion. Of a small job, all of them."""
    count = min(most_rows, job.last_seq)
    seqs = [1 + job.last_seq * step // count for step in range(count)]
    with database.read() as connection:
        found = bulk.fetch(connection, results, job.number, seqs, ["index", "size", "cause"], by="seq")
        sizes = {index: size for _, _, index, size, cause in sorted(found.values()) if cause is None}
        if len(sizes) < min(job.completed, most_rows // 10):  # too few were hit among the failures
            sizes = dict(_successes(connection, job, most_rows))
        chosen = [*sizes][:: 1 + sum(sizes.values()) // most_bytes]
        loaded = bulk.fetch(connection, results, job.number, chosen, FIELDS[1:])
    return [RowResult(*record[1:]) for record in loaded.values()]


def _successes(connection: Connection, job: Job, count: int) -> Iterator[Sized]:
    query = select(results.c.index, results.c.size).where(results.c.job == job.number, *_SHOWN["succeeded"])
    return ((index, size) for index, size in connection.execute(query.limit(count)))


@contextmanager
def _in_index_order(database: Database) -> Iterator[Connection]:
    """With no statistics on a new job, PostgreSQL might sort all of it to find a page."""
    with database.read() as connection:
        if not database.embedded:
            connection.exec_driver_sql("SET LOCAL enable_sort = off")
        yield connection
