"""Makes a job of a request to /v1/jobs or /v1/batches, refusing what can be refused without its rows."""

import hashlib
import json
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from ..coordinator.memos import heading_of
from ..formats.errors import FileError, line_too_long
from ..formats.reading import read_rows
from ..locations.addresses import check_url
from ..protocol import strict_json
from ..protocol.bodies import ENDPOINT_KINDS
from ..protocol.errors import RequestError
from ..protocol.jobs import BatchRequest, JobRequest, Submission, window_seconds
from ..protocol.limits import past_limit
from ..protocol.warnings import JobWarning
from ..rows.ids import IdCheck
from ..rows.lines import Row
from ..rows.memos import Heading
from ..rows.spec import JobSpec, format_of
from ..rows.values import read_object
from ..stages.questions import spelled_out
from ..stages.recipes import stages_for
from ..store import files, jobs, models
from ..store.job_records import Job, Terms
from ..store.jobs import NewJob
from ..store.sources import NewSource
from .dependencies import Service
from .intake import tier_of
from .job_specs import job_spec
from .staging import check_inline
from .urls import check_folder, sources_at

ROWS_SEARCHED_FOR_MODEL = 1000
_FIRST_FIELDS = (
    "webhook_url", "completion_window", "metadata", "output_expires_after", "kind", "inputs", "input_file_id",
    "endpoint", "input_column", "template", "system",
)  # fmt: skip


def submit(
    service: Service,
    owner: str,
    request: JobRequest | BatchRequest,
    idempotency_key: str | None,
    outranks: bool = False,
) -> Job:
    key, request_hash = (idempotency_key, _digest(request)) if idempotency_key else (None, None)
    if key:  # asked first, because a repeat must succeed even if its file has been deleted since
        with service.database.read() as connection:
            if earlier := jobs.repeated(connection, owner, key, request_hash):
                return earlier
    new, rows = new_job(service, owner, request, outranks)
    return service.intake.submit(replace(new, idempotency_key=key, request_hash=request_hash), rows)


def new_job(
    service: Service, owner: str, request: JobRequest | BatchRequest, outranks: bool = False
) -> tuple[NewJob, list[bytes]]:
    """With its inline rows. Nothing is stored yet."""
    if request.webhook_url is not None:
        check_url(request.webhook_url, service.settings.webhook_allow)
    urls: dict[str, Any] = {}
    warnings: list[JobWarning] = []
    if isinstance(request, BatchRequest):
        file = _input_file(service, owner, request.input_file_id)
        spec, rows = _batch_spec(service, request, file), []
        stages, sources = stages_for(spec.kind, spec.model, {}), [NewSource(file.filename, file.id)]
    else:
        sources, warnings = sources_of(service, owner, request)
        (spec, stages), rows = job_spec(service, spelled_out(request)), inline_rows(service, request)
        check_inline(service.settings, spec, stages, rows)
        urls = request.model_dump(include={"input_url", "output_url"})
        if request.output_url is not None:
            check_folder(service.settings, request.output_url)
    window, output_lifetime = request.completion_window, request.output_expires_after
    terms = Terms(
        priority=request.priority,
        tier=tier_of(request.priority, outranks),
        dry_run=isinstance(request, JobRequest) and request.dry_run,
        input_file_id=request.input_file_id,
        webhook_url=request.webhook_url,
        completion_window=window,
        metadata=request.metadata,
        output_expires_seconds=output_lifetime.seconds if output_lifetime else None,
        **urls,
    )
    spec = replace(spec, refused_rows_in_output=service.settings.refused_rows_in_output)
    new = NewJob(owner, spec, stages, terms, sources, window_seconds(window) if window else None)
    if spec.memo_file_id is not None:
        new = _following_memo(service, new, spec.memo_file_id)
    return replace(new, warnings=warnings), rows


