"""A stored job as clients see it."""

from collections.abc import Sequence

from ..engine.model_info import ModelInfo
from ..protocol.job_objects import (
    Estimate,
    InputTokensDetails,
    JobErrors,
    JobObject,
    JobUsage,
    OutputTokensDetails,
    Progress,
    Provenance,
    RequestCounts,
    StageObject,
)
from ..protocol.states import UNPLANNED, Status
from ..rows.spec import Stage
from ..store import models, parts, reports, shards
from ..store.database import Database
from ..store.job_records import Job, Tally
from ..store.models import Model
from ..translation.sampling import effective_defaults
from .estimates import estimate_of


def describe(database: Database, job: Job) -> JobObject:
    return describe_all(database, [job])[0]


def describe_all(database: Database, jobs: Sequence[Job]) -> list[JobObject]:
    served = [] if all(job.status.ended for job in jobs) else models.list_all(database)
    return [_describe(job, _progress(database, job, served), estimate_of(database, job)) for job in jobs]


def _progress(database: Database, job: Job, served: Sequence[Model]) -> Progress:
    rate = reports.rows_per_second(database, job)
    if job.status.ended or job.terms.dry_run:
        return Progress(rows_per_second=rate, seconds_left=None, notice=None)
    if job.status is Status.FINALIZING:
        with database.read() as connection:
            return Progress(rows_per_second=None, seconds_left=None, notice=parts.notice(connection, job))
    if notice := _obstacle(database, job, served):
        return Progress(rows_per_second=None, seconds_left=None, notice=notice)
    rows_left = job.total - job.completed - job.failed
    known = job.status not in UNPLANNED
    return Progress(
        rows_per_second=rate, seconds_left=rows_left / rate if rate and known else None, notice=None
    )


def _obstacle(database: Database, job: Job, served: Sequence[Model]) -> str | None:
    own = [model for model in served if model.name in job.provenance]
    for model in sorted(own, key=lambda model: not model.load_error):
        if model.load_error and not model.live_workers:
            return f"{model.name} could not be loaded: {model.load_error}. The job waits for another try."
        if not model.ready:
            return f"No worker is live for {model.name}. The job waits until one starts."
        longest, pinned = model.info.max_length, job.provenance[model.name]
        if (
            longest < pinned["max_length"]
            and shards.lengths_needed(database, job).get(model.name, 0) > longest
        ):
            return (
                f"Some rows need more than the {longest:,} tokens that {model.name}'s live workers hold. "
                f"They wait for one that holds more; the job began with {pinned['max_length']:,}."
            )
    if not own or any(model.live_workers for model in own):
        return None
    if loading := [model.name for model in own if model.loading_workers]:
        return f"A worker is loading {loading[0]}."
    return f"The job waits for a worker to load {' or '.join(model.name for model in own)}."


def _usage(tally: Tally) -> JobUsage:
    return JobUsage(
        input_tokens=tally.input_tokens,
        input_tokens_details=InputTokensDetails(cached_tokens=tally.cached_tokens),
        output_tokens=tally.output_tokens,
        output_tokens_details=OutputTokensDetails(reasoning_tokens=tally.reasoning_tokens),
        total_tokens=tally.input_tokens + tally.output_tokens,
    )


def _stage(job: Job, stage: Stage, tally: Tally) -> StageObject:
    counts = {name: getattr(tally, name) for name in ("records_in", "records_out", "dropped")}
    return StageObject(
        op=stage.op,
        model=stage.model or None,
        completed=tally.completed,
        failed=tally.failed,
        usage=_usage(tally),
        provenance=_provenance(job, stage.model),
        **{"fields": stage.fields, **counts} if job.spec.kind == "stages" else {},
    )


def _describe(job: Job, progress: Progress, estimate: Estimate | None) -> JobObject:
    spec, terms, times = job.spec, job.terms, job.times
    named_models = {stage.param: stage.model for stage in job.stages if stage.param}
    total = 0 if job.status in UNPLANNED else job.total  # or a client might take the rows so far for all

    def ended_as(status: Status) -> int | None:
        return whole_seconds(times.ended_at) if job.status is status else None

    return JobObject(
        id=job.id,
        kind=spec.kind,
        model=spec.model or None,
        endpoint=spec.endpoint,
        status=job.status,
        request_counts=RequestCounts(total=total, completed=job.completed, failed=job.failed),
        progress=progress,
        usage=_usage(Tally.of(job.tallies)),
        stages=[_stage(job, *pair) for pair in zip(job.stages, job.tallies, strict=True)],
        errors=JobErrors(data=list(job.errors)) if job.errors else None,
        warnings=list(job.warnings),
        input_file_id=terms.input_file_id or "",
        input_url=terms.input_url,
        output_url=terms.output_url,
        output_file_id=job.output_file_id,
        error_file_id=job.error_file_id,
        params=spec.params | named_models,
        input_column=spec.input_column,
        template=spec.template,
        system=spec.system,
        system_template=spec.system_template,
        image_column=spec.image_column,
        schema=spec.schema,
        labels=spec.labels,
        shape=spec.shape,
        output_column=spec.output_column,
        keep=spec.keep,
        response_columns=None if spec.response_columns is None else list(spec.response_columns),
        drop_last_answer=spec.drop_last_answer,
        column_names=spec.column_names,
        skip_lines=spec.skip_lines,
        sheet=spec.sheet,
        id_column=spec.id_column,
        limit=spec.limit,
        sample=spec.sample,
        estimate=estimate,
        reused=job.output.reused if job.output else 0,
        seed=job.seed,
        priority=terms.priority,
        dry_run=terms.dry_run,
        retry_of=terms.retry_of,
        webhook_url=terms.webhook_url,
        metadata=None if terms.metadata is None else dict(terms.metadata),
        provenance=_provenance(job, spec.model),
        reward_provenance=_provenance(job, named_models.get("reward_model")),
        completion_window=terms.completion_window or "none",
        created_at=int(times.created_at),
        in_progress_at=whole_seconds(times.planned_at),
        finalizing_at=whole_seconds(times.finalizing_at) or ended_as(Status.COMPLETED),
        cancelling_at=whole_seconds(times.cancelling_at),
        completed_at=ended_as(Status.COMPLETED),
        failed_at=ended_as(Status.FAILED),
        cancelled_at=ended_as(Status.CANCELLED),
        expired_at=ended_as(Status.EXPIRED),
        expires_at=whole_seconds(times.expires_at),
    )


def _provenance(job: Job, model: str | None) -> Provenance | None:
    if not model:
        return None
    info = job.provenance[model]
    defaults = effective_defaults(ModelInfo(**info)) if info["kind"] == "generation" else {}
    return Provenance(**info, model=model, defaults=defaults)


def whole_seconds(time: float | None) -> int | None:
    return None if time is None else int(time)
