"""Writes a finalizing job's results to its `output_url`, one leased part at a time."""

import logging
from functools import partial

from ..exports.downloads import export_chunks
from ..exports.parts import part_ranges
from ..exports.reading import Results
from ..locations.parts import PartsFolder, claim_of
from ..locations.roots import Roots
from ..locations.urls import LocationError
from ..processes import logs
from ..protocol.errors import LineError, RequestError, printable
from ..settings import Settings
from ..store import parts
from ..store.database import UNAVAILABLE, Database
from ..store.job_records import Job
from ..store.parts import Task
from .leases import once_available, renewing

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 8


def write_next(settings: Settings, database: Database) -> bool:
    """Takes one task, if there is one."""
    if (claimed := parts.claim(database, settings.lease_seconds)) is None:
        return False
    job, task = claimed
    try:
        if task.attempts > MAX_ATTEMPTS:
            message = (
                f"a part was begun {MAX_ATTEMPTS} times and never ended; has the coordinator memory enough?"
            )
            raise LocationError(message, "coordinator_crashed")
        with renewing(partial(parts.renew, database, task), settings.lease_seconds):
            _do_task(settings, database, job, task)
    except LocationError as error:
        if error.passing and task.attempts < MAX_ATTEMPTS:
            log.warning("a part was not written; trying again", extra={"job": job.id, "code": error.code})
            seconds = settings.lease_seconds * min(2**task.attempts / 16, 4)
            parts.put_off(database, task, seconds, printable(error.message))
        else:
            _fail(database, job, task, error.message)
    except RequestError as error:
        _fail(database, job, task, error.message)
    except UNAVAILABLE:
        once_available(partial(parts.excuse, database, task), settings.lease_seconds)
        raise
    except Exception as error:  # trying again would only fail again
        log.error("writing a part failed", extra={"job": job.id, "error": logs.origin(error)})
        _fail(database, job, task, f"{type(error).__name__}; the coordinator's log has more")
    return True


def _do_task(settings: Settings, database: Database, job: Job, task: Task) -> None:
    assert job.terms.output_url is not None
    folder = PartsFolder(Roots(settings.storage_roots).locate(job.terms.output_url))
    if task.total is None:
        ranges = part_ranges(database, job, settings.part_bytes)
        folder.claim(claim := claim_of(job.id, ranges))
        parts.cut(database, task, ranges, claim)
        return
    folder.claim(task.claim)  # somebody may have emptied the folder since, and given it to another job
    if task.number < task.total:
        results = Results(database, job, settings, range(task.start, task.stop))
        folder.write(task.number, export_chunks(results, "parquet"))
        parts.written(database, task)
    else:
        folder.finish(task.total)
        if parts.end(database, task):
            log.info("parts written", extra={"job": job.id, "parts": task.total})


def _fail(database: Database, job: Job, task: Task, cause: str) -> None:
    remedy = f"The results are kept: `batchyard jobs results {job.id} -o FOLDER/` writes them"
    error = LineError("output_not_written", f"{printable(cause)}. {remedy}", param="output_url")
    if parts.end(database, task, error):
        log.error("the parts could not be written", extra={"job": job.id})
