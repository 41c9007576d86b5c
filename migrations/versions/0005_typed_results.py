"""Takes each stored result line apart into typed values, from which the same line is rendered.

Lines move in rounds that are committed one by one, so the database needs little spare room, and an upgrade
that is killed goes on where it was.
"""

import base64
import json
import time
import zlib
from typing import Any

import numpy as np
import sqlalchemy as sa
from alembic import op
from batchyard.store.schema import MoreToDo  # Alembic loads this file by path, outside the package
from pydantic_core import from_json, to_json

revision = "0005"
down_revision = "0004"

ROUND_SECONDS = 2
PAGE_ROWS = 1000
PAGE_BYTES = 4 << 20
COMMON = (
    b'{"error":{"message":"line ","type":"invalid_request_error","param":null,"code":"'
    b'{"object":"chat.completion","choices":[{"index":0,"text":"","message":{"role":"assistant","content":"",'
    b'"refusal":null},"logprobs":null,"finish_reason":"stop"}],"id":"chatcmpl-","created":17,"model":"",'
    b'"system_fingerprint":"","completion_tokens":,"completion_tokens_details":{"reasoning_tokens":0}}}'
    b'"score":,"logits":[{"object":"list","model":"","data":[{"object":"embedding","index":0,"embedding":"float"'
    b'}],"usage":{"prompt_tokens":,"total_tokens":,"prompt_tokens_details":{"cached_tokens":0}}}'
)
NAMES = ("job", "index", "seq", "size", "status_code", "created_at", "cause", "custom_id", "columns", "body")
RESULTS = sa.table("results", *map(sa.column, (*NAMES, "vectors")))
OLD = sa.table("old_results", *map(sa.column, ("job", "index", "seq", "line", "cause", "created_at")))
ROWS = sa.table("rows", *map(sa.column, ("source", "position", "data")))

_end_of_value = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode


def upgrade() -> None:
    connection, deadline = op.get_bind(), time.monotonic() + ROUND_SECONDS
    first = sa.select(OLD.c.job, OLD.c.index).order_by(OLD.c.job, OLD.c.index).limit(1)
    place = connection.execute(first).first()
    while place:
        last = _move_page(connection, *place)
        place = connection.execute(first.where(sa.tuple_(OLD.c.job, OLD.c.index) > (place[0], last))).first()
        if place and time.monotonic() > deadline:
            raise MoreToDo
    op.drop_table("old_results")


def _move_page(connection: sa.Connection, job: int, low: int) -> int:
    """Returns the last index that it moved."""
    high = low + PAGE_ROWS - 1
    for table, group, place, value in ((OLD, "job", "index", "line"), (ROWS, "source", "position", "data")):
        sizes = sa.select(table.c[place], sa.func.length(table.c[value])).order_by(table.c[place])
        total = 0
        for at, size in connection.execute(
            sizes.where(table.c[group] == job, table.c[place].between(low, high))
        ).all():
            if (total := total + size) > PAGE_BYTES:
                high = at
                break
    own = (OLD.c.job == job, OLD.c.index.between(low, high))
    inputs = sa.select(ROWS.c.position, ROWS.c.data).where(
        ROWS.c.source == job, ROWS.c.position.between(low, high)
    )
    rows = {position: bytes(data) for position, data in connection.execute(inputs)}
    page = [_typed(old, rows.get(old[1])) for old in connection.execute(sa.select(OLD).where(*own)).all()]
    connection.execute(sa.delete(OLD).where(*own))
    connection.execute(sa.insert(RESULTS), page)
    return high


def _typed(old: Any, row: bytes | None) -> dict[str, Any]:
    """The line is ASCII, with its keys in one order. Its parts are cut out, so they stay as they are."""
    job, index, seq, line, cause, created_at = old
    text = bytes(line).decode()
    start = text.index(',"custom_id":') + len(',"custom_id":')
    end = _end_of_value(text, start)[1]
    custom_id, start = text[start:end], end + len(',"columns":')
    end = _end_of_value(text, len(text) - len(text[start:].lstrip()))[1]
    end = text.index(',"response":{"status_code":', end)
    columns, start = text[start:end].encode(), end + len(',"response":{"status_code":')
    status_code = int(text[start : start + 3])
    body = text[text.index(',"body":', start) + len(',"body":') : -len('},"error":null}')].encode()
    body, vectors = _without_vectors(body)
    packer = zlib.compressobj(1, wbits=-13, memLevel=5, zdict=COMMON)
    body = packer.compress(body) + packer.flush()
    kept = None if _is_own_line(columns, row) else columns
    size = len(row or b"") + len(body) + len(vectors or b"") + len(kept or b"")
    named = None if custom_id == "null" else custom_id.encode()
    values = (job, index, seq, size, status_code, created_at, cause, named, kept, body)
    return dict(zip(NAMES, values, strict=True), vectors=vectors)


def _is_own_line(columns: bytes, row: bytes | None) -> bool:
    """Other characters than ASCII were escaped, and are again when a line is rendered."""
    if row is None or row.isascii():
        return columns == row
    escaped = (each if each.isascii() else json.dumps(each)[1:-1] for each in row.decode(errors="replace"))
    return columns == "".join(escaped).encode()


def _without_vectors(body: bytes) -> tuple[bytes, bytes | None]:
    """They were float32 before they were written out, so they come back to the digit."""
    if not body.startswith(b'{"object":"list"') or b'"object":"embedding"' not in body:
        return body, None
    reply = from_json(body)
    vectors = [item["embedding"] for item in reply["data"]]
    as_text = isinstance(vectors[0], str)
    data = b"".join(map(base64.b64decode, vectors)) if as_text else np.array(vectors, "<f4").tobytes()
    for item in reply["data"]:
        item["embedding"] = "base64" if as_text else "float"
    return to_json(reply, ensure_ascii=True), data
