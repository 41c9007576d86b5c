"""Any value of a row or an answer as a person reads it: shortened for a table's cell, or whole."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...protocol.images import data_url, media_type_of_base64
from ...protocol.strict_json import json_text

CELL_CHARACTERS = 300
PICTURE = "[picture]"
_VECTOR_START = 3


class Block(NamedTuple):
    """A text or a picture, under the name of its column, its field or its speaker."""

    label: str
    text: str | None = None
    picture: str | None = None  # a `data:` URL


def blocks_of(label: str, value: Any) -> Iterator[Block]:
    if picture := _picture_in(value):
        yield Block(label, picture=picture)
        return
    match value:
        case str():
            yield Block(label, value)
        case np.ndarray():
            yield Block(label, json_text(value.tolist()))
        case {"role": str(role), **rest} if rest.keys() & {"content", "tool_calls"}:
            for name, part in sorted(rest.items(), key=lambda item: item[0] == "content"):
                if part is not None:
                    yield from blocks_of(role if name == "content" else f"{role}: {name}", part)
        case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            yield Block(label, text)
        case [_, *_] if all(map(_is_speech, value)):
            for item in value:
                yield from blocks_of(label, item)
        case _:
            yield Block(label, json_text(value))


def cell_of(value: Any) -> str | None:
    """Always a text, since a browser would round a long number."""
    if value is None:
        return None
    if isinstance(value, np.ndarray):
        return f"[{', '.join(f'{number:.3f}' for number in value[:_VECTOR_START])}, …] {len(value):,} numbers"
    text = ""
    for label, own, _ in blocks_of("", value):
        text += "\n" * bool(text) + f"{label}: " * bool(label) + (PICTURE if own is None else own)
        if len(text) > CELL_CHARACTERS:
            return text[:CELL_CHARACTERS] + "…"
    return text


def _is_speech(item: Any) -> bool:
    """A turn, or a part of one."""
    return bool(_picture_in(item)) or (isinstance(item, dict) and bool(item.keys() & {"role", "type"}))


def _picture_in(value: Any) -> str | None:
    """Only one that the row holds itself. An address stays a text, so the page asks no other host for it."""
    match value:
        case {"image_url": inner} | {"url": inner} | {"bytes": inner} | {"image": inner}:
            return _picture_in(inner)
        case str() if value.startswith("data:image/"):
            return value
        case str() if media_type_of_base64(value):
            return data_url(value)
    return None
