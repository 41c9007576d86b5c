"""Makes a job of a request to /v1/jobs or /v1/batches, refusing what can be refused without its rows."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from ..protocol import strict_json
from ..protocol.bodies import ENDPOINT_KINDS, Endpoint, check_params
from ..protocol.errors import RequestError
from ..protocol.jobs import BatchRequest, JobRequest, Submission, window_seconds
from ..protocol.limits import past_limit
from ..protocol.lines import FileError, read_rows
from ..protocol.rows import read_object
from ..protocol.spec import ENDPOINTS, JobKind, JobSpec, format_of
from ..protocol.templates import check_template
from ..store import files, models
from ..store.jobs import Job, NewJob
from ..workers.addresses import check_url
from .dependencies import Service

ROWS_SEARCHED_FOR_MODEL = 1000


def submit_job(service: Service, owner: str, request: JobRequest, idempotency_key: str | None) -> Job:
    limit = service.settings.max_inline_rows
    if len(request.inputs or ()) > limit:
        message = past_limit("`inputs` has too many rows, so upload a file", "max_inline_rows", limit)
        raise RequestError(message, code="too_many_rows", param="inputs")
    spec = _job_spec(service, request)
    if request.input_file_id is not None:
        spec = _with_format(service, spec, _input_file(service, owner, request.input_file_id))
    new = _new_job(service, owner, request, spec, idempotency_key)
    new = replace(new, input_file_id=request.input_file_id, dry_run=request.dry_run)
    return service.intake.submit(new, [strict_json.dumps(row) for row in request.inputs or ()])


def submit_batch(service: Service, owner: str, request: BatchRequest, idempotency_key: str | None) -> Job:
    file = _input_file(service, owner, request.input_file_id)
    kind, model = ENDPOINT_KINDS[request.endpoint], _model_named_in(service, file)
    spec = JobSpec(kind, model, request.endpoint, endpoint_fixed=True, batch=True)
    new = _new_job(service, owner, request, spec, idempotency_key)
    return service.intake.submit(replace(new, input_file_id=file.id))


def _new_job(service: Service, owner: str, request: Submission, spec: JobSpec, key: str | None) -> NewJob:
    if request.webhook_url is not None:
        check_url(request.webhook_url, service.settings.webhook_allow)
    window = request.completion_window
    return NewJob(
        owner,
        replace(spec, refused_rows_in_output=service.settings.refused_rows_in_output),
        priority=request.priority,
        webhook_url=request.webhook_url,
        completion_window=window,
        window_seconds=window_seconds(window) if window else None,
        metadata=request.metadata,
        output_expires_seconds=request.output_expires_after.seconds if request.output_expires_after else None,
        idempotency_key=key or None,
        request_hash=_digest(request) if key else None,
    )


def _digest(request: Submission) -> str:
    return hashlib.sha256(json.dumps(request.model_dump(), sort_keys=True).encode()).hexdigest()


def _job_spec(service: Service, request: JobRequest) -> JobSpec:
    model = models.require(service.database, request.model)
    kind = request.kind or model.kind
    endpoint = _endpoint(kind, request.endpoint, has_chat_template=model.info.template_hash is not None)
    params = {name: value for name, value in request.params.items() if value is not None}
    reward_model = _take_reward_model(params) if kind == "best_of_n" else None
    check_params(endpoint, params, service.settings.max_n)
    if request.template is not None:
        check_template(request.template)
    if request.system is not None and endpoint in ("/v1/completions", "/v1/embeddings", "/v1/rerank"):
        raise RequestError(f"`system` needs a conversation, but {endpoint} takes plain text", param="system")
    return JobSpec(
        kind,
        model.name,
        endpoint,
        endpoint_fixed=request.endpoint is not None,
        params=params,
        reward_model=reward_model,
        input_column=request.input_column,
        template=request.template,
        system=request.system,
    )


def _endpoint(kind: JobKind, chosen: Endpoint | None, has_chat_template: bool) -> Endpoint:
    allowed = ENDPOINTS[kind]
    if chosen is None:
        return "/v1/completions" if "/v1/completions" in allowed and not has_chat_template else allowed[0]
    if chosen not in allowed:
        raise RequestError(f"a job of the kind {kind} takes {' or '.join(allowed)}", param="endpoint")
    return chosen


def _take_reward_model(params: dict[str, Any]) -> str:
    reward_model = params.pop("reward_model", None)
    if not isinstance(reward_model, str) or not reward_model:
        raise RequestError(
            "best_of_n needs the name of a `reward_model` in `params`", param="params.reward_model"
        )
    if "n" not in params:
        raise RequestError(
            "best_of_n needs `n`, the number of answers to sample, in `params`", param="params.n"
        )
    return reward_model


def _input_file(service: Service, owner: str, file_id: str) -> files.File:
    file = files.get(service.database, owner, file_id)
    if file.job_id is not None:
        raise RequestError(
            "this file holds a job's results; the input must be an upload", param="input_file_id"
        )
    return file


def _with_format(service: Service, spec: JobSpec, file: files.File) -> JobSpec:
    file_format = format_of(file.filename)
    if file_format != "parquet":
        return replace(spec, file_format=file_format)
    from ..protocol.parquet_input import read_column_types

    backwards = files.read_parts(service.database, file.id, file.parts or [], backwards=True)
    return replace(spec, file_format=file_format, column_types=read_column_types(backwards))


def _model_named_in(service: Service, file: files.File) -> str:
    """Empty if there is none. Planning then fails the batch, and says what is wrong with its lines."""
    rows = read_rows(files.read_chunks(service.database, file.id), service.settings)
    with suppress(FileError):
        for row in islice(rows, ROWS_SEARCHED_FOR_MODEL):
            with suppress(RequestError):
                match read_object(row, service.settings):
                    case {"body": {"model": str(model)}} if model:
                        return model
    return ""
