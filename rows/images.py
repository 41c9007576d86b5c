"""The images that a row's cells hold, as the URLs that a request gives them by."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..protocol.errors import RequestError
from ..protocol.images import bad_image, data_url, is_url, media_type_of_base64
from ..protocol.warnings import Remark
from .values import json_in_cell

# A client that has read the paths in a column NAME sends the files in this one. No result hands it back.
ATTACHED = "batchyard.images."
_OF_AN_IMAGE = frozenset({"bytes", "path", "error"})  # Hugging Face's two, and why a client has no bytes


class Images(list[str]):
    """A cell that is known to hold images, as their URLs."""


def column_names(image_column: str | None, columns: Mapping[str, Any]) -> list[str]:
    """What is no column's name may be several, with commas."""
    if image_column is None:
        return []
    return [image_column] if image_column in columns else [name.strip() for name in image_column.split(",")]


def with_images(
    columns: Mapping[str, Any], image_column: str | None, remarks: list[Remark], *, is_table: bool
) -> Mapping[str, Any]:
    """The row with `Images` in each column that the job names, or that files are attached to."""
    attached = [name.removeprefix(ATTACHED) for name in columns if name.startswith(ATTACHED)]
    if not (names := [*column_names(image_column, columns), *attached]):
        return columns
    for name in (name for name in names if name not in columns):
        message = f"the column {name!r:.80}, which `image_column` names, is missing"
        if is_table:
            raise RequestError(message, code="missing_column", param="image_column")
        remarks.append(Remark("no_image_column", f"{message}, so the row has no image from it"))
    cells = {name: images_in(columns.get(ATTACHED + name) or columns.get(name), name) for name in names}
    return ChainMap(cells, columns)  # type: ignore[arg-type]


def items_of(cell: Any) -> list[Any]:
    """One for each image."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(RequestError):
            cell = json_in_cell(cell)
    items = cell if isinstance(cell, list) else [cell]
    return [item for item in items if not _is_empty(item)]


def _is_empty(item: Any) -> bool:
    if isinstance(item, dict):
        return all(value is None for value in item.values())
    return not item.strip() if isinstance(item, str) else item is None or bool(item != item)


def path_in(item: Any) -> str | None:
    """If that is all that there is of the image."""
    if isinstance(item, dict) and item.get("bytes") is None:
        item = item.get("path")
    return item if isinstance(item, str) and not (is_url(item) or media_type_of_base64(item)) else None


def images_in(cell: Any, column: str) -> Images:
    return cell if isinstance(cell, Images) else Images(url_of(item, column) for item in items_of(cell))


def url_of(item: Any, column: str) -> str:
    match item:
        case {"error": str(cause)}:
            raise bad_image(f"the column {column!r:.80}: {cause:.400}")
        case {"bytes": str(text)}:
            return text if text.startswith("data:") else data_url(text)
        case {"url": str(text)} | {"path": str(text)} | str(text):
            if is_url(text):
                return text
            if media_type_of_base64(text):
                return data_url(text)
            raise bad_image(
                f"the column {column!r:.80} has {text!r:.100}, which is neither an image of a known type nor "
                "a URL. The service reads no path; the client does, with `image_column` (--image-column)"
            )
    raise bad_image(f"the column {column!r:.80} has {item!r:.60}, which is no image")


def is_image(cell: Any) -> bool:
    """Beyond doubt, whatever its column is called. A path or a link may well be just a text."""
    match cell:
        case str():
            return cell.startswith("data:image/") or media_type_of_base64(cell) is not None
        case Images():
            return True
        case list():
            return any(not isinstance(item, list) and is_image(item) for item in cell[:4])
        case {"bytes": str(text)} if cell.keys() <= _OF_AN_IMAGE:
            return is_image(text)
        case {"bytes": None, "error": str()}:
            return set(cell) <= _OF_AN_IMAGE
    return False


def part_of(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def urls_in(body: Mapping[str, Any]) -> Iterator[str]:
    """Those of a request's images, before it has been checked, or of the columns that stages read."""
    for turns in (body.get("messages"), body.get("input")):
        for turn in turns if isinstance(turns, list) else ():
            if not isinstance(turn, dict):
                break
            parts = turn.get("content") or turn.get("output")
            for part in parts if isinstance(parts, list) else ():
                match part:
                    case {"image_url": {"url": str(url)} | str(url)}:
                        yield url
    for asset in assets.values() if isinstance(assets := body.get("assets"), dict) else ():
        match asset:
            case {"data_base64": str(text)} | str(text):
                yield text if is_url(text) else data_url(text)
    for name, cell in columns.items() if isinstance(columns := body.get("columns"), dict) else ():
        with suppress(RequestError):
            yield from images_in(cell, name) if is_image(cell) else urls_in({"messages": cell})
