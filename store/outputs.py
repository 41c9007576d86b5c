"""A job's results on their way out: in order of completion for the live cursor, else in input order.

Each query reads one closed range of one table. A job's rows arrive faster than PostgreSQL's statistics, and
with stale ones it may answer a join or a LIMIT by reading the whole job for every page.
"""

from collections.abc import Callable, Collection, Iterator
from enum import Enum, auto
from typing import Any

from sqlalchemy import ColumnElement, func, select

from ..protocol.errors import RequestError
from ..rows.lines import Row
from ..rows.results import result_id
from . import bulk, jobs
from .database import Database
from .jobs import Job
from .tables import results, rows

PAGE_BYTES = 4 << 20
MAX_PAGE_ROWS = 2000

Line = tuple[int, bytes]  # a row's index, and its result


class Fate(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    UNFINISHED = auto()


def after_cursor(
    database: Database, job: Job, after: str | None, limit: int, newest_first: bool
) -> tuple[list[Line], bool]:
    """Up to `limit` results, or fewer if they are large, and whether more are ready."""
    done = 0 if job.dry_run else job.completed + job.failed
    if newest_first:
        ready = range(_seq_of(database, job, after) - 1 if after else done, 0, -1)
    else:
        ready = range(_seq_of(database, job, after) + 1 if after else 1, done + 1)
    query = select(results.c.index, results.c.line).where(results.c.job == job.number)
    query = query.order_by(results.c.seq.desc() if newest_first else results.c.seq)
    found: list[Line] = []
    for page in _pages(ready[:limit], lambda span: _read(database, query, results.c.seq, span)):
        found += page
        if _size(found) > 8 * PAGE_BYTES:
            break
    return found, len(found) < len(ready)


def in_input_order(database: Database, job: Job, fates: Collection[Fate]) -> Iterator[list[Line]]:
    """Pages of results, in which an unfinished row's is empty. Results later than `job` are left out."""
    done = job.completed + job.failed
    stored = select(results.c.index, results.c.line, results.c.seq, results.c.cause.is_(None))
    stored = stored.where(results.c.job == job.number).order_by(results.c.index)
    if set(fates) == {Fate.FAILED}:
        stored = stored.where(results.c.cause.is_not(None))
    every_row = select(rows.c.index).where(rows.c.job == job.number).order_by(rows.c.index)
    wanted = {True: Fate.SUCCEEDED in fates, False: Fate.FAILED in fates}

    def read(span: range) -> list[Line]:
        found = _read(database, stored, results.c.index, span)
        page = [(index, line) for index, line, seq, succeeded in found if wanted[succeeded] and seq <= done]
        if Fate.UNFINISHED in fates:
            indices = {index for (index,) in _read(database, every_row, rows.c.index, span)}
            page = sorted([*page, *((index, b"") for index in indices - {record[0] for record in found})])
        return page

    with database.read() as connection:  # a retry's indices have gaps, so its total does not tell
        last = connection.scalar(select(func.max(rows.c.index)).where(rows.c.job == job.number))
    yield from _pages(range(0 if last is None else last + 1), read)
    # If it was deleted meanwhile, break the download, so that it cannot look whole.
    jobs.get(database, job.owner, job.id)


def with_rows(database: Database, job: Job, lines: list[Line]) -> Iterator[tuple[Row, bytes]]:
    """Each result with the row that it answers."""

    def read(span: range) -> list[Any]:
        wanted = lines[span.start : span.stop]
        with database.read() as connection:
            found = bulk.fetch(connection, rows, job.number, [index for index, _ in wanted])
        return [(*found[index][1:], line) for index, line in wanted if index in found]

    for page in _pages(range(len(lines)), read):
        yield from ((Row(index, number, data), line) for index, number, data, line in page)


def _pages(keys: range, read: Callable[[range], list[Any]]) -> Iterator[list[Any]]:
    """Each page is sized by the one before, and no connection is held in between."""
    length = 16
    while keys:
        page = read(keys[:length])
        yield page
        keys = keys[length:]
        length = max(1, min(MAX_PAGE_ROWS, 8 * length, PAGE_BYTES * length // _size(page)))


def _read(database: Database, query: Any, key: ColumnElement[int], span: range) -> list[Any]:
    low, high = sorted((span[0], span[-1]))
    with database.read() as connection:
        return list(connection.execute(query.where(key.between(low, high))).all())


def _size(page: list[Any]) -> int:
    return 1 + sum(len(value) for record in page for value in record if type(value) is bytes)


def _seq_of(database: Database, job: Job, after: str) -> int:
    index = after.rpartition("_")[2]
    seq: int | None = None
    if index.isdecimal() and len(index) < 10 and after == result_id(job.id, int(index)):
        with database.read() as connection:
            seq = connection.scalar(
                select(results.c.seq).where(results.c.job == job.number, results.c.index == int(index))
            )
    if seq is None:
        raise RequestError(f"{after!r} is not the id of one of this job's results", param="after")
    return seq
