"""Multipart uploads. Parts are written straight into the file's chunks; completing one only orders them."""

import hashlib
from dataclasses import dataclass, replace
from typing import IO, Literal

from sqlalchemy import Connection, delete, func, insert, select, update

from ..protocol.ids import new_id
from . import files
from .columns import NOW
from .database import Database
from .errors import Conflict, Invalid, NotFound
from .tables import file_chunks, uploads
from .tables import files as file_table

UploadStatus = Literal["pending", "completed", "cancelled"]


@dataclass(frozen=True, slots=True)
class Upload:
    id: str
    file_id: str
    status: UploadStatus
    size: int
    created_at: float
    expires_at: float
    filename: str
    purpose: str


def create(database: Database, owner: str, new: files.NewFile, size: int) -> Upload:
    upload_id = new_id("upload_")
    with database.write() as connection:
        file_id = files.begin(connection, owner, new)
        values = {"size": size, "status": "pending", "expires_at": NOW + files.UPLOAD_SECONDS}
        connection.execute(insert(uploads).values(id=upload_id, owner=owner, file_id=file_id, **values))
    return get_pending(database, owner, upload_id)


def get_pending(database: Database, owner: str, upload_id: str) -> Upload:
    if (upload := get(database, owner, upload_id)).status != "pending":
        raise Conflict(f"the upload is already {upload.status}", code="upload_not_pending")
    return upload


def get(database: Database, owner: str, upload_id: str) -> Upload:
    query = (
        select(*uploads.c["id", "file_id", "status", "size", "created_at", "expires_at"])
        .add_columns(file_table.c.filename, file_table.c.purpose)
        .join(file_table)
        .where(uploads.c.id == upload_id, uploads.c.owner == owner, uploads.c.expires_at > NOW)
    )
    with database.read() as connection:
        row = connection.execute(query).first()
    if row is None:
        message = f"there is no upload {upload_id!r}, or it has expired"
        raise NotFound(message, code="upload_not_found")
    return Upload(**row._mapping)


def add_part(database: Database, upload: Upload, content: IO[bytes]) -> str:
    part_id = new_id("part_")
    if not files.write_part(database, upload.file_id, part_id, content):
        raise Invalid("the part is empty", param="data")
    return part_id


def complete(
    database: Database, upload: Upload, part_ids: list[str], md5: str | None
) -> tuple[Upload, files.File]:
    _check_parts(database, upload, part_ids)
    if md5 is not None:
        digest = hashlib.md5(usedforsecurity=False)
        for chunk in files.read_parts(database, upload.file_id, part_ids):
            digest.update(chunk)
        if digest.hexdigest() != md5.lower():
            raise Invalid(f"the parts' md5 is {digest.hexdigest()}, not {md5}", param="md5")
    unused = (file_chunks.c.file_id == upload.file_id) & file_chunks.c.part.not_in(part_ids)
    with database.write() as connection:
        ended = _end(connection, upload, "completed")
        connection.execute(delete(file_chunks).where(unused))
        return ended, files.finish(connection, upload.file_id, part_ids, upload.size)


def cancel(database: Database, upload: Upload) -> Upload:
    with database.write() as connection:
        connection.execute(update(file_table).where(file_table.c.id == upload.file_id).values(deleted=True))
        return _end(connection, upload, "cancelled")


def _check_parts(database: Database, upload: Upload, part_ids: list[str]) -> None:
    query = select(file_chunks.c.part, func.sum(func.length(file_chunks.c.data)))
    with database.read() as connection:
        query = query.where(file_chunks.c.file_id == upload.file_id).group_by(file_chunks.c.part)
        sizes = dict(connection.execute(query).all())
    if unknown := [part for part in part_ids if part not in sizes]:
        raise Invalid(f"the upload has no part {unknown[0]!r}", param="part_ids")
    if len(set(part_ids)) < len(part_ids):
        raise Invalid("a part is listed twice", param="part_ids")
    if (size := sum(sizes[part] for part in part_ids)) != upload.size:
        message = f"these parts have {size:,} bytes, but the upload was opened for {upload.size:,}"
        raise Invalid(message, param="part_ids")


def _end(connection: Connection, upload: Upload, status: UploadStatus) -> Upload:
    pending = update(uploads).where(uploads.c.id == upload.id, uploads.c.status == "pending")
    if not connection.execute(pending.values(status=status)).rowcount:
        raise Conflict("the upload has already ended", code="upload_not_pending")
    return replace(upload, status=status)
