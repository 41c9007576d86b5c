"""A row's result, as the one line that `/results`, exports and output files all hand out."""

import re
from dataclasses import dataclass
from typing import Any

from .errors import RequestError
from .rows import ParsedRow
from .strict_json import dumps

MAX_CAUSE_LENGTH = 200
_NUMBER = re.compile(r"\d[\d,.]*")


@dataclass(frozen=True, slots=True)
class Result:
    index: int
    line: bytes  # ASCII JSON, without the newline
    cause: str | None = None  # printable ASCII that rows with the same fault share; None for a success


def succeeded(job_id: str, row: ParsedRow, body: dict[str, Any]) -> Result:
    return Result(row.index, _line(job_id, row, _response(job_id, row, 200, body)))


def refused(job_id: str, row: ParsedRow, error: RequestError, *, name_line: bool = True) -> Result:
    body = error.body()
    if name_line:
        body["error"]["message"] = f"line {row.line}: {error.message}"
    cause = ascii(_NUMBER.sub("N", error.message[:MAX_CAUSE_LENGTH]))[:MAX_CAUSE_LENGTH]
    return Result(row.index, _line(job_id, row, _response(job_id, row, error.status_code, body)), cause)


def unfinished_line(job_id: str, row: ParsedRow, status: str) -> bytes:
    """Stands for a row that had no result when its job was cancelled, expired or failed."""
    error = {"code": f"batch_{status}", "message": f"The job ended as {status} before this row was run."}
    return _line(job_id, row, None, error)


def result_id(job_id: str, index: int) -> str:
    return f"{job_id}_req_{index}"


def _response(job_id: str, row: ParsedRow, status_code: int, body: dict[str, Any]) -> dict[str, Any]:
    return {"status_code": status_code, "request_id": result_id(job_id, row.index), "body": body}


def _line(job_id: str, row: ParsedRow, response: Any, error: Any = None) -> bytes:
    head = dumps({"id": result_id(job_id, row.index), "index": row.index, "custom_id": row.custom_id})
    tail = dumps({"response": response, "error": error})
    return b'%s,"columns":%s,%s' % (head[:-1], row.columns, tail[1:])
