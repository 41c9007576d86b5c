"""/v1/jobs, and /v1/batches, which is OpenAI's name for the same things."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query
from pydantic import Field

from ..protocol.job_objects import DeletedJob, ErrorGroup, ErrorGroups, JobObject, ThroughputPoint
from ..protocol.jobs import BatchRequest, JobFilter, JobRequest, RetryRequest
from ..protocol.resources import Page, WholeList
from ..store import jobs, reports
from ..store.job_records import Job
from .dependencies import After, Db, Limit, Outranks, Owner, ThisService
from .job_view import describe, describe_all
from .submission import submit

router = APIRouter(prefix="/v1", tags=["jobs"])

IdempotencyKey = Annotated[
    str | None,
    Header(max_length=255, description="Repeating a request with the same key returns the same job."),
]


class JobQuery(JobFilter):
    has_failures: bool = Field(False, description="Only jobs that failed, or that have failed rows.")
    after: After = None
    limit: Limit = 20


def _own_job(job_id: str, database: Db, owner: Owner) -> Job:
    return jobs.get(database, owner, job_id)


OwnJob = Annotated[Job, Depends(_own_job)]


@router.post("/jobs", status_code=202)
def create_job(
    request: JobRequest,
    service: ThisService,
    owner: Owner,
    outranks: Outranks,
    idempotency_key: IdempotencyKey = None,
) -> JobObject:
    return describe(service.database, submit(service, owner, request, idempotency_key, outranks))


@router.post("/batches")
def create_batch(
    request: BatchRequest,
    service: ThisService,
    owner: Owner,
    outranks: Outranks,
    idempotency_key: IdempotencyKey = None,
) -> JobObject:
    return describe(service.database, submit(service, owner, request, idempotency_key, outranks))


@router.get("/jobs")
@router.get("/batches", name="list_batches")
def list_jobs(database: Db, owner: Owner, query: Annotated[JobQuery, Query()]) -> Page[JobObject]:
    """Newest first."""
    only = query.model_dump(exclude={"after", "limit"})
    found = reports.list_jobs(database, owner, query.after, query.limit + 1, **only)
    return Page[JobObject].of(describe_all(database, found), query.limit)


@router.get("/jobs/{job_id}")
@router.get("/batches/{job_id}", name="get_batch")
def get_job(job: OwnJob, database: Db) -> JobObject:
    return describe(database, job)


@router.post("/jobs/{job_id}/cancel")
@router.post("/batches/{job_id}/cancel", name="cancel_batch")
def cancel_job(job_id: str, database: Db, owner: Owner) -> JobObject:
    """Rows that are finished stay finished."""
    return describe(database, jobs.cancel(database, owner, job_id))


@router.post("/jobs/{job_id}/retry", status_code=202)
def retry_job(
    job_id: str,
    service: ThisService,
    owner: Owner,
    outranks: Outranks,
    changes: RetryRequest | None = None,
    idempotency_key: IdempotencyKey = None,
) -> JobObject:
    """Makes a new job of the failed and unfinished rows, which keep their indices and seeds."""
    return describe(
        service.database, service.intake.retry(owner, job_id, outranks, idempotency_key or None, changes)
    )


@router.delete("/jobs/{job_id}")
def delete_job(job_id: str, database: Db, owner: Owner) -> DeletedJob:
    """Deletes an ended job with its rows, results and output files."""
    jobs.delete(database, owner, job_id)
    return DeletedJob(id=job_id)


@router.get("/jobs/{job_id}/errors")
def list_error_groups(job: OwnJob, database: Db) -> ErrorGroups:
    """Failed rows by cause, the commonest first."""
    causes = reports.causes_of(database, job)
    groups = [ErrorGroup(**asdict(group)) for group in causes.commonest]
    return ErrorGroups(data=groups, other_causes=causes.others)


@router.get("/jobs/{job_id}/throughput")
def get_throughput(job: OwnJob, database: Db) -> WholeList[ThroughputPoint]:
    points = reports.throughput(database, job)
    return WholeList[ThroughputPoint](data=[ThroughputPoint(**asdict(point)) for point in points])
