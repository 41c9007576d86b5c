"""Checks, as each of a job's files is planned, that they make one table."""

from sqlalchemy import Connection

from ..exports.columns import types_of
from ..formats.errors import FileError
from ..protocol.errors import LineError, printable
from ..protocol.states import UNPLANNED, Status
from ..store import sources
from ..store.job_records import Job
from ..store.sources import Source
from .passes import InputRefused


def check_together(connection: Connection, job: Job, source: Source) -> None:
    """Each file is held against the first, which finds most clashes early. The last checks them all."""
    if source.name is None or job.status is Status.CANCELLED:
        return
    is_last = job.status not in UNPLANNED
    if is_last and not job.total and not job.terms.retry_of:
        raise InputRefused([LineError("empty_file", "none of the files has a row")])
    try:
        types_of(sources.columns_of(connection, job.number, None if is_last else [0, source.place]))
    except FileError as error:
        raise InputRefused([LineError(error.code, printable(error.message))]) from None
