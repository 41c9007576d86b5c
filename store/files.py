"""Uploaded files, kept in chunks, and the output and error files, which are views of a job's results."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Literal

from sqlalchemy import (
    ColumnElement,
    Connection,
    and_,
    delete,
    func,
    insert,
    or_,
    select,
    tuple_,
    update,
)

from ..formats.errors import FileError
from ..protocol.ids import new_id
from . import sources, tables
from .columns import NOW
from .database import Database
from .errors import NotFound
from .tables import file_chunks, files

CHUNK_BYTES = 1 << 20
UPLOAD_SECONDS = 86_400  # a file that is not whole by then was abandoned
SWEEP_CHUNKS = 64
WHOLE = ""  # the one part of a file that came in one request

Purpose = Literal["batch", "user_data", "batch_output"]


@dataclass(frozen=True, slots=True)
class NewFile:
    filename: str
    purpose: Purpose = "batch"
    lifetime_seconds: int | None = None


@dataclass(frozen=True, slots=True)
class File:
    id: str
    owner: str
    filename: str
    purpose: Purpose
    size: int | None  # None for a view of unfinished rows that nobody has measured yet
    created_at: float
    expires_at: float | None
    ready: bool
    deleted: bool
    job_id: str | None  # set for a view
    parts: list[str] | None


def save(database: Database, owner: str, new: NewFile, content: IO[bytes]) -> File:
    """Nobody sees the file until its last chunk is in, so a crash midway leaves only work for the sweep."""
    with database.write() as connection:
        file_id = begin(connection, owner, new)
    size = write_part(database, file_id, WHOLE, content)
    with database.write() as connection:
        return finish(connection, file_id, [WHOLE], size)


def begin(connection: Connection, owner: str, new: NewFile) -> str:
    file_id = new_id("file-")
    expires_at = NOW + new.lifetime_seconds if new.lifetime_seconds else None
    values = {"filename": new.filename, "purpose": new.purpose, "expires_at": expires_at}
    connection.execute(insert(files).values(id=file_id, owner=owner, **values))
    return file_id


def write_part(database: Database, file_id: str, part: str, content: IO[bytes]) -> int:
    size = 0
    for position, data in enumerate(iter(lambda: content.read(CHUNK_BYTES), b"")):
        with database.write() as connection:
            chunk = {"file_id": file_id, "part": part, "position": position, "data": data}
            connection.execute(insert(file_chunks), chunk)
        size += len(data)
    return size


def finish(connection: Connection, file_id: str, parts: list[str], size: int) -> File:
    done = update(files).where(files.c.id == file_id).values(ready=True, parts=parts, size=size)
    return File(**connection.execute(done.returning(files)).one()._mapping)


def get(database: Database, owner: str, file_id: str) -> File:
    with database.read() as connection:
        row = connection.execute(select(files).where(_visible_to(owner), files.c.id == file_id)).first()
    if row is None:
        raise NotFound(f"there is no file {file_id!r}", code="file_not_found")
    return File(**row._mapping)


def list_page(
    database: Database, owner: str, purpose: str | None, after: str | None, limit: int, ascending: bool
) -> list[File]:
    query = select(files).where(_visible_to(owner)).order_by(files.c.id if ascending else files.c.id.desc())
    if purpose:
        query = query.where(files.c.purpose == purpose)
    if after:
        query = query.where(files.c.id > after if ascending else files.c.id < after)
    with database.read() as connection:
        return [File(**row._mapping) for row in connection.execute(query.limit(limit))]


def set_size(database: Database, file_id: str, size: int) -> None:
    with database.write() as connection:
        connection.execute(update(files).where(files.c.id == file_id).values(size=size))


def remove(database: Database, owner: str, file_id: str) -> None:
    get(database, owner, file_id)
    with database.write() as connection:
        connection.execute(update(files).where(files.c.id == file_id).values(deleted=True))


def read_chunks(database: Database, file_id: str) -> Iterator[bytes]:
    with database.read() as connection:
        file = connection.execute(select(files.c.parts, files.c.size).where(files.c.id == file_id)).first()
    size = 0
    for chunk in read_parts(database, file_id, file.parts if file else []):
        size += len(chunk)
        yield chunk
    if file is None or size != file.size:
        raise FileError("the file was deleted while it was being read", "file_not_found")


def read_parts(
    database: Database, file_id: str, parts: list[str], backwards: bool = False
) -> Iterator[bytes]:
    """Holds no connection between chunks, so a slow reader costs the database nothing."""
    for part in reversed(parts) if backwards else parts:
        in_part = and_(file_chunks.c.file_id == file_id, file_chunks.c.part == part)
        with database.read() as connection:
            positions = range(connection.execute(select(func.count()).where(in_part)).scalar_one())
        for position in reversed(positions) if backwards else positions:
            with database.read() as connection:
                data = connection.scalar(
                    select(file_chunks.c.data).where(in_part, file_chunks.c.position == position)
                )
            yield data or b""


def sweep(database: Database, retention_seconds: float | None) -> None:
    """Frees what is deleted, expired or abandoned, unless a job has yet to read it."""
    gone = [
        files.c.deleted,
        files.c.expires_at < NOW,
        ~files.c.ready & (files.c.created_at < NOW - UPLOAD_SECONDS),
    ]
    if retention_seconds is not None:
        gone.append(files.c.ready & (files.c.created_at < NOW - retention_seconds))
    awaited = sources.awaiting(tables.sources.c.file_id == files.c.id)
    with database.read() as connection:
        file_ids = connection.scalars(select(files.c.id).where(or_(*gone), ~awaited).limit(100)).all()
    for file_id in file_ids:
        _free_some(database, file_id)


def _free_some(database: Database, file_id: str) -> None:
    """A large file takes several sweeps, so that no transaction is long."""
    key = (file_chunks.c.file_id, file_chunks.c.part, file_chunks.c.position)
    some = select(*key).where(file_chunks.c.file_id == file_id).limit(SWEEP_CHUNKS)
    with database.write() as connection:
        if connection.execute(delete(file_chunks).where(tuple_(*key).in_(some))).rowcount < SWEEP_CHUNKS:
            connection.execute(delete(files).where(files.c.id == file_id))
        else:
            connection.execute(update(files).where(files.c.id == file_id).values(deleted=True))


def _visible_to(owner: str) -> ColumnElement[bool]:
    return and_(
        files.c.owner == owner,
        files.c.ready,
        ~files.c.deleted,
        or_(files.c.expires_at.is_(None), files.c.expires_at > NOW),
    )
