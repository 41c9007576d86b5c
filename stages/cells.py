"""A row as an operation sees it: a record holds what stages added, and the row's own columns lie behind."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..protocol.errors import RequestError
from ..protocol.limits import past_limit
from ..protocol.warnings import Remark
from ..rows import templates
from ..rows.layouts.turns import as_openai
from ..rows.parsing import ParsedRow
from ..settings import Settings
from ..translation import Translator

Record = dict[str, Any]  # JSON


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
        blanks: list[Remark] = []
        cells = self._behind(record)
        text = templates.render(template, cells, self.settings.max_line_bytes, blanks, named_by)
        if blanks and not any(value == "" for value in record.values()):  # which `empty_answer` has told
            self.remarks += blanks
        self.count_text(len(text))
        return text

    def speech(self, record: Record, template: str, named_by: str) -> str | list[dict[str, Any]]:
        """As `fill`, but a template that is only `{name}` gives a column of messages as it is."""
        path = template[1:-1]
        match self.value(record, path) if templates.placeholders(template) == [path] else None:
            case str(text):
                self.count_text(len(text))
                return text
            case [{"role": str()}, *_] | [{"from": str()}, *_] as turns:
                self.count_text(len(str(turns)))
                return list(turns if "role" in turns[0] else as_openai(turns))
        return self.fill(record, template, named_by)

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
