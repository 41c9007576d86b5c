"""Which jobs can be retried, and what a retry runs, given what its request changes."""

from collections.abc import Sequence
from dataclasses import replace

from ..protocol.bodies import check_params, with_params
from ..protocol.errors import RequestError
from ..protocol.jobs import RetryRequest
from ..protocol.states import Status
from ..rows.spec import JobSpec, Stage
from ..rows.templates import check_template
from ..stages.recipes import stages_for
from ..stages.typed_answers import check_schema
from ..store.job_records import Job


def changed(job: Job, changes: RetryRequest, max_n: int) -> tuple[JobSpec, Sequence[Stage]]:
    spec, stages = job.spec, job.stages
    if changes.stages is not None:
        raise RequestError("the job had no `stages`, so its retry takes none", param="stages")
    if changes.template is not None or changes.input_column is not None:
        if spec.batch:
            name = "input_column" if changes.template is None else "template"
            raise RequestError(f"a batch's rows are whole requests, so `{name}` does not apply", param=name)
        if changes.template is not None:
            check_template(changes.template, spec.image_column)
        spec = replace(spec, template=changes.template, input_column=changes.input_column)
    if changes.params:
        models = {stage.param: stage.model for stage in stages if stage.param}
        kept = {name: value for name, value in (spec.params | models).items() if name not in changes.params}
        params = with_params(changes.params, kept)
        if "seed" in kept:
            params["seed"] = kept["seed"]
        stages = stages_for(spec.kind, spec.model, params)
        params = {name: value for name, value in params.items() if name not in models}
        check_params(spec.endpoint, params, max_n)
        if spec.schema is not None:
            check_schema(spec.schema, params)
        spec = replace(spec, params=params)
    return spec, stages


def check_retry(job: Job) -> None:
    if obstacle := _obstacle_to_retry(job):
        raise RequestError(f"{job.id} {obstacle}", code="nothing_to_retry")


def _obstacle_to_retry(job: Job) -> str | None:
    if not job.status.ended:
        return f"is {job.status}; wait for its end, or cancel it"
    if job.terms.dry_run:
        return "was a dry run; submit it again without dry_run"
    interrupted = job.total and all(error.code == "coordinator_crashed" for error in job.errors or ())
    if job.refused and not interrupted:  # with results, it is worth going on from them
        return "failed, since its input was refused; mend that and submit it again"
    done = (job.status is Status.COMPLETED or job.times.finalizing_at is not None) and not job.failed
    return "has no failed or unfinished row" if done else None
