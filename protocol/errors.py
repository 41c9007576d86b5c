"""The one error that a user can cause, and OpenAI's envelope for it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# pydantic writes the member of a union that it tried into the location, as if it were a field.
_UNION_MEMBER = re.compile(r"str|int|float|bool|constrained-\w+|[\w-]+\[.*\]|(?:[A-Z][a-z]+){2,}")
_MAX_PROBLEMS = 5
_MAX_MESSAGE_CHARACTERS = 2000


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorEnvelope(BaseModel):
    error: ErrorDetail


@dataclass(frozen=True, slots=True)
class LineError:
    """An entry of a job's `errors`."""

    code: str | None
    message: str
    line: int | None = None
    param: str | None = None


class RequestError(Exception):
    """A request or a row that is refused. The message names the place and the remedy."""

    def __init__(
        self,
        message: str,
        *,
        status_code: int = 400,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.message = printable(message)
        self.status_code = status_code
        self.code = code
        self.param = param and printable(param)
        self.headers = dict(headers or {})
        super().__init__(self.message)

    @classmethod
    def from_pydantic(cls, errors: Sequence[Mapping[str, Any]]) -> Self:
        """From the `errors()` of a pydantic or FastAPI validation error: one problem for each bad field."""
        by_field: dict[tuple[Any, ...], list[Mapping[str, Any]]] = {}
        for error in errors:
            by_field.setdefault(tuple(error["loc"][:1]), []).append(error)
        problems = [max(found, key=_specificity) for found in by_field.values()][:_MAX_PROBLEMS]
        codes = {"extra_forbidden": "unknown_parameter", "missing": "missing_required_parameter"}
        return cls(
            "; ".join(map(_describe, problems)),
            code=codes.get(problems[0]["type"], "invalid_value"),
            param=_place(problems[0]) or None,
        )

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status_code >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status_code, usual)
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def printable(text: str) -> str:
    """Messages quote users' text, which may be huge, or hold what UTF-8 and PostgreSQL cannot."""
    return text[:_MAX_MESSAGE_CHARACTERS].encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def _specificity(error: Mapping[str, Any]) -> tuple[int, bool]:
    """Of a union's complaints, the one from the member that got furthest says what the user meant."""
    return len(error["loc"]), not error["type"].endswith("_type")


def _place(error: Mapping[str, Any]) -> str:
    location = error["loc"]
    parts = [part for part in location if not _UNION_MEMBER.fullmatch(str(part))]
    if error["type"] == "extra_forbidden" and parts[-1:] != [location[-1]]:
        parts.append(location[-1])
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).removeprefix(".")


def _describe(error: Mapping[str, Any]) -> str:
    place = _place(error)
    match error["type"]:
        case "extra_forbidden":
            return f'"{place}" is not a supported field'
        case "missing":
            return f'"{place}" is required' if place else "a JSON object is required"
        case "model_type" | "model_attributes_type" | "dict_type":
            reason = "Input should be a JSON object"
        case _:
            reason = error["msg"].removeprefix("Value error, ")
    return f'"{place}": {reason}' if place else reason
