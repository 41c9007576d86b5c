"""A job's input rows, kept as they came until the job is deleted."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, exists, insert, literal, select

from ..rows.lines import Row
from . import bulk
from .database import Database
from .jobs import Job
from .tables import results, rows

PAGE_ROWS = 1000


def add(connection: Connection, job: Job, new: Sequence[Row]) -> None:
    """Rows that are there already stay, so a plan can be repeated."""
    if new:
        columns = {name: [getattr(row, name) for row in new] for name in ("index", "line", "data")}
        bulk.add(connection, rows, job.number, columns, skip_taken=True)


def fetch(connection: Connection, job: int, indices: Sequence[int]) -> dict[int, Row]:
    found = bulk.fetch(connection, rows, job, indices).values()
    return {index: Row(index, line, data) for _, index, line, data in found}


def copy_unanswered(connection: Connection, source: Job, target: Job) -> None:
    """Give `target` the failed and unfinished rows of `source`, under the same indices."""
    succeeded = exists().where(
        results.c.job == rows.c.job, results.c.index == rows.c.index, results.c.cause.is_(None)
    )
    wanted = select(literal(target.number), rows.c.index, rows.c.line, rows.c.data)
    connection.execute(
        insert(rows).from_select(rows.columns.keys(), wanted.where(rows.c.job == source.number, ~succeeded))
    )


def stream(database: Database, job: Job) -> Iterator[Row]:
    """In input order, a page at a time."""
    query = select(rows.c.index, rows.c.line, rows.c.data).where(rows.c.job == job.number)
    last = -1
    while True:
        with database.read() as connection:
            page = connection.execute(
                query.where(rows.c.index > last).order_by(rows.c.index).limit(PAGE_ROWS)
            ).all()
        if not page:
            return
        yield from (Row(*record) for record in page)
        last = page[-1][0]
