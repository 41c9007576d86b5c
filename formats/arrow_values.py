"""Arrow columns to JSON values and back, losing nothing.

What JSON lacks travels as text: times in ISO form, decimals as digits, bytes in base64, and `NaN`.
"""

import base64
import operator
from collections import Counter
from itertools import accumulate, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ..rows.values import Storage, with_finite_numbers

_EXTENSIONS: dict[str, Storage] = {"arrow.json": "json", "arrow.uuid": "uuid", "arrow.bool8": "bool"}


def to_json_values(column: pa.Array) -> list[Any]:
    column = _unwrapped(column)
    kind = column.type
    if types.is_dictionary(kind):
        counts, categories = _used(column)
        by_index = dict(zip(counts, to_json_values(categories), strict=True))
        return [*map(by_index.get, column.indices.to_pylist())]
    if types.is_union(kind) or types.is_interval(kind):
        raise pa.ArrowNotImplementedError(f"JSON has no form for the type {kind}; drop or cast that column")
    if types.is_nested(kind):
        return _nested_values(column)
    if types.is_timestamp(kind) or types.is_date(kind):
        return _moments(column)
    values: list[Any] = column.cast(_plain(kind)).to_pylist()
    if types.is_binary(_plain(kind)):
        return [None if value is None else base64.b64encode(value).decode() for value in values]
    if types.is_floating(kind) and pc.all(pc.is_finite(column.cast(pa.float64()))).as_py() is False:
        return [*map(with_finite_numbers, values)]
    return values


def _moments(column: pa.Array) -> list[Any]:
    """One whose text cannot be read back, such as a database's `infinity`, stays its count of units."""
    texts = column.cast(pa.string())
    try:
        texts.cast(column.type)
    except pa.ArrowInvalid:
        if len(column) == 1:
            return [column[0].value]
        return [moment for at in range(len(column)) for moment in _moments(column.slice(at, 1))]
    return list(texts.to_pylist())


def _nested_values(column: pa.Array) -> list[Any]:
    parts = [to_json_values(part) for part in _parts(column)]
    if types.is_struct(column.type):
        names = [field.name for field in column.type]
        return [
            dict(zip(names, fields, strict=True)) if valid else None
            for valid, *fields in zip(column.is_valid().to_pylist(), *parts, strict=True)
        ]
    items = map(list, zip(*parts, strict=True)) if types.is_map(column.type) else iter(parts[0])
    lengths = pc.list_value_length(_as_list(column)).to_pylist()
    return [None if length is None else list(islice(items, length)) for length in lengths]


def expanded_bytes(column: pa.Array) -> int:
    """No more than its JSON takes, found without making it: a dictionary can repeat one huge value."""
    column = _unwrapped(column)
    kind = column.type
    if types.is_dictionary(kind):
        counts, categories = _used(column)
        if (sizes := _text_bytes(categories)) is None:
            sizes = [expanded_bytes(categories.slice(at, 1)) for at in range(len(counts))]
        return sum(count * size for count, size in zip(counts.values(), sizes, strict=True))
    if types.is_nested(kind) and not types.is_union(kind):
        return len(column) + sum(map(expanded_bytes, _parts(column)))
    return len(column) + sum(_text_bytes(column) or ())


def _text_bytes(column: pa.Array) -> list[int] | None:
    """Each cell's length, if they are texts or bytes."""
    kind = column.type
    if types.is_string_view(kind) or types.is_binary_view(kind):  # a view is 16 bytes, its length first
        views = memoryview(column.buffers()[1] or b"").cast("B")[: 16 * (column.offset + len(column))]
        lengths = views.cast("i")[4 * column.offset :: 4]
        return [*map(operator.mul, lengths, column.is_valid().to_pylist())]
    if types.is_string(kind) or types.is_large_string(kind) or types.is_binary(_plain(kind)):
        return [length or 0 for length in pc.binary_length(column).to_pylist()]
    return None


def _used(column: pa.DictionaryArray) -> tuple[Counter[int], pa.Array]:
    """How often each index occurs, and their categories in that order. A dictionary may have many more."""
    counts = Counter(column.indices.drop_null().to_pylist())
    try:
        return counts, column.dictionary.take(pa.array(list(counts), pa.int64()))
    except pa.ArrowNotImplementedError:  # of views
        categories = [column.dictionary.slice(at, 1) for at in counts]
        return counts, pa.concat_arrays([column.dictionary.slice(0, 0), *categories])


