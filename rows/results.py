"""A row's result, as the one line that `/results`, exports and output files all hand out."""

import re
from dataclasses import dataclass
from typing import Any

from ..protocol.errors import RequestError
from ..protocol.strict_json import dumps, load_own
from .parsing import ParsedRow

MAX_CAUSE_LENGTH = 200
_LINE = b'{"id":"%s","index":%d,"custom_id":%s,"columns":%s,"response":%s,"error":%s}'
_NUMBER = re.compile(r"\d[\d,.]*")


@dataclass(frozen=True, slots=True)
class Result:
    index: int
    line: bytes  # ASCII JSON, without the newline
    cause: str | None = None  # printable ASCII that rows with the same fault share; None for a success


def succeeded(job_id: str, row: ParsedRow, body: dict[str, Any]) -> Result:
    return Result(row.index, _answered(job_id, row, 200, body))


def refused(job_id: str, row: ParsedRow, error: RequestError, *, name_line: bool = True) -> Result:
    body = error.body()
    if name_line:
        body["error"]["message"] = f"line {row.line}: {error.message}"
    cause = ascii(_NUMBER.sub("N", error.message[:MAX_CAUSE_LENGTH]))[:MAX_CAUSE_LENGTH]
    return Result(row.index, _answered(job_id, row, error.status_code, body), cause)


def unfinished_line(job_id: str, row: ParsedRow, status: str) -> bytes:
    """Stands for a row that had no result when its job was cancelled or expired."""
    error = {"code": f"batch_{status}", "message": f"The job ended as {status} before this row was run."}
    return _line(job_id, row, b"null", dumps(error))


def as_answered(line: bytes, row: ParsedRow, created_at: float, max_n: int) -> bytes:
    """A refused chat row's line as a reply whose choices are empty. The line's `error` keeps the cause."""
    result = load_own(line)
    if not (error := result["response"]["body"].get("error")):
        return line
    n = row.body["n"] if type(row.body.get("n")) is int and 0 < row.body["n"] <= max_n else 1
    choice = {
        "message": {"role": "assistant", "content": None, "refusal": error["message"]},
        "logprobs": None,
        "finish_reason": "length" if error["code"] == "context_length_exceeded" else "stop",
    }
    body = {
        "id": result["id"],
        "object": "chat.completion",
        "created": int(created_at),
        "model": row.body.get("model"),
        "choices": [{"index": index, **choice} for index in range(n)],
        "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
    }
    response = result["response"] | {"status_code": 200, "body": body}
    return dumps(
        result | {"response": response, "error": {"code": error["code"], "message": error["message"]}}
    )


def result_id(job_id: str, index: int) -> str:
    return f"{job_id}_req_{index}"


def _answered(job_id: str, row: ParsedRow, status_code: int, body: dict[str, Any]) -> bytes:
    response = {"status_code": status_code, "request_id": result_id(job_id, row.index), "body": body}
    return _line(job_id, row, dumps(response), b"null")


def _line(job_id: str, row: ParsedRow, response: bytes, error: bytes) -> bytes:
    """Put together as text, so that the columns go through without being parsed and written again."""
    custom_id = b"null" if row.custom_id is None else dumps(row.custom_id)
    return _LINE % (result_id(job_id, row.index).encode(), row.index, custom_id, row.columns, response, error)
