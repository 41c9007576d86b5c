"""Prompt templates: `{name}` is a column, `{{` and `}}` are braces, and nothing is evaluated."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..protocol.errors import RequestError
from ..protocol.limits import past_limit
from ..protocol.warnings import Remark

_PLACEHOLDER = re.compile(r"(\{\{|\}\}|\{[^{}]*\})")


def check_template(template: str) -> None:
    parts = _PLACEHOLDER.split(template)
    if any("{" in text or "}" in text for text in parts[::2]):
        raise RequestError("the template has a lone brace; write {{ or }} for one", param="template")
    if all(part in ("{{", "}}") for part in parts[1::2]):
        raise RequestError("the template names no column; write {name} for one", param="template")


def columns_in(template: str) -> list[str]:
    return [part[1:-1] for part in _PLACEHOLDER.findall(template) if part not in ("{{", "}}")]


def render(template: str, columns: Mapping[str, Any], max_length: int, remarks: list[Remark]) -> str:
    parts = _PLACEHOLDER.split(template)
    length = 0
    for place in range(1, len(parts), 2):
        part = parts[place]
        parts[place] = part[0] if part in ("{{", "}}") else as_text(column(columns, part[1:-1], "template"))
        if not parts[place].strip():
            message = f"the column {part[1:-1]!r} is blank, and the template uses it"
            remarks.append(Remark("blank_cell", message))
        length += len(parts[place])
        if length > max_length:
            message = past_limit("the filled template is too long", "max_line_bytes", max_length)
            raise RequestError(message, code="line_too_long", param="template")
    return "".join(parts)


def column(columns: Mapping[str, Any], name: str, named_by: str) -> Any:
    if columns.get(name) is None:
        fault = "is null" if name in columns else f"is missing; the row has {list_columns(columns)}"
        message = f"the column {name!r}, which `{named_by}` names, {fault}"
        raise RequestError(message, code="missing_column", param=named_by)
    return columns[name]


def list_columns(columns: Iterable[str]) -> str:
    return ", ".join(repr(name[:60]) for name in list(columns)[:20]) or "no columns"


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
