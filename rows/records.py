"""The result of a job of stages, as it is stored: only what the stages added, with vectors as bytes.

Its body is `{"added": [record, ...], "vectors": [column, ...]}`. A trial's also has `stages`.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..protocol.strict_json import dumps, load_own

MAX_REPEATED_BYTES = 2**26
_START = b'{"added":'


def stored(
    records: Sequence[Mapping[str, Any]], vectors: Sequence[str], trace: Sequence[Any] | None
) -> dict[str, Any]:
    return {"added": records, "vectors": vectors} | ({} if trace is None else {"stages": trace})


def is_stored(reply: bytes) -> bool:
    return reply.startswith(_START)


def rendered(reply: bytes, columns: bytes) -> bytes:
    """`{"records": [...]}`, each with the row's columns, unless so many copies would be far too large."""
    body = load_own(reply)
    own = load_own(columns) if len(columns) * (len(body["added"]) - 1) <= MAX_REPEATED_BYTES else {}

    def added(record: dict[str, Any]) -> dict[str, Any]:
        return record | {
            name: unpack_vector(record[name]).tolist() for name in body["vectors"] if name in record
        }

    def whole(record: dict[str, Any]) -> dict[str, Any]:
        return {f"input.{name}" if name in record else name: cell for name, cell in own.items()} | added(
            record
        )

    shown: dict[str, Any] = {"records": [*map(whole, body["added"])]}
    if "stages" in body:
        shown["stages"] = [stage | {"records": [*map(added, stage["records"])]} for stage in body["stages"]]
    return dumps(shown)


def pack_vector(floats: bytes) -> str:
    return base64.b64encode(floats).decode()


def unpack_vector(cell: str) -> Any:
    return np.frombuffer(base64.b64decode(cell), "<f4")
