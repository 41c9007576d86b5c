"""A stored row's values as their writer meant them, so that every kind of file gives the same request.

Results hand a row back as its file stored it. Only the request is made from this view.
"""

import base64
import json
import math
import struct
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from ..protocol import strict_json
from ..protocol.errors import RequestError
from ..protocol.limits import Limits
from .lines import Row

# How a column of Parquet or Arrow holds a value that JSON would hold otherwise. A container is
# {"list": items}, {"map": values} or {"struct": {name: field}}, with None for what needs no change.
Storage: TypeAlias = (
    Literal["json", "uuid", "bytes", "bool", "float16", "float32", "float64"] | dict[str, Any]
)

_MAX_CELL_DEPTH = 64
_PACKED = {"float16": "e", "float32": "f"}
_JSON_TYPES = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}


def read_object(
    row: Row, storage: Mapping[str, Storage] | None, limits: Limits, unique: bool = False
) -> tuple[Mapping[str, Any], bytes]:
    """The row's values, and the row as the strict JSON that its result hands back."""
    try:
        fields, stored = strict_json.loads(row.data, limits.max_json_depth, unique=unique), row.data
    except strict_json.NotFinite:
        fields = strict_json.loads(row.data, limits.max_json_depth, allow_nan=True, unique=unique)
        stored = strict_json.dumps(with_finite_numbers(fields))
    if not isinstance(fields, dict):
        found = _JSON_TYPES.get(type(fields), "a number")
        raise RequestError(f"the row is {found}; each row must be one JSON object", code="invalid_row")
    plain = not storage and stored is row.data
    return fields if plain else MeantValues(fields, storage or {}, limits.max_json_depth), stored


def json_in_cell(text: str) -> Any:
    """CSV has only texts, so it holds lists and objects as JSON."""
    return strict_json.loads(text.encode(errors="backslashreplace"), _MAX_CELL_DEPTH)


def check_finite(body: dict[str, Any]) -> None:
    """NaN may pass through a job, but it is neither a text nor a setting."""
    for name, value in body.items():
        try:
            strict_json.dumps(value)
        except ValueError:
            message = f"NaN or Infinity in {name!r:.100} is not a finite number; write null in its place"
            raise RequestError(message, code="invalid_json", param=name) from None


class MeantValues(Mapping[str, Any]):
    """Converts a column only when it is asked for: most are just passed through."""

    def __init__(self, stored: dict[str, Any], storage: Mapping[str, Storage], max_depth: int) -> None:
        self._values = dict(stored)
        self._unconverted = dict(storage)
        self._max_depth = max_depth

    def __getitem__(self, name: str) -> Any:
        value = self._values[name] = self._meant(self._values[name], self._unconverted.pop(name, None))
        return None if value != value else value  # NaN is how pandas says that a cell is empty

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def _meant(self, value: Any, storage: Any) -> Any:
        match None if value is None else storage:
            case {"list": items}:
                return [self._meant(item, items) for item in value]
            case {"struct": fields}:  # it has every key that any row has, and a null for those that one lacks
                return {
                    key: self._meant(item, fields.get(key)) for key, item in value.items() if item is not None
                }
            case {"map": items}:
                return {str(key): self._meant(item, items) for key, item in value}
            case "json":
                return self._parsed(value)
            case "uuid":
                return str(uuid.UUID(bytes=base64.b64decode(value)))
            case "bytes":  # some writers leave text unmarked
                with suppress(UnicodeDecodeError):
                    return base64.b64decode(value).decode()
            case "bool":
                return bool(value)
            case str(width):
                return _shortest(float(value), width)
        return value

    def _parsed(self, text: str) -> Any:
        try:
            return strict_json.loads(text.encode(), self._max_depth, allow_nan=True)
        except RequestError as error:
            raise RequestError(f"a cell of the type JSON: {error.message}", code=error.code) from None


def _shortest(number: float, width: str) -> float:
    """0.1, and not the 0.10000000149011612 that 32 bits make of it."""
    if (code := _PACKED.get(width)) and math.isfinite(number):
        for digits in range(1, 10):
            short = float(f"{number:.{digits}g}")
            with suppress(OverflowError):
                if struct.pack(f"<{code}", short) == struct.pack(f"<{code}", number):
                    return short
    return number


def with_finite_numbers(value: Any) -> Any:
    """NaN and the infinities as texts, which is how strict JSON can carry them."""
    if isinstance(value, list):
        return [with_finite_numbers(item) for item in value]
    if isinstance(value, dict):
        return {name: with_finite_numbers(item) for name, item in value.items()}
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
