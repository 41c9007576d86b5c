"""/v1/files and /v1/uploads. Forms are read in the handlers, once the guard has let the request in."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile

from ..exports.lines import file_lines
from ..exports.reading import Results
from ..formats.jsonl_output import jsonl_chunks
from ..protocol.errors import RequestError
from ..protocol.files import (
    DeletedFile,
    FileFields,
    FileObject,
    UploadCompletion,
    UploadObject,
    UploadPart,
    UploadRequest,
)
from ..protocol.ids import created_at
from ..protocol.resources import Page
from ..store import files, jobs, uploads
from .body_limits import too_large
from .dependencies import After, Db, Owner, Service, ThisService
from .job_view import whole_seconds

router = APIRouter(prefix="/v1", tags=["files"])

MAX_FORM_FIELDS = 8


def _form_schema(file_field: str, others: dict[str, Any]) -> dict[str, Any]:
    properties = {file_field: {"type": "string", "format": "binary"}, **others}
    schema = {"type": "object", "properties": properties, "required": [file_field]}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


_FILE_FIELDS = {
    "purpose": {"enum": ["batch", "user_data"], "type": "string"},
    "expires_after[anchor]": {"enum": ["created_at"], "type": "string"},
    "expires_after[seconds]": {"type": "integer", "minimum": 1},
}


@router.post("/files", openapi_extra=_form_schema("file", _FILE_FIELDS))
async def create_file(request: Request, service: ThisService, owner: Owner) -> FileObject:
    """JSONL, perhaps .gz or .zst. For /v1/jobs also JSON, xlsx, Parquet, Arrow, or a .csv or .tsv file."""
    async with request.form(max_files=1, max_fields=MAX_FORM_FIELDS) as form:
        content = _content(form, "file")
        if (content.size or 0) > service.settings.max_file_bytes:
            raise too_large("the file", "max_file_bytes", service.settings.max_file_bytes)
        new = _new_file(_file_fields(form, content.filename or "upload"))
        file = await run_in_threadpool(files.save, service.database, owner, new, content.file)
    return _describe(service, file)


@router.get("/files")
def list_files(
    service: ThisService,
    owner: Owner,
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> Page[FileObject]:
    found = files.list_page(service.database, owner, purpose, after, limit + 1, ascending=order == "asc")
    return Page[FileObject].of([_describe(service, file) for file in found], limit)


@router.get("/files/{file_id}")
def get_file(file_id: str, service: ThisService, owner: Owner) -> FileObject:
    return _describe(service, files.get(service.database, owner, file_id))


@router.get(
    "/files/{file_id}/content",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def get_file_content(file_id: str, service: ThisService, owner: Owner) -> StreamingResponse:
    chunks = _read(service, files.get(service.database, owner, file_id))
    headers = {"X-Content-Type-Options": "nosniff"}
    return StreamingResponse(chunks, media_type="application/octet-stream", headers=headers)


@router.delete("/files/{file_id}")
def delete_file(file_id: str, database: Db, owner: Owner) -> DeletedFile:
    """Jobs that were made from the file go on. Deleting an output file leaves the job's results."""
    files.remove(database, owner, file_id)
    return DeletedFile(id=file_id)


@router.post("/uploads")
def create_upload(request: UploadRequest, service: ThisService, owner: Owner) -> UploadObject:
    if request.bytes > service.settings.max_file_bytes:
        raise too_large("the file", "max_file_bytes", service.settings.max_file_bytes)
    return _describe_upload(uploads.create(service.database, owner, _new_file(request), request.bytes))


@router.get("/uploads/{upload_id}")
def get_upload(upload_id: str, service: ThisService, owner: Owner) -> UploadObject:
    """A completed one has its `file`, for a client that missed the reply to `complete`."""
    upload = uploads.get(service.database, owner, upload_id)
    file = files.get(service.database, owner, upload.file_id) if upload.status == "completed" else None
    return _describe_upload(upload, _describe(service, file) if file else None)


@router.post("/uploads/{upload_id}/parts", openapi_extra=_form_schema("data", {}))
async def add_upload_part(upload_id: str, request: Request, database: Db, owner: Owner) -> UploadPart:
    upload = await run_in_threadpool(uploads.get_pending, database, owner, upload_id)
    async with request.form(max_files=1, max_fields=MAX_FORM_FIELDS) as form:
        content = _content(form, "data")
        if (content.size or 0) > upload.size:
            raise RequestError(f"the part is larger than the upload's {upload.size:,} bytes", param="data")
        part_id = await run_in_threadpool(uploads.add_part, database, upload, content.file)
    return UploadPart(id=part_id, created_at=created_at(part_id), upload_id=upload.id)


@router.post("/uploads/{upload_id}/complete")
def complete_upload(
    upload_id: str, request: UploadCompletion, service: ThisService, owner: Owner
) -> UploadObject:
    """The file is the parts in the order of `part_ids`. A part may end in the middle of a line."""
    upload = uploads.get_pending(service.database, owner, upload_id)
    upload, file = uploads.complete(service.database, upload, request.part_ids, request.md5)
    return _describe_upload(upload, _describe(service, file))


@router.post("/uploads/{upload_id}/cancel")
def cancel_upload(upload_id: str, database: Db, owner: Owner) -> UploadObject:
    return _describe_upload(uploads.cancel(database, uploads.get_pending(database, owner, upload_id)))


def _content(form: FormData, name: str) -> UploadFile:
    content = form.get(name)
    if not isinstance(content, UploadFile):
        message = f"send a multipart form with a file in `{name}`, as `curl -F {name}=@rows.jsonl` does"
        raise RequestError(message, code="missing_required_parameter", param=name)
    return content


def _new_file(fields: FileFields) -> files.NewFile:
    lifetime_seconds = fields.expires_after.seconds if fields.expires_after else None
    return files.NewFile(fields.filename, fields.purpose, lifetime_seconds)


def _file_fields(form: FormData, filename: str) -> FileFields:
    fields: dict[str, Any] = {name: value for name, value in form.items() if name != "file"}
    expiry = {
        key: fields.pop(name) for key in ("anchor", "seconds") if (name := f"expires_after[{key}]") in fields
    }
    try:
        return FileFields.model_validate({"filename": filename, "expires_after": expiry or None, **fields})
    except ValidationError as error:
        raise RequestError.from_pydantic(error.errors()) from None


def _read(service: Service, file: files.File) -> Iterator[bytes]:
    if file.job_id is None:
        return files.read_chunks(service.database, file.id)
    job = jobs.get(service.database, file.owner, file.job_id)
    results = Results(service.database, job, service.settings)
    return jsonl_chunks(file_lines(results, file.id, service.settings.max_n))


def _describe(service: Service, file: files.File) -> FileObject:
    size = file.size
    if size is None:  # measured when somebody first asks, which most clients never do
        size = sum(map(len, _read(service, file)))
        files.set_size(service.database, file.id, size)
    return FileObject(
        id=file.id,
        bytes=size,
        created_at=int(file.created_at),
        expires_at=whole_seconds(file.expires_at),
        filename=file.filename,
        purpose=file.purpose,
    )


def _describe_upload(upload: uploads.Upload, file: FileObject | None = None) -> UploadObject:
    return UploadObject(
        id=upload.id,
        bytes=upload.size,
        created_at=int(upload.created_at),
        expires_at=int(upload.expires_at),
        filename=upload.filename,
        purpose=upload.purpose,
        status=upload.status,
        file=file,
    )
