"""Prompt templates: `{name}` is a column, `{name[0].key}` a part of one, and `{{` and `}}` are braces.

Nothing is evaluated.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby, islice
from typing import Any

from ..protocol.errors import RequestError
from ..protocol.limits import past_limit
from ..protocol.warnings import Remark
from .images import Images, images_in, is_image, part_of
from .values import json_in_cell

_MAX_STEPS = 64
_STEP = re.compile(r"[.\[]")
_ITEM = re.compile(r"\[(-?[0-9]{1,9})\]")
_PLACEHOLDER = re.compile(r"(\{\{|\}\}|\{[^{}]*\})")


class Parts(list[dict[str, Any]]):
    """A filled template that has images among its texts, as the content of a message."""


def check_braces(template: str, option: str) -> None:
    if any("{" in text or "}" in text for text in _PLACEHOLDER.split(template)[::2]):
        message = f"the {option.replace('_', ' ')} has a lone brace; write {{{{ or }}}} for one"
        raise RequestError(message, param=option)


def check_template(template: str, image_column: str | None = None) -> None:
    check_braces(template, "template")
    if not placeholders(template) and image_column is None:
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
    if isinstance(text := render_parts(template, columns, max_length, remarks, option), Parts):
        message = f"`{option}` names a column of images, but only a text can go there"
        raise RequestError(message, code="wrong_type", param=option)
    return text


def render_parts(
    template: str,
    columns: Mapping[str, Any],
    max_length: int,
    remarks: list[Remark],
    option: str = "template",
) -> str | Parts:
    """A text, unless it names a cell that has images."""
    pieces: list[Any] = _PLACEHOLDER.split(template)
    length, has_images = 0, False
    for place in range(1, len(pieces), 2):
        name = pieces[place][1:-1]
        cell = pieces[place][0] if pieces[place] in ("{{", "}}") else reach(columns, name, option)
        if is_image(cell):
            pieces[place] = images_in(cell, name) or ""
            has_images |= bool(pieces[place])
            continue
        pieces[place] = as_text(cell)
        if not pieces[place].strip():
            remarks.append(Remark("blank_cell", f"the column {name!r} is blank, and the template uses it"))
        length += len(pieces[place])
        if length > max_length:
            message = past_limit("the filled template is too long", "max_line_bytes", max_length)
            raise RequestError(message, code="line_too_long", param=option)
    return Parts(_parts(pieces)) if has_images else "".join(pieces)


def _parts(pieces: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        if not is_text:
            yield from (part_of(url) for urls in run for url in urls)
        elif text := "".join(run):
            yield {"type": "text", "text": text}


def key_in(fields: Mapping[str, Any], path: str) -> str | None:
    """The longest key that the path starts with, so a column called `meta.title` comes before `meta`."""
    if path in fields:
        return path
    ends = [step.start() for step in islice(_STEP.finditer(path), _MAX_STEPS)]
    return next((path[:end] for end in reversed(ends) if path[:end] in fields), None)


def reach(columns: Mapping[str, Any], path: str, option: str) -> Any:
    name = key_in(columns, path)
    if name is None and '"' in path:
        message = f"`{option}` has {{{path:.60}}}, which is no column; write {{{{ and }}}} for JSON's braces"
        raise RequestError(message, code="missing_column", param=option)
    value, rest = column(columns, name or path, option), path[len(name or path) :]
    while rest:
        if isinstance(value, str):
            with suppress(RequestError):
                value = json_in_cell(value)
        if (
            isinstance(value, list)
            and (item := _ITEM.match(rest))
            and -len(value) <= int(item[1]) < len(value)
        ):
            chosen, rest = value[int(item[1])], rest[item.end() :]
            value = Images([chosen]) if isinstance(value, Images) else chosen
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
