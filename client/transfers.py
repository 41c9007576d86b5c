"""Files up and results down, in such a way that a broken connection costs only what was in flight."""

import zlib
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import Any

from ..protocol.errors import printable
from ..protocol.resuming import RESUME_HEADER
from .connection import CALL_PATIENCE_SECONDS, LONG_PATIENCE_SECONDS, NO_READ_TIMEOUT, Connection, Retries
from .errors import InputError, ServiceError, UnavailableError
from .progress import Progress
from .sources import InputFile

PART_BYTES = 16 << 20


def upload(connection: Connection, file: InputFile, progress: Progress) -> str:
    """The file's id. A part that is sent twice is stored twice, and completing the upload drops the spare."""
    opening = {"filename": printable(file.name), "purpose": "batch", "bytes": file.size}
    path = f"uploads/{connection.call('POST', 'uploads', json=opening)['id']}"
    try:
        part_ids, sent = [], 0
        for block in file.blocks(PART_BYTES):
            progress.show(f"Uploading {file.place}", sent, file.size)
            if (sent := sent + len(block)) > file.size:
                break
            form = {"data": ("part", block)}
            part_ids.append(connection.call("POST", f"{path}/parts", LONG_PATIENCE_SECONDS, files=form)["id"])
        if sent != file.size:
            raise InputError(f"{file.place} changed while it was read. Wait until it is written.")
        done = _complete(connection, path, part_ids)
    except BaseException:
        with suppress(ServiceError):  # it then expires by itself
            connection.call("POST", f"{path}/cancel", patience=0, timeout=2)
        raise
    finally:
        progress.clear()
    return str(done["file"]["id"])


def _complete(connection: Connection, path: str, part_ids: list[str]) -> Any:
    try:
        return connection.call("POST", f"{path}/complete", LONG_PATIENCE_SECONDS, json={"part_ids": part_ids})
    except ServiceError as error:
        # A try whose reply was lost may have done it.
        if error.code == "upload_not_pending" and (ended := connection.call("GET", path))["file"]:
            return ended
        raise


def download(connection: Connection, path: str, query: Mapping[str, Any]) -> Generator[bytes]:
    """Goes on from the last byte after a break, for as long as each try gets further."""
    size, checksum, retries = 0, 0, Retries(connection, CALL_PATIENCE_SECONDS)
    while True:
        had = f"{size},{checksum}"
        # The service makes again what it leaves out, and sends nothing meanwhile.
        rest: dict[str, Any] = {"headers": {RESUME_HEADER: had}, "timeout": NO_READ_TIMEOUT} if size else {}
        before = size
        try:
            with connection.stream("GET", path, params=query, **rest) as response:
                if size and response.headers.get(RESUME_HEADER) != had:
                    raise ServiceError("The download broke, and this service cannot resume it. Try again.")
                for chunk in response.iter_bytes():
                    size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
                    yield chunk
            return
        except UnavailableError as error:
            retries = Retries(connection, LONG_PATIENCE_SECONDS) if size > before else retries
            retries.pause_after(error)
