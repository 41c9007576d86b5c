"""Prompt templates: `{name}` is a column, `{name[0].key}` a part of one, and `{{` and `}}` are braces.

Nothing is evaluated.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from ..protocol.errors import RequestError
from ..protocol.limits import past_limit
from ..protocol.strict_json import loads
from ..protocol.warnings import Remark

MAX_STEPS = 64
_STEP = re.compile(r"[.\[]")
_ITEM = re.compile(r"\[(-?[0-9]{1,9})\]")
_PLACEHOLDER = re.compile(r"(\{\{|\}\}|\{[^{}]*\})")


def check_braces(template: str, option: str) -> None:
    if any("{" in text or "}" in text for text in _PLACEHOLDER.split(template)[::2]):
        message = f"the {option.replace('_', ' ')} has a lone brace; write {{{{ or }}}} for one"
        raise RequestError(message, param=option)


def check_template(template: str) -> None:
    check_braces(template, "template")
    if not placeholders(template):
        raise RequestError("the template names no column; write {name} for one", param="template")


def placeholders(template: str) -> list[str]:
    return [part[1:-1] for part in _PLACEHOLDER.findall(template) if part not in ("{{", "}}")]


def columns_in(template: str, columns: Mapping[str, Any]) -> list[str]:
    """Those of the row's columns that it names or reaches into."""
    return [name for place in placeholders(template) if (name := key_in(columns, place)) is not None]


def render(
    template: str,
    columns: Mapping[str, Any],
    max_length: int,
    remarks: list[Remark],
    option: str = "template",
) -> str:
    parts = _PLACEHOLDER.split(template)
    length = 0
    for place in range(1, len(parts), 2):
        part = parts[place]
        parts[place] = part[0] if part in ("{{", "}}") else as_text(reach(columns, part[1:-1], option))
        if not parts[place].strip():
            message = f"the column {part[1:-1]!r} is blank, and the template uses it"
            remarks.append(Remark("blank_cell", message))
        length += len(parts[place])
        if length > max_length:
            message = past_limit("the filled template is too long", "max_line_bytes", max_length)
            raise RequestError(message, code="line_too_long", param=option)
    return "".join(parts)


def key_in(fields: Mapping[str, Any], path: str) -> str | None:
    """The longest key that the path starts with, so a column called `meta.title` comes before `meta`."""
    if path in fields:
        return path
    ends = [step.start() for step in islice(_STEP.finditer(path), MAX_STEPS)]
    return next((path[:end] for end in reversed(ends) if path[:end] in fields), None)


def reach(columns: Mapping[str, Any], path: str, option: str) -> Any:
    name = key_in(columns, path)
    if name is None and '"' in path:
        message = f"`{option}` has {{{path:.60}}}, which is no column; write {{{{ and }}}} for JSON's braces"
        raise RequestError(message, code="missing_column", param=option)
    value, rest = column(columns, name or path, option), path[len(name or path) :]
    while rest:
        if isinstance(value, str):  # CSV holds lists and objects as JSON
            with suppress(RequestError):
                value = loads(value.encode(errors="backslashreplace"), MAX_STEPS)
        if (
            isinstance(value, list)
            and (item := _ITEM.match(rest))
            and -len(value) <= int(item[1]) < len(value)
        ):
            value, rest = value[int(item[1])], rest[item.end() :]
        elif isinstance(value, dict) and rest[0] == "." and (key := key_in(value, rest[1:])) is not None:
            value, rest = value[key], rest[1 + len(key) :]
        else:
            message = f"`{option}` names {path!r:.200}, but {path[: -len(rest)]!r:.200} {_described(value)}"
            raise RequestError(message, code="missing_column", param=option)
    return column({path: value if value == value else None}, path, option)


def _described(value: Any) -> str:
    if isinstance(value, dict):
        return f"has {list_columns(value) if value else 'no keys'}"
    if isinstance(value, list):
        return f"is a list of {len(value):,}"
    return "is null" if value is None else "is neither a list nor an object"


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
