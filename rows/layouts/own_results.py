"""A line of one of our exports, as the row that it was made from with its answer in `output`."""

from collections.abc import Mapping
from typing import Any

from ...protocol.exports import FORMULA_STARTS
from ..answers import answers_in

_FLAT_COLUMNS = frozenset({"index", "error", "output", "finish_reason"})
_ESCAPED_FORMULAS = tuple(f"'{start}" for start in FORMULA_STARTS)


def is_export(columns: Mapping[str, Any]) -> bool:
    return columns.keys() >= _FLAT_COLUMNS


def unwrapped(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Any other row is returned as it is."""
    if "index" not in row:
        return row
    if isinstance(row.get("columns"), dict) and row.keys() >= {"custom_id", "response", "error"}:
        return _of_result(row)
    if is_export(row) and isinstance(row["index"], str):
        return _of_csv(row)
    return row


def _of_result(result: Mapping[str, Any]) -> Mapping[str, Any]:
    columns = {"index": result["index"], "custom_id": result["custom_id"], **result["columns"]}
    match result["response"]:
        case {"status_code": 200, "body": {"object": "chat.completion" | "text_completion" | "response"}}:
            outputs = _outputs(result["response"]["body"])
        case {"status_code": 200}:  # vectors or scores
            return columns
        case _:
            outputs = []
    return (
        dict.fromkeys(_FLAT_COLUMNS)
        | columns
        | {"output": outputs[0] if len(outputs) == 1 else outputs or None}
    )


def _outputs(body: dict[str, Any]) -> list[Any]:
    try:
        return [
            [answer["message"]] if "tool_calls" in answer.get("message", ()) else answer["output"]
            for answer in answers_in(body)
        ]
    except (LookupError, TypeError, AttributeError):  # the file is the user's, who may have edited it
        return []


def _of_csv(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """CSV cannot tell a failed row's missing answer from an empty one, and it marks formulas as text."""
    cells = {
        name: value[1:] if isinstance(value, str) and value.startswith(_ESCAPED_FORMULAS) else value
        for name, value in row.items()
    }
    return cells | {"output": None} if row["error"] else cells
