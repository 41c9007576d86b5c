"""Free the space of what is deleted or too old, in transactions small enough to delay nobody."""

from sqlalchemy import delete, func, select

from . import jobs, tables
from .columns import NOW
from .database import Database

PAGE_ROWS = 5000
_jobs = tables.jobs
_ORPHANED_CALL_SECONDS = 600  # after its end; only an API process that died leaves a call behind
_SILENT_WORKER_SECONDS = 3600


def retire(database: Database, retention_seconds: float | None) -> None:
    """Mark old jobs as deleted, and forget workers that are long gone."""
    with database.write() as connection:
        jobs.hide(connection, _jobs.c.synchronous, _jobs.c.ended_at < NOW - _ORPHANED_CALL_SECONDS)
        if retention_seconds is not None:
            old = select(_jobs.c.number).where(~_jobs.c.deleted, _jobs.c.ended_at < NOW - retention_seconds)
            jobs.hide(connection, _jobs.c.number.in_(old.limit(1000).correlate(None)))
        silent = tables.workers.c.expires_at < NOW - _SILENT_WORKER_SECONDS
        connection.execute(delete(tables.workers).where(silent))


def purge(database: Database) -> None:
    """Remove the jobs that are marked as deleted."""
    with database.read() as connection:
        numbers = connection.scalars(select(_jobs.c.number).where(_jobs.c.deleted)).all()
    for number in numbers:
        remove_rows(database, number)
        with database.write() as connection:
            connection.execute(delete(_jobs).where(_jobs.c.number == number))


def remove_rows(database: Database, job_number: int) -> None:
    """Remove a job's rows, with their candidates and results."""
    rows = tables.rows
    first = select(func.min(rows.c.index)).where(rows.c.job == job_number)
    while True:
        with database.read() as connection:
            start = connection.scalar(first)
        if start is None:
            return
        with database.write() as connection:
            for table in (tables.results, tables.candidates, rows):
                page = table.c.index.between(start, start + PAGE_ROWS)
                connection.execute(delete(table).where(table.c.job == job_number, page))


def remove_call(database: Database, job_number: int) -> None:
    """Remove a synchronous call at once. If it is still running, its shard goes too, which aborts it."""
    with database.write() as connection:
        connection.execute(delete(_jobs).where(_jobs.c.number == job_number))
        for table in (tables.results, tables.rows):
            connection.execute(delete(table).where(table.c.job == job_number))
