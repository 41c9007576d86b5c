"""Files up and results down, in such a way that a broken connection costs only what was in flight."""

from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import Any

from ..protocol.errors import printable
from .connection import LONG_PATIENCE_SECONDS, Connection
from .errors import InputError, ServiceError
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
        done = connection.call("POST", f"{path}/complete", LONG_PATIENCE_SECONDS, json={"part_ids": part_ids})
    except BaseException:
        with suppress(ServiceError):  # it then expires by itself
            connection.call("POST", f"{path}/cancel", patience=0, timeout=2)
        raise
    finally:
        progress.clear()
    return str(done["file"]["id"])


def download(connection: Connection, path: str, query: Mapping[str, Any]) -> Generator[bytes]:
    with connection.stream("GET", path, params=query) as response:
        yield from response.iter_bytes()