def from_json_values(values: list[Any], like: pa.Array) -> pa.Array:
    """`like` gives the type, and a dictionary's categories in their order."""
    kind = like.type
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(from_json_values(values, like.storage))
    if types.is_dictionary(kind):
        return _categories(values, like)
    if types.is_run_end_encoded(kind):
        raise pa.ArrowNotImplementedError("runs are read, but not made")
    if types.is_nested(kind):
        return _nested_array(values, like)
    if types.is_time(kind):  # Arrow writes a time of day as text, but reads only a whole timestamp
        moments = pa.array([value and f"1970-01-01 {value}" for value in values], pa.string())
        return moments.cast(pa.timestamp("ns")).cast(kind)
    plain = _plain(kind)
    if types.is_string(plain) and types.is_temporal(kind) and int in map(type, values):
        each = (pa.array([value], kind if type(value) is int else plain).cast(kind) for value in values)
        return pa.concat_arrays(list(each))
    if restore := base64.b64decode if types.is_binary(plain) else float if types.is_floating(plain) else None:
        values = [None if value is None else restore(value) for value in values]
    return pa.array(values, plain).cast(kind)


def _categories(values: list[Any], like: pa.Array) -> pa.Array:
    present = (value for value in values if value is not None)
    places = {
        value: at for at, value in enumerate(dict.fromkeys([*to_json_values(like.dictionary), *present]))
    }
    indices = pa.array([None if value is None else places[value] for value in values], like.type.index_type)
    dictionary = from_json_values(list(places), like.dictionary)
    return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=like.type.ordered)


def _nested_array(values: list[Any], like: pa.Array) -> pa.Array:
    kind, parts = like.type, _parts(like)
    mask = pa.array([value is None for value in values], pa.bool_())
    if types.is_struct(kind):
        fields = [
            from_json_values([value.get(field.name) if value else None for value in values], part)
            for field, part in zip(kind, parts, strict=True)
        ]
        return pa.StructArray.from_arrays(fields, type=kind, mask=mask)
    absent = [None] * kind.list_size if types.is_fixed_size_list(kind) else []
    lists = [absent if value is None else value for value in values]
    items: list[Any] = [item for value in lists for item in value]
    offsets = [0, *accumulate(map(len, lists))]
    if types.is_map(kind):
        keys, cells = (from_json_values([pair[side] for pair in items], parts[side]) for side in (0, 1))
        return pa.MapArray.from_arrays(offsets, keys, cells, type=kind, mask=mask)
    flat = from_json_values(items, parts[0])
    if types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(flat, type=kind, mask=mask)
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        return like.from_arrays(offsets[:-1], [*map(len, lists)], flat, type=kind, mask=mask)
    return like.from_arrays(offsets, flat, type=kind, mask=mask)


def storage_of(kind: pa.DataType) -> Storage | None:
    """None if its JSON values are just what a JSONL file would hold."""
    if isinstance(kind, pa.BaseExtensionType):
        return _EXTENSIONS.get(kind.extension_name) or storage_of(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return storage_of(kind.value_type)
    if types.is_struct(kind):
        return {"struct": {field.name: storage_of(field.type) for field in kind}}
    if types.is_map(kind):
        return {"map": storage_of(kind.item_type)}
    if types.is_nested(kind) and not types.is_union(kind):
        return {"list": items} if (items := storage_of(kind.value_type)) else None
    if types.is_floating(kind):
        return "float16" if kind.bit_width == 16 else "float32" if kind.bit_width == 32 else "float64"
    return "bytes" if types.is_binary(_plain(kind)) and not types.is_fixed_size_binary(kind) else None


def _unwrapped(column: pa.Array) -> pa.Array:
    if isinstance(column.type, pa.BaseExtensionType):
        return _unwrapped(column.storage)
    return pc.run_end_decode(column) if types.is_run_end_encoded(column.type) else column


def _parts(column: pa.Array) -> list[pa.Array]:
    """A struct's fields, a map's keys and values, or a list's items, of the rows in `column` alone."""
    if types.is_struct(column.type):
        return [column.field(place) for place in range(column.type.num_fields)]
    lists = _as_list(column)
    # Flattening to nothing would lose a dictionary's categories, and fails for an extension type.
    items = lists.flatten() if pc.sum(pc.list_value_length(lists)).as_py() else lists.values.slice(0, 0)
    return _parts(items) if types.is_map(column.type) else [items]


def _as_list(column: pa.Array) -> pa.Array:
    if not types.is_map(column.type):
        return column
    kind = pa.list_(column.values.type)
    buffers = column.buffers()[:2]
    return pa.Array.from_buffers(kind, len(column), buffers, offset=column.offset, children=[column.values])


def _plain(kind: pa.DataType) -> pa.DataType:
    """A type that a scalar `kind` casts to, whose values Python holds exactly."""
    if types.is_duration(kind):
        return pa.int64()
    if (types.is_temporal(kind) and not types.is_interval(kind)) or types.is_decimal(kind):
        return pa.string()
    if types.is_fixed_size_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    return kind
