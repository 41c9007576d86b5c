"""A stored job as clients see it."""

from collections.abc import Sequence

from ..engine.model_info import ModelInfo
from ..protocol.jobs import (
    InputTokensDetails,
    JobErrors,
    JobObject,
    JobUsage,
    OutputTokensDetails,
    Progress,
    Provenance,
    RequestCounts,
)
from ..protocol.states import Status
from ..store import models, reports
from ..store.database import Database
from ..store.jobs import Job
from ..translation.sampling import effective_defaults


def describe(database: Database, job: Job) -> JobObject:
    return describe_all(database, [job])[0]


def describe_all(database: Database, jobs: Sequence[Job]) -> list[JobObject]:
    served = [] if all(job.status.ended for job in jobs) else models.list_all(database)
    idle = {model.name for model in served if not model.live_workers}
    return [_describe(job, _progress(database, job, idle)) for job in jobs]


def _progress(database: Database, job: Job, idle_models: set[str]) -> Progress:
    rate = reports.rows_per_second(database, job)
    if job.status.ended or job.dry_run:
        return Progress(rows_per_second=rate, seconds_left=None, notice=None)
    for model in (job.model, job.reward_model):
        if model in idle_models:
            notice = f"No worker is live for {model}. The job waits until one starts."
            return Progress(rows_per_second=None, seconds_left=None, notice=notice)
    rows_left = job.total - job.completed - job.failed
    return Progress(rows_per_second=rate, seconds_left=rows_left / rate if rate else None, notice=None)


def _describe(job: Job, progress: Progress) -> JobObject:
    spec = job.spec

    def ended_as(status: Status) -> int | None:
        return whole_seconds(job.ended_at) if job.status is status else None

    return JobObject(
        id=job.id,
        kind=spec.kind,
        model=job.model or None,
        endpoint=spec.endpoint,
        status=job.status,
        request_counts=RequestCounts(total=job.total, completed=job.completed, failed=job.failed),
        progress=progress,
        usage=JobUsage(
            input_tokens=job.input_tokens,
            input_tokens_details=InputTokensDetails(cached_tokens=job.cached_tokens),
            output_tokens=job.output_tokens,
            output_tokens_details=OutputTokensDetails(reasoning_tokens=job.reasoning_tokens),
            total_tokens=job.input_tokens + job.output_tokens,
        ),
        errors=JobErrors(data=list(job.errors)) if job.errors else None,
        warnings=list(job.warnings),
        input_file_id=job.input_file_id or "",
        output_file_id=job.output_file_id,
        error_file_id=job.error_file_id,
        params=spec.params | ({"reward_model": spec.reward_model} if spec.reward_model else {}),
        input_column=spec.input_column,
        template=spec.template,
        system=spec.system,
        response_columns=None if spec.response_columns is None else list(spec.response_columns),
        drop_last_answer=spec.drop_last_answer,
        column_names=spec.column_names,
        skip_lines=spec.skip_lines,
        sheet=spec.sheet,
        seed=job.seed,
        priority=job.priority,
        dry_run=job.dry_run,
        retry_of=job.retry_of,
        webhook_url=job.webhook_url,
        metadata=None if job.metadata is None else dict(job.metadata),
        provenance=_provenance(job, job.model),
        reward_provenance=_provenance(job, job.reward_model),
        completion_window=job.completion_window or "none",
        created_at=int(job.created_at),
        in_progress_at=whole_seconds(job.planned_at),
        finalizing_at=ended_as(Status.COMPLETED),
        cancelling_at=whole_seconds(job.cancelling_at),
        completed_at=ended_as(Status.COMPLETED),
        failed_at=ended_as(Status.FAILED),
        cancelled_at=ended_as(Status.CANCELLED),
        expired_at=ended_as(Status.EXPIRED),
        expires_at=whole_seconds(job.expires_at),
    )


def _provenance(job: Job, model: str | None) -> Provenance | None:
    if not model:
        return None
    info = job.provenance[model]
    defaults = effective_defaults(ModelInfo(**info)) if info["kind"] == "generation" else {}
    return Provenance(**info, model=model, defaults=defaults)


def whole_seconds(time: float | None) -> int | None:
    return None if time is None else int(time)
