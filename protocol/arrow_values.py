"""Arrow columns to JSON values and back, losing nothing.

What JSON lacks travels as text: times in ISO form, decimals as digits, bytes in base64, and `NaN`.
"""

import base64
import json
import math
from typing import Any

import pyarrow as pa
from pyarrow import types


def to_json_values(column: pa.Array) -> list[Any]:
    values: list[Any] = column.cast(_plain(column.type, pa.string())).to_pylist()
    return values if types.is_string(column.type) or types.is_integer(column.type) else _jsonable(values)


def from_json_values(values: list[Any], kind: pa.DataType) -> pa.Array:
    plain = _plain(kind, pa.time64("ns"))
    return pa.array([_restored(value, plain) for value in values], plain).cast(kind)


def _plain(kind: pa.DataType, time: pa.DataType) -> pa.DataType:
    """A type that `kind` casts to and from, whose values Python holds exactly."""
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type, time)
    if types.is_dictionary(kind):
        return _plain(kind.value_type, time)
    if types.is_struct(kind):
        return pa.struct([field.with_type(_plain(field.type, time)) for field in kind])
    if types.is_map(kind):
        return pa.map_(_plain(kind.key_type, time), _plain(kind.item_type, time))
    if types.is_nested(kind):
        return pa.large_list(_plain(kind.value_type, time))
    if types.is_duration(kind):
        return pa.int64()
    if types.is_time(kind):
        return time  # Arrow writes a time of day as text, but does not read one
    if types.is_temporal(kind) or types.is_decimal(kind):
        return pa.string()
    if types.is_fixed_size_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    return kind


def _jsonable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, dict):
        return {name: _jsonable(item) for name, item in value.items()}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _restored(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if types.is_struct(kind):
        return {field.name: _restored(value.get(field.name), field.type) for field in kind}
    if types.is_map(kind):
        return [(_restored(key, kind.key_type), _restored(item, kind.item_type)) for key, item in value]
    if types.is_nested(kind):
        return [_restored(item, kind.value_type) for item in value]
    if types.is_binary(kind):
        return base64.b64decode(value)
    if types.is_time(kind):
        return pa.scalar(f"1970-01-01 {value}").cast(pa.timestamp("ns")).value
    return float(value) if types.is_floating(kind) else value
