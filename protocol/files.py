"""The requests and replies of /v1/files and /v1/uploads."""

from typing import Annotated, Literal

from pydantic import Field

from .bodies.fields import Fields
from .resources import ApiObject, Resource

MAX_LIFETIME_SECONDS = 10 * 365 * 86_400

UploadPurpose = Literal["batch", "user_data"]
Purpose = Literal[UploadPurpose, "batch_output"]
FileName = Annotated[str, Field(min_length=1, max_length=1000)]


class ExpiresAfter(Fields):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=1, le=MAX_LIFETIME_SECONDS)


class FileFields(Fields):
    """What comes with a file's bytes, in a form or when a multipart upload is opened."""

    filename: FileName
    purpose: UploadPurpose = "batch"
    expires_after: ExpiresAfter | None = None


class FileObject(Resource):
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: Purpose
    status: Literal["processed"] = "processed"


class DeletedFile(Resource):
    object: Literal["file"] = "file"
    deleted: bool = True


class UploadRequest(FileFields):
    bytes: int = Field(ge=0)
    mime_type: str = "application/jsonl"


class UploadCompletion(Fields):
    part_ids: list[str] = Field(max_length=20_000)
    md5: str | None = None


class UploadObject(Resource):
    object: Literal["upload"] = "upload"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["pending", "completed", "cancelled", "expired"]
    file: FileObject | None = None


class UploadPart(ApiObject):
    id: str
    object: Literal["upload.part"] = "upload.part"
    created_at: int
    upload_id: str
