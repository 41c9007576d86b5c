"""Best-of-n is `score` and `best`. These make records of its chat reply, and a chat reply of them again."""

from typing import Any

from ..protocol.errors import RequestError
from ..protocol.warnings import Remark
from ..rows.parsing import ParsedRow
from .cells import Cells, Record
from .records import Records


def prompt_of(row: ParsedRow) -> dict[str, Any]:
    body = row.body
    if not body.get("messages") and not isinstance(body.get("prompt"), str):
        raise RequestError('best-of-n needs "messages", or one text as "prompt"', param="prompt")
    if body.get("echo"):
        raise RequestError('"echo" is not supported in best-of-n', param="echo")
    return {"prompt": body.get("messages") or body["prompt"]}


def candidates(records: Records) -> Records:
    """A record for each choice."""
    reply = records[0]["reply"]
    rest = reply | {"choices": None}
    return [{"reply": rest, "choice": choice, "response": _response(choice)} for choice in reply["choices"]]


def ranking(row: Cells, records: Records) -> Record:
    if records[0]["score"] == records[-1]["score"]:
        message = "all answers have the same score, so the row has no pair; raise `n` or `temperature`"
        row.remarks.append(Remark("answers_tied", message))
    choices = [_scored(rank, record) for rank, record in enumerate(records)]
    return {"reply": records[0]["reply"] | {"object": "chat.completion", "choices": choices}}


def _message(choice: Record) -> Any:
    return choice.get("message") or {"role": "assistant", "content": choice["text"], "refusal": None}


def _response(choice: Record) -> Any:
    """The reward model judges the answer, not the reasoning behind it."""
    message = _message(choice)
    return [{**message, "reasoning_content": None}] if "tool_calls" in message else message["content"]


def _scored(rank: int, record: Record) -> Record:
    scored = {name: value for name, value in record["choice"].items() if name != "text"}
    scored |= {"index": rank, "message": _message(record["choice"])}
    return scored | {name: record[name] for name in ("score", "score_truncated_tokens") if name in record}
