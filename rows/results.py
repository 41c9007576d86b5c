"""A row's result as it is stored: typed values, of which a reply is rendered when somebody reads it."""

import base64
import re
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..protocol.errors import RequestError
from ..protocol.stages import stage_name
from ..protocol.strict_json import dumps, load_own
from .parsing import ParsedRow

MAX_CAUSE_LENGTH = 200
NOT_RUN = 0  # in place of a status code
# PostgreSQL stores a large value in pieces of this size, four to a page. A short last piece would take the
# place of a whole one, which for 1,024 floats wastes a quarter of each page.
_PIECE_BYTES = 1996
_MOST_SPILLED_BYTES = 1500
_NUMBER = re.compile(r"\d[\d,.]*")
# What replies have in common, so that a short one packs well. Stored bodies depend on both of these.
_WINDOW_BITS = -13
_COMMON = (
    b'{"error":{"message":"line ","type":"invalid_request_error","param":null,"code":"'
    b'{"object":"chat.completion","choices":[{"index":0,"text":"","message":{"role":"assistant","content":"",'
    b'"refusal":null},"logprobs":null,"finish_reason":"stop"}],"id":"chatcmpl-","created":17,"model":"",'
    b'"system_fingerprint":"","completion_tokens":,"completion_tokens_details":{"reasoning_tokens":0}}}'
    b'"score":,"logits":[{"object":"list","model":"","data":[{"object":"embedding","index":0,"embedding":"float"'
    b'}],"usage":{"prompt_tokens":,"total_tokens":,"prompt_tokens_details":{"cached_tokens":0}}}'
)


@dataclass(slots=True)  # made for every row, and freezing would triple the cost of that
class RowResult:
    index: int
    status_code: int
    cause: str | None  # printable ASCII that rows with the same fault share; None for a success
    custom_id: bytes | None  # as JSON
    columns: bytes | None  # an ASCII JSON object; None for the row's own line, which is not stored twice
    body: bytes  # packed JSON. Where a vector belongs, it has the name of the encoding that was asked for
    vectors: bytes | None = None  # little-endian float32, one after the other. Their end may follow the body

    @property
    def size(self) -> int:
        return len(self.body) + len(self.vectors or b"") + len(self.columns or b"")

    def values(self) -> Any:
        """The reply, with each vector as an array."""
        body, vectors = self._unpacked()
        for item, vector in vectors:
            item["embedding"] = vector
        return body

    def reply(self) -> bytes:
        """The reply as JSON."""
        if self.vectors is None:
            return unpack(self.body)
        body, vectors = self._unpacked()
        for item, vector in vectors:
            as_text = item["embedding"] == "base64"
            item["embedding"] = base64.b64encode(vector.tobytes()).decode() if as_text else vector.tolist()
        return dumps(body)

    def _unpacked(self) -> tuple[Any, list[tuple[Any, Any]]]:
        """The reply, and each of its items with its vector."""
        unpacker = zlib.decompressobj(_WINDOW_BITS, zdict=_COMMON)
        body = load_own(unpacker.decompress(self.body))
        if self.vectors is None:
            return body, []
        matrix = np.frombuffer(self.vectors + unpacker.unused_data, "<f4").reshape(len(body["data"]), -1)
        return body, list(zip(body["data"], matrix, strict=True))


def succeeded(row: ParsedRow, reply: bytes, vectors: bytes | None = None) -> RowResult:
    return _of(row, 200, None, reply, vectors)


def refused(
    row: ParsedRow, error: RequestError, file_name: str | None = None, stage: tuple[int, str] | None = None
) -> RowResult:
    """`stage` is the place and the operation at which it failed, if the user wrote the stages."""
    body, named = error.body(), "" if stage is None else f"{stage_name(*stage)}: "
    body["error"]["message"] = placed(named + error.message, row.line, file_name)
    if stage is not None:
        body["error"]["stage"] = stage[0] + 1
    cause = ascii(named + _NUMBER.sub("N", error.message[:MAX_CAUSE_LENGTH]))[:MAX_CAUSE_LENGTH]
    return _of(row, error.status_code, cause, dumps(body))


def not_run(row: ParsedRow, status: str) -> RowResult:
    """Stands for a row that had no result when its job ended."""
    error = {"code": f"batch_{status}", "message": f"The job ended as {status} before this row was run."}
    return _of(row, NOT_RUN, status, dumps({"error": error}))


def placed(message: str, line: int | None, file_name: str | None) -> str:
    place = ", ".join(filter(None, [file_name, f"line {line}" if line else None]))
    return f"{place}: {message}" if place else message


def pack(text: bytes) -> bytes:
    packer = zlib.compressobj(1, wbits=_WINDOW_BITS, memLevel=5, zdict=_COMMON)
    return packer.compress(text) + packer.flush()


def unpack(data: bytes) -> bytes:
    return zlib.decompressobj(_WINDOW_BITS, zdict=_COMMON).decompress(data)


def _of(
    row: ParsedRow, status_code: int, cause: str | None, reply: bytes, vectors: bytes | None = None
) -> RowResult:
    custom_id = None if row.custom_id is None else dumps(row.custom_id)
    body = pack(reply)
    if (
        vectors
        and len(vectors) > _PIECE_BYTES
        and 0 < (end := len(vectors) % _PIECE_BYTES) <= _MOST_SPILLED_BYTES
    ):
        body, vectors = body + vectors[-end:], vectors[:-end]
    return RowResult(row.index, status_code, cause, custom_id, row.columns, body, vectors)
