"""Puts a row's images into its prompt, where the prompt has places for them, or else before its text."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from ...protocol.errors import RequestError
from ...protocol.images import is_url
from .. import images
from ..images import part_of
from ..spec import JobSpec
from ..templates import Parts
from . import table
from .cells import Cells
from .turns import is_conversation, turn

MARKER = "<image>"  # LLaVA's and LLaMA-Factory's
_SOURCES = ("url", "image", "path", "base64")  # of a part, in transformers' chats


def images_of_row(cells: Cells, spec: JobSpec, *, named: bool) -> list[str]:
    """Those that no template has placed. Beside a prompt that the user `named`, only `image_column`'s."""
    names = images.column_names(spec.image_column, cells.columns)
    if not names and spec.takes_images:
        names = _found(cells, spec)
        if named and (missed := [name for name in names if name.lower() not in cells.used]):
            remedy = "name it in the template, or in `image_column` (--image-column)"
            cells.remark("unused_column", f"the model does not get {cells.quoted(*missed)}; {remedy}")
        names = [] if named else names
    names = [name for name in names if name.lower() not in cells.used]
    cells.used.update(map(str.lower, names))
    return [url for name in names for url in images.images_in(cells.columns.get(name), name)]


def _found(cells: Cells, spec: JobSpec) -> list[str]:
    """A data set's usual columns, or else any that plainly hold images."""
    if usual := [cells.names[name] for name in table.IMAGE_COLUMNS if name in cells]:
        return [name for name in usual if _may_be_images(cells.columns[name])]
    slow = {name for name, kind in (spec.column_storage or {}).items() if "float" in str(kind)}  # to convert
    own = (name for name in cells.columns if name not in slow and not name.startswith(images.ATTACHED))
    return [name for name in own if images.is_image(cells.columns[name])]


def _may_be_images(cell: Any) -> bool:
    """A bare name is left to the warning that a column is unused, since it may be the row's own data."""
    items = images.items_of(cell)
    return images.is_image(items) or any(
        isinstance(item, dict) or (isinstance(item, str) and is_url(item)) for item in items
    )


def with_pictures(value: Any, urls: Sequence[str], *, last: bool = False) -> Any:
    """A text or a conversation as one that shows the images: in the user's first turn, or the `last`."""
    if isinstance(value, Parts) or (urls and isinstance(value, str)):
        value = [turn("user", list(value) if isinstance(value, Parts) else value)]
    if not is_conversation(value) or not (urls or any(map(_has_parts, value))):
        return value
    turns = [_with_places(each, markers=bool(urls)) for each in value]
    places = [
        (each["content"], at)
        for each in filter(_has_parts, turns)
        for at, part in enumerate(each["content"])
        if isinstance(part, dict) and part.get("type") == "image"
    ]
    if places:
        numbers = [parts[at].get("index") for parts, at in places]
        numbers = numbers if all(type(number) is int for number in numbers) else [*range(len(places))]
        if set(numbers) != set(range(len(urls))):
            message = (
                f"the prompt has {len(places):,} places for images, but the row has {len(urls):,}; "
                "`image_column` (--image-column) names their column"
            )
            raise RequestError(message, code="invalid_input", param="image_column")
        for (parts, at), number in zip(places, numbers, strict=True):
            parts[at] = part_of(urls[number])
    elif urls:
        asking = [
            at for at, each in enumerate(turns) if isinstance(each, dict) and each.get("role") == "user"
        ]
        if not asking:
            raise RequestError("the conversation has no user's turn for the images", code="invalid_input")
        at = asking[-1 if last else 0]
        turns[at] = turns[at] | {"content": [*map(part_of, urls), *_parts(turns[at].get("content"))]}
    return turns


def _has_parts(each: Any) -> bool:
    return isinstance(each, dict) and isinstance(each.get("content"), list)


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def _with_places(each: Any, *, markers: bool) -> Any:
    """A copy, in which a part of the type `image` is only a place, since one with its image is OpenAI's."""
    if _has_parts(each):
        return each | {"content": [*map(_as_openai, each["content"])]}
    match each:
        case {"role": "user", "content": str(text)} if markers and MARKER in text:
            first, *rest = map(_parts, text.split(MARKER))
            return each | {"content": first + [part for own in rest for part in ({"type": "image"}, *own)]}
    return each


def _as_openai(part: Any) -> Any:
    if not isinstance(part, dict) or part.get("type") != "image":
        return part
    source = next((part[key] for key in _SOURCES if part.get(key) is not None), None)
    return part if source is None else part_of(images.url_of(source, "content"))


def as_input_items(value: Any) -> Any:
    """/v1/responses has other names for the parts of a turn."""

    def renamed(part: Any) -> Any:
        match part:
            case {"type": "image_url", "image_url": dict(image)}:
                return {"type": "input_image", "image_url": image.get("url"), "detail": image.get("detail")}
            case {"type": "text"}:
                return part | {"type": "input_text"}
        return part

    if not is_conversation(value):
        return value
    return [
        each | {"content": [*map(renamed, each["content"])]} if _has_parts(each) else each for each in value
    ]


def as_state(value: Any, urls: Sequence[str]) -> dict[str, Any]:
    """A decision's `state` and `assets`: a placeholder stands in the text for each image."""
    if not urls and not isinstance(value, Parts):
        return {"state": value}
    is_text = isinstance(value, str | Parts)
    parts = [*map(part_of, urls), *(_parts(value) if is_text else ())]
    names = _unused_names(str([part.get("text") for part in parts] if is_text else value))
    texts, assets = [], {}
    for part in parts:
        texts.append(part["text"] if "text" in part else next(names))
        if "text" not in part:
            assets[texts[-1]] = part["image_url"]["url"]
    return {"state": "".join(texts) if is_text else [*texts, value], "assets": assets}


def _unused_names(text: str) -> Iterator[str]:
    return (name for number in count(1) if (name := f"<img-{number}>") not in text)
