"""A result as the one line that `/results`, JSONL exports and output files all hand out."""

from ..protocol.strict_json import as_ascii, dumps, load_own
from . import records
from .lines import Row
from .parsing import ParsedRow
from .results import NOT_RUN, RowResult

# Put together as text, so that the columns go through without being parsed and written again.
_LINE = b'{"id":"%s","index":%d,"custom_id":%s,"columns":%s,"response":%s,"error":%s}'
_RESPONSE = b'{"status_code":%d,"request_id":"%s","body":%s}'


def result_id(job_id: str, index: int) -> str:
    return f"{job_id}_req_{index}"


def index_in(job_id: str, identifier: str) -> int | None:
    """The index that one of this job's result ids stands for."""
    index = identifier.rpartition("_")[2]
    fits = index.isdecimal() and len(index) < 10 and identifier == result_id(job_id, int(index))
    return int(index) if fits else None


def columns_of(result: RowResult, row: Row | None) -> bytes:
    if result.columns is not None:
        return result.columns
    assert row is not None
    return row.data


def line_of(job_id: str, result: RowResult, row: Row | None) -> bytes:
    reply = result.reply()
    if records.is_stored(reply):
        reply = records.rendered(reply, columns_of(result, row))
    return _line(job_id, result, row, reply)


def line_bytes(job_id: str, result: RowResult, row: Row, reply_bytes: int) -> int:
    """The length of a line with its newline, given that of its reply."""
    return len(_line(job_id, result, row, b"")) + reply_bytes + 1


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


def _line(job_id: str, result: RowResult, row: Row | None, reply: bytes) -> bytes:
    name = result_id(job_id, result.index).encode()
    if result.status_code == NOT_RUN:
        response, error = b"null", dumps(load_own(reply)["error"])
    else:
        response, error = _RESPONSE % (result.status_code, name, reply), b"null"
    columns = as_ascii(columns_of(result, row))
    return _LINE % (name, result.index, result.custom_id or b"null", columns, response, error)
