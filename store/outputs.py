"""A job's results on their way out: in order of completion for the live cursor, else in input order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, and_, or_, select

from ..protocol.errors import RequestError
from ..protocol.lines import Row
from ..protocol.results import result_id
from .database import Database
from .jobs import Job
from .tables import results, rows

PAGE_BYTES = 4 << 20
MAX_PAGE_ROWS = 2000

_ROW_OF_RESULT = and_(rows.c.job == results.c.job, rows.c.index == results.c.index)


class Output(NamedTuple):
    row: Row
    line: bytes | None  # None for a row that was never finished


def after_cursor(
    database: Database, job: Job, after: str | None, limit: int, newest_first: bool
) -> tuple[list[Output], bool]:
    """Up to `limit` results, or fewer if they are large, and whether more are ready."""
    done = job.completed + job.failed
    cursor = _seq_of(database, job, after) if after else done + 1 if newest_first else 0
    within_reach = results.c.seq.between(cursor - limit, cursor + limit)
    query = (
        _outputs().join_from(results, rows, _ROW_OF_RESULT).where(results.c.job == job.number, within_reach)
    )
    key, start, ready = (
        (-results.c.seq, -cursor, cursor - 1) if newest_first else (results.c.seq, cursor, done - cursor)
    )
    found: list[Output] = []
    size = 0
    for page in _pages(database, query, key, start):
        found += map(_output, page)
        if (size := size + _size(page)) > 8 * PAGE_BYTES:
            break
    return found, 0 < len(found) < ready  # a dry run counts rows, but has no results


def finished_lines(database: Database, job: Job, failed: bool | None = None) -> Iterator[bytes]:
    """The results that `job` counts, in input order. Later ones are left out, so that two passes agree."""
    query = select(results.c.line).where(results.c.job == job.number, _counted(job))
    if failed is not None:
        query = query.where(results.c.cause.is_not(None) if failed else results.c.cause.is_(None))
    for page in _pages(database, query, results.c.index):
        yield from (record[0] for record in page)


def with_rows(
    database: Database, job: Job, succeeded: bool = True, failed: bool = True, unfinished: bool = True
) -> Iterator[Output]:
    """Rows of the chosen outcomes, each with its result, in input order."""
    outcomes = [
        (succeeded, results.c.line.is_not(None) & results.c.cause.is_(None)),
        (failed, results.c.cause.is_not(None)),
        (unfinished, results.c.line.is_(None)),
    ]
    query = _outputs().join_from(rows, results, _ROW_OF_RESULT & _counted(job), isouter=True)
    query = query.where(rows.c.job == job.number, or_(*(outcome for wanted, outcome in outcomes if wanted)))
    for page in _pages(database, query, rows.c.index):
        yield from map(_output, page)


def _outputs() -> Select[Any, Any, Any, Any]:
    return select(rows.c.index, rows.c.line, rows.c.data, results.c.line.label("result"))


def _output(record: Any) -> Output:
    return Output(Row(*record[:3]), record[3])


def _counted(job: Job) -> ColumnElement[bool]:
    # Adding 0 keeps the planner off the index on `seq`, with which it would sort the whole job for each page.
    return results.c.seq + 0 <= job.completed + job.failed


def _pages(database: Database, query: Any, key: ColumnElement[int], after: int = -1) -> Iterator[list[Any]]:
    """Pages by key, each sized by the one before, and holds no connection in between."""
    limit = 16
    query = query.add_columns(key.label("page_key")).order_by(key)
    while True:
        with database.read() as connection:
            page = list(connection.execute(query.where(key > after).limit(limit)))
        yield page
        if len(page) < limit:
            return
        after = page[-1].page_key
        limit = max(1, min(MAX_PAGE_ROWS, 8 * limit, PAGE_BYTES * limit // _size(page)))


def _size(page: list[Any]) -> int:
    return 1 + sum(len(value) for record in page for value in record if isinstance(value, bytes))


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