def sources_of(service: Service, owner: str, request: JobRequest) -> tuple[list[NewSource], list[JobWarning]]:
    if request.input_url is not None:
        return sources_at(service.settings, request.input_url)
    file_ids = request.input_file_ids or ([] if request.input_file_id is None else [request.input_file_id])
    uploads = [_input_file(service, owner, file_id) for file_id in file_ids]
    return [_source(service, file, several=len(uploads) > 1) for file in uploads], []


def _digest(request: Submission) -> str:
    """Any but the first fields counts only if it is set, so that a new one changes no stored digest."""
    fields = {name: value for name, value in request if name in _FIRST_FIELDS or value is not None}
    return hashlib.sha256(json.dumps(fields, sort_keys=True, default=dict).encode()).hexdigest()


def inline_rows(service: Service, request: JobRequest) -> list[bytes]:
    inputs, limit = request.inputs or [], service.settings.max_inline_rows
    if len(inputs) > limit:
        message = past_limit("`inputs` has too many rows, so upload a file", "max_inline_rows", limit)
        raise RequestError(message, code="too_many_rows", param="inputs")
    rows = [strict_json.dumps(row) for row in inputs]
    for line, row in enumerate(rows, 1):
        if len(row) > service.settings.max_line_bytes:
            raise RequestError(
                line_too_long(line, service.settings).message, code="line_too_long", param="inputs"
            )
    if request.id_column is not None:
        with closing(IdCheck(request.id_column, service.settings)) as ids:
            for index, row in enumerate(rows):
                ids.add(Row(index, index + 1, row))
    return rows


def _following_memo(service: Service, new: NewJob, file_id: str) -> NewJob:
    """With the memo's seed, unless it has its own. Refused if it would answer a request in another way."""
    file = files.get(service.database, new.owner, file_id)
    try:
        earlier = heading_of(service.settings, service.database, file.id)
    except FileError as error:
        raise RequestError(error.message, code=error.code, param="memo_file_id") from None
    served = {
        name: models.require(service.database, name).info for each in new.stages if (name := each.model)
    }
    seed = jobs.seed_of(replace(new, seed=earlier.seed))
    if difference := earlier.difference(Heading.of(new.spec, new.stages, served, seed)):
        raise RequestError(difference, code="memo_differs", param="memo_file_id")
    return replace(new, seed=seed)


def _batch_spec(service: Service, request: BatchRequest, file: files.File) -> JobSpec:
    kind, model = ENDPOINT_KINDS[request.endpoint], _model_named_in(service, file)
    # distilabel reads only the output file, pairs its lines with the prompts in order, and fails on an error.
    by_distilabel = (request.metadata or {}).get("description") == "distilabel"
    as_empty = by_distilabel and request.endpoint == "/v1/chat/completions"
    return JobSpec(
        kind, model, request.endpoint, endpoint_fixed=True, batch=True, refused_rows_as_empty=as_empty
    )


def _input_file(service: Service, owner: str, file_id: str) -> files.File:
    file = files.get(service.database, owner, file_id)
    if file.job_id is not None:
        raise RequestError(
            "this file holds a job's results; the input must be an upload", param="input_file_id"
        )
    return file


def _source(service: Service, file: files.File, several: bool) -> NewSource:
    if several and not file.size:  # an empty shard, whatever its name
        return NewSource(file.filename, file.id)
    if file.filename.lower().endswith(".parquet"):
        from ..formats.parquet_input import check_footer

        try:
            check_footer(files.read_parts(service.database, file.id, file.parts or [], backwards=True))
        except RequestError as error:
            if not several:
                raise
            raise RequestError(f"{file.filename}: {error.message}", param="input_file_ids") from None
    return NewSource(file.filename, file.id, format_of(file.filename))


def _model_named_in(service: Service, file: files.File) -> str:
    """Empty if there is none. Planning then fails the batch, and says what is wrong with its lines."""
    rows = read_rows(files.read_chunks(service.database, file.id), service.settings)
    with suppress(FileError):
        for row in islice(rows, ROWS_SEARCHED_FOR_MODEL):
            with suppress(RequestError):
                match read_object(row, None, service.settings)[0]:
                    case {"body": {"model": str(model)}} if model:
                        return model
    return ""
