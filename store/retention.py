"""Free the space of what is deleted or too old, in transactions small enough to delay nobody."""

from sqlalchemy import Table, delete, func, select

from . import bulk, images, jobs, sources, tables
from .columns import NOW
from .database import Database

_jobs = tables.jobs
_ORPHANED_CALL_SECONDS = 600  # after its end; only an API process that died leaves a call behind
_SILENT_WORKER_SECONDS = 3600


def retire(database: Database, retention_seconds: float | None) -> None:
    """Mark old jobs as deleted, and forget workers that are long gone."""
    with database.write() as connection:
        jobs.mark_deleted(connection, _jobs.c.hidden, _jobs.c.ended_at < NOW - _ORPHANED_CALL_SECONDS)
        if retention_seconds is not None:
            old = select(_jobs.c.number).where(~_jobs.c.deleted, _jobs.c.ended_at < NOW - retention_seconds)
            jobs.mark_deleted(connection, _jobs.c.number.in_(old.limit(1000).correlate(None)))
        silent = tables.workers.c.expires_at < NOW - _SILENT_WORKER_SECONDS
        connection.execute(delete(tables.workers).where(silent))


def purge(database: Database) -> None:
    """Remove the jobs that are marked as deleted, unless a retry has yet to copy their rows."""
    own = tables.sources.alias("own")
    copied = sources.awaiting(own.c.job == _jobs.c.number, tables.sources.c.copy_of == own.c.number)
    with database.read() as connection:
        numbers = connection.scalars(select(_jobs.c.number).where(_jobs.c.deleted, ~copied)).all()
    for number in numbers:
        remove_rows(database, number)
        with database.write() as connection:
            connection.execute(delete(_jobs).where(_jobs.c.number == number))


def remove_rows(database: Database, job_number: int) -> None:
    """Remove a job's rows, with their records, results and images."""
    _remove(database, tables.results, job_number)
    with database.read() as connection:
        every = sources.of_job(connection, job_number)
    for source in every:
        _remove(database, tables.records, source.number)
        _remove(database, tables.rows, source.number)
        images.release(database, source.number)


def _remove(database: Database, table: Table, group: int) -> None:
    group_column, place = table.primary_key.columns
    size = func.length(table.c.data) if "data" in table.c else table.c.size
    while True:
        with database.read() as connection:
            if (first := connection.scalar(select(func.min(place)).where(group_column == group))) is None:
                return
            near = (group_column == group, place.between(first, first + bulk.PAGE_ROWS - 1))
            sizes = connection.execute(select(place, size).where(*near).order_by(place)).all()
        for page in bulk.pages((at, size // 4) for at, size in sizes):  # freeing is quicker than reading
            with database.write() as connection:
                connection.execute(
                    delete(table).where(group_column == group, place.between(page[0], page[-1]))
                )


def remove_call(database: Database, job_number: int) -> None:
    """Remove a single request at once. If it is still running, its shard goes too, which aborts it."""
    own = select(tables.sources.c.number).where(tables.sources.c.job == job_number).scalar_subquery()
    removal = delete(tables.rows).where(tables.rows.c.source == own)
    with database.write() as connection:
        for source, gaps in connection.execute(removal.returning(*tables.rows.c["source", "gaps"])).all():
            while gaps and images.release_some(connection, source):
                pass
        connection.execute(delete(_jobs).where(_jobs.c.number == job_number))
        connection.execute(delete(tables.results).where(tables.results.c.job == job_number))
