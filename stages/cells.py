"""A row as an operation sees it: a record holds what stages added, and the row's own columns lie behind."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ..protocol.errors import RequestError
from ..protocol.limits import past_limit
from ..protocol.warnings import Remark
from ..rows import templates
from ..rows.images import column_names, images_in, is_image
from ..rows.layouts.pictures import as_state, with_pictures
from ..rows.layouts.turns import as_openai
from ..rows.parsing import ParsedRow
from ..settings import Settings
from ..translation import Translator

Record = dict[str, Any]  # JSON
Filled = TypeVar("Filled", bound=str | templates.Parts)


@dataclass(slots=True)
class Cells:
    """`named_by` is the stage's field that names the column, for messages."""

    parsed: ParsedRow
    inputs: Mapping[str, Any]
    settings: Settings
    translator: Translator | None = None  # of the model whose worker has the row
    remarks: list[Remark] = field(default_factory=list)
    characters: int = 0  # that this stage has read

    def value(self, record: Record, path: str) -> Any:
        """None if it is null or missing."""
        if path in record:
            return record[path]
        with suppress(RequestError):
            return templates.reach(self._behind(record), path, "")
        return None

    def number(self, record: Record, path: str, named_by: str) -> float | None:
        value = self.value(record, path)
        if (number := as_number(value)) is None and not is_null(value):
            raise wrong_type(path, named_by, "number", value)
        return number

    def text(self, record: Record, path: str, named_by: str) -> str:
        value = templates.reach(self._behind(record), path, named_by)
        if not isinstance(value, str):
            raise wrong_type(path, named_by, "text", value)
        self.count_text(len(value))
        return value

    def fill(self, record: Record, template: str, named_by: str) -> str:
        return self._filled(templates.render, record, template, named_by)

    def _filled(self, render: Callable[..., Filled], record: Record, template: str, named_by: str) -> Filled:
        blanks: list[Remark] = []
        text = render(template, self._behind(record), self.settings.max_line_bytes, blanks, named_by)
        if blanks and not any(value == "" for value in record.values()):  # which `empty_answer` has told
            self.remarks += blanks
        self.count_text(
            len(text) if isinstance(text, str) else sum(len(part.get("text", "")) for part in text)
        )
        return text

    def state(self, record: Record, template: str, image_column: str | None) -> dict[str, Any]:
        """A decision's, with its assets."""
        filled = self._filled(templates.render_parts, record, template, "state")
        return as_state(filled, self._images(record, template, image_column))

    def speech(
        self, record: Record, template: str, named_by: str, image_column: str | None = None
    ) -> str | list[dict[str, Any]]:
        """As `fill`, but with images, and a template that is only `{name}` gives its messages as they are."""
        said = self._said(record, template, named_by)
        shown: str | list[dict[str, Any]] = with_pictures(said, self._images(record, template, image_column))
        return shown

    def _images(self, record: Record, template: str, image_column: str | None) -> list[str]:
        """Those that the template does not place."""
        if image_column is None:
            return []
        cells = self._behind(record)
        placed = templates.columns_in(template, cells)
        names = (name for name in column_names(image_column, cells) if name not in placed)
        return [url for name in names for url in images_in(cells.get(name), name)]

    def _said(self, record: Record, template: str, named_by: str) -> str | list[dict[str, Any]]:
        path = template[1:-1]
        match self.value(record, path) if templates.placeholders(template) == [path] else None:
            case str(text) if not is_image(text):
                self.count_text(len(text))
                return text
            case [{"role": str()}, *_] | [{"from": str()}, *_] as turns:
                self.count_text(len(str(turns)))
                return list(turns if "role" in turns[0] else as_openai(turns))
        return self._filled(templates.render_parts, record, template, named_by)

    def check_records(self, count: int) -> None:
        if count > (limit := self.settings.max_records):
            message = past_limit("the row would have too many records", "max_records", limit)
            raise RequestError(message, code="too_many_records")

    def check_size(self, kept: Sequence[Sequence[Record]]) -> None:
        """Records share their texts until they are written out, so this has to be known before that."""
        cells = (cell for records in kept for record in records for cell in record.values())
        if sum(len(cell) for cell in cells if type(cell) is str) > (limit := self.settings.max_result_bytes):
            message = past_limit("the row's records have too many bytes", "max_result_bytes", limit)
            raise RequestError(message, code="result_too_large")

    def _behind(self, record: Record) -> Mapping[str, Any]:
        return ChainMap(record, self.inputs) if record else self.inputs  # type: ignore[arg-type]

    def count_text(self, characters: int) -> None:
        """Many records that each name one long column could otherwise stand for gigabytes."""
        self.characters += characters
        if self.characters > (limit := self.settings.max_request_bytes):
            message = past_limit("the row's records make too much text", "max_request_bytes", limit)
            raise RequestError(message, code="row_too_large")


def is_null(value: Any) -> bool:
    """CSV has only the empty text for it."""
    return value is None or value == ""


def as_number(value: Any) -> float | None:
    """A text counts if it spells one, since CSV's cells and a pattern's matches are all texts."""
    if type(value) is int:
        return value
    if isinstance(value, float | str):
        with suppress(ValueError):
            return number if math.isfinite(number := float(value)) else None
    return None


def as_boolean(value: Any) -> bool | None:
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.lower())
    return value if isinstance(value, bool) else None


def wrong_type(path: str, named_by: str, wanted: str, value: Any) -> RequestError:
    found = {str: "a text", bool: "a boolean", list: "a list", dict: "an object"}.get(type(value), "a number")
    message = f"`{named_by}` needs a {wanted}, but the column {path!r} has {found}"
    return RequestError(message, code="wrong_type", param=named_by)
