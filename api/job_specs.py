"""What a request to /v1/jobs runs: its options, checked against its model and its endpoint."""

from typing import Any

from ..protocol.bodies import Endpoint, check_params
from ..protocol.bodies.decisions import DECISIONS
from ..protocol.errors import RequestError
from ..protocol.exports import OutputOptions
from ..protocol.jobs import FILE_OPTIONS, JobKind, JobRequest
from ..rows.spec import ENDPOINTS, JobSpec, Stage
from ..rows.templates import check_braces, check_template
from ..stages.making import stages_of
from ..stages.questions import check_decision_output
from ..stages.recipes import check_output, stages_for
from ..stages.typed_answers import check_schema
from ..store import models
from ..translation.decision_prompts import check_model
from ..translation.images import no_images
from .dependencies import Service
from .staging import served_models, staged_spec

_WITHOUT_TURNS = (DECISIONS, "/v1/embeddings", "/v1/rerank", "/v1/score")


def job_spec(service: Service, request: JobRequest) -> tuple[JobSpec, list[Stage]]:
    if written := stages_of(request, served_models(service.database) if request.image_column else None):
        return staged_spec(service.settings, service.database, request, written), written
    model = models.require(service.database, request.model or "")
    kind = request.kind or model.kind
    if request.endpoint == DECISIONS and model.kind != "generation":
        own = "; a classifier gives its own labels unasked" * (model.kind == "reward")
        message = f'"{model.name}" is served for {model.kind}, and decisions need a chat model{own}'
        raise RequestError(message, param="model")
    endpoint = _endpoint(kind, request.endpoint, has_chat_template=model.info.template_hash is not None)
    params = {name: value for name, value in request.params.items() if value is not None}
    stages = stages_for(kind, model.name, params)
    params = {name: value for name, value in params.items() if all(name != stage.param for stage in stages)}
    check_params(endpoint, params, service.settings.max_n)
    _check_options(request, model, kind, endpoint, params)
    spec = JobSpec(
        kind,
        model.name,
        endpoint,
        endpoint_fixed=request.endpoint is not None,
        params=params,
        input_column=request.input_column,
        template=request.template,
        system=request.system,
        system_template=request.system_template,
        image_column=request.image_column,
        takes_images=model.info.image_placeholder is not None,
        schema=request.schema,
        labels=request.labels,
        response_columns=request.response_columns,
        drop_last_answer=request.drop_last_answer,
        id_column=request.id_column,
        memo_file_id=request.memo_file_id,
        limit=request.limit,
        sample=request.sample,
        other_models=[other.name for other in models.list_all(service.database) if other.name != model.name],
        **request.model_dump(include={*FILE_OPTIONS, *OutputOptions.model_fields}, exclude_none=True),
    )
    return spec, stages


def _endpoint(kind: JobKind, chosen: Endpoint | None, has_chat_template: bool) -> Endpoint:
    allowed = ENDPOINTS[kind]
    if chosen is None:
        return "/v1/completions" if "/v1/completions" in allowed and not has_chat_template else allowed[0]
    if chosen not in allowed:
        raise RequestError(f"a job of the kind {kind} takes {' or '.join(allowed)}", param="endpoint")
    return chosen


def _check_options(
    request: JobRequest, model: models.Model, kind: JobKind, endpoint: Endpoint, params: dict[str, Any]
) -> None:
    check_output(kind, request)
    if endpoint == DECISIONS:
        check_model(model.name, model.info)
        check_decision_output(params, request)
    if request.template is not None:
        check_template(request.template, request.image_column)
    if request.image_column is not None and not model.info.image_placeholder:
        raise no_images(model.name)
    if request.image_column is not None and endpoint == "/v1/completions":
        raise RequestError(
            f"images need a conversation, but {endpoint} takes plain text", param="image_column"
        )
    if request.system_template is not None:
        check_braces(request.system_template, "system_template")
    for name in ("system", "system_template"):
        if getattr(request, name) is not None and endpoint in ("/v1/completions", *_WITHOUT_TURNS):
            raise RequestError(f"`{name}` needs a conversation, but {endpoint} takes plain text", param=name)
    if request.schema is not None:
        if endpoint in (*_WITHOUT_TURNS, "/v1/rewards"):
            purpose = "decisions" if endpoint == DECISIONS else kind
            raise RequestError(
                f"`schema` needs generated answers, and this job is for {purpose}", param="schema"
            )
        check_schema(request.schema, params)
    if request.response_columns is not None and endpoint != "/v1/rewards":
        message = (
            f"`response_columns` names the answers for /v1/rewards, but this job's rows go to {endpoint}"
        )
        raise RequestError(message, param="response_columns")
    if request.drop_last_answer is not None and endpoint in _WITHOUT_TURNS:
        message = f"`drop_last_answer` needs a conversation, but {endpoint} takes plain text"
        raise RequestError(message, param="drop_last_answer")
