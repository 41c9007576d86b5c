"""The stages of a new job or of a retry, checked against the served models."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from ..engine.model_info import ModelInfo
from ..protocol.errors import RequestError
from ..protocol.exports import OutputOptions
from ..protocol.jobs import FILE_OPTIONS, JobRequest, RetryRequest
from ..rows.lines import Row
from ..rows.parsing import parse_row
from ..rows.spec import JobSpec, Stage
from ..rows.templates import check_template
from ..settings import Settings
from ..stages.flows import Flow, blaming, checked_flow
from ..stages.inputs import InputCheck
from ..stages.making import as_stored, with_defaults, with_image_column
from ..stages.recipes import check_output
from ..store import models
from ..store.database import Database
from ..store.errors import NotFound
from ..store.job_records import Job

_OPTIONS = {"input_column", "template", "id_column", "memo_file_id", "limit", "sample"}


def staged_spec(
    settings: Settings, database: Database, request: JobRequest, stages: Sequence[Stage]
) -> JobSpec:
    flow = _checked(settings, database, stages)
    check_output("stages", request)
    flow.check_output(request)
    if request.template is not None:
        check_template(request.template)
    params = {name: value for name, value in request.params.items() if value is not None}
    seeds = [stage.fields["params"]["seed"] for stage in stages if "seed" in stage.fields.get("params", ())]
    return JobSpec(
        "stages",
        next((stage.model for stage in stages if stage.model), None) or _any_model(database),
        flow.endpoint,
        params=({"seed": seeds[0]} if seeds else {}) | params,
        image_column=request.image_column or ",".join(dict.fromkeys(flow.columns.images)) or None,
        reads=None if request.chunk else flow.reads,
        **request.model_dump(
            include={*_OPTIONS, *FILE_OPTIONS, *OutputOptions.model_fields}, exclude_none=True
        ),
    )


def check_inline(settings: Settings, spec: JobSpec, stages: Sequence[Stage], rows: Sequence[bytes]) -> None:
    """A file's rows are checked by their planner."""
    if spec.reads:
        check = InputCheck(Flow("stages", stages, {}))
        for row in takewhile(lambda _: not check.satisfied, rows):
            check.add(parse_row(Row(0, 0, row), spec, settings).cells)
        check.finish()


def restaged(
    settings: Settings, database: Database, job: Job, changes: RetryRequest
) -> tuple[JobSpec, Sequence[Stage]]:
    """A retry's. Its results must fit the job's columns, so that the two can be merged."""
    spec, stages = job.spec, job.stages
    if changes.template is not None or changes.input_column is not None:
        if spec.reads is not None:
            name = "input_column" if changes.template is None else "template"
            raise RequestError(
                f"the job has stages, so give changed `stages` in place of `{name}`", param=name
            )
        if changes.template is not None:
            check_template(changes.template)
        spec = replace(spec, template=changes.template, input_column=changes.input_column)
    if changes.stages is not None:
        given = with_image_column(as_stored(changes.stages), spec.image_column, served_models(database))
        stages = with_defaults(given, spec.params)
    stages = with_defaults(stages, changes.params, win=True)
    if stages == job.stages and "seed" not in changes.params:
        return spec, stages
    flow, before = _checked(settings, database, stages), Flow.of("stages", job.stages, job.provenance)
    if _outline(flow) != _outline(before):
        message = "a retry's stages must add the same columns as its job's, with the same types"
        raise RequestError(message, param="stages")
    params = {name: value for name, value in (spec.params | changes.params).items() if value is not None}
    model = next((stage.model for stage in stages if stage.model), spec.model)
    reads = spec.reads if changes.stages is None else flow.reads
    return replace(spec, model=model, endpoint=flow.endpoint, params=params, reads=reads), stages


def _outline(flow: Flow) -> dict[str, object]:
    columns = flow.columns
    return {
        name: (column.type, column.shape)
        for name, column in columns.added.items()
        if column.holds != "finish_reason" or name in columns.read_later
    }


def served_models(database: Database) -> dict[str, ModelInfo]:
    return {model.name: model.info for model in models.list_all(database)}


def _checked(settings: Settings, database: Database, stages: Sequence[Stage]) -> Flow:
    served = served_models(database)
    for place, stage in enumerate(stages):
        if stage.model and stage.model not in served:
            with blaming(place, stage):
                try:
                    served[stage.model] = models.require(database, stage.model).info
                except NotFound as error:
                    raise RequestError(
                        error.message, status_code=404, code=error.code, param="model"
                    ) from None
    return checked_flow(stages, served, settings)


def _any_model(database: Database) -> str:
    """Stages that name no model still need a worker to run in."""
    if not (served := models.list_all(database)):
        raise RequestError("stages run in workers, and no worker has registered yet", param="stages")
    return max(served, key=lambda model: (model.live_workers, model.ready)).name
