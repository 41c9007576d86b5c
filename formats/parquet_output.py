"""A table as Parquet, streamed one row group at a time."""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..protocol.strict_json import json_text
from .arrow_schemas import INDEX_FIELD, KeptTypes
from .arrow_values import from_json_values
from .shapes import Shape
from .tables import Added, Table

GROUP_BYTES = 4 << 20  # writing a group takes several times its size in memory

_SCALARS = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "unreal": pa.string(),
    "str": pa.string(),
}
_TOKEN = {"token": pa.string(), "bytes": pa.list_(pa.uint8()), "logprob": pa.float64()}
_ADDED = {
    "index": pa.int64(),
    "choice": pa.int32(),
    "score": pa.float64(),
    "embedding": pa.list_(pa.float32()),
    "logits": pa.list_(pa.float32()),
    "logprobs": pa.list_(pa.struct(_TOKEN | {"top_logprobs": pa.list_(pa.struct(_TOKEN))})),
    "truncated_tokens": pa.int64(),
}
_SURROGATE = re.compile("[\ud800-\udfff]")

Builder = Callable[[list[Any]], pa.Array]
Column = tuple[pa.Field, Builder]  # the header names the field


def parquet_chunks(table: Table) -> Iterator[bytes]:
    kept, holds = KeptTypes.load(table.column_types), [column.holds for column in table.added]
    header = _without_surrogates(table.header)
    columns = [*_own_columns(table, kept), *map(_added_column, table.added)]
    fields = [field.with_name(name) for name, (field, _) in zip(header, columns, strict=True)]
    builders, batches = [build for _, build in columns], table.batches
    if "index" in holds and (counted := kept.counted_index):
        place = len(table.columns) + holds.index("index")
        start, step = counted["start"], counted["step"]
        batches = ([[*row, start + step * row[place]] for row in batch] for batch in batches)
        fields.append(pa.field(INDEX_FIELD, pa.int64()))
        builders.append(partial(_array, kind=pa.int64()))
    schema = pa.schema(fields, kept.metadata(dict(zip(table.columns, header, strict=False))) or None)
    sink = io.BytesIO()

    def written() -> bytes:
        data = sink.getvalue()
        sink.seek(0)  # the writer counts its own offsets
        sink.truncate()
        return data

    # No two numbers of a vector are alike, so a dictionary of them only costs time.
    has_vectors = "embedding" in holds
    with pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=not has_vectors) as writer:
        yield written()
        for group in _row_groups(batches, builders, schema):
            writer.write_table(pa.Table.from_batches(group, schema))
            yield written()
    yield written()


def _row_groups(
    batches: Iterator[list[list[Any]]], builders: list[Builder], schema: pa.Schema
) -> Iterator[list[pa.RecordBatch]]:
    group: list[pa.RecordBatch] = []
    size = 0
    for batch in filter(None, batches):
        columns = zip(builders, zip(*batch, strict=True), strict=True)
        group.append(pa.record_batch([build(list(cells)) for build, cells in columns], schema=schema))
        if (size := size + group[-1].nbytes) >= GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _own_columns(table: Table, kept: KeptTypes) -> Iterator[Column]:
    for name, shape in table.columns.items():
        if name in kept.examples and _parquet_holds(field := kept.schema.field(name), kept.examples[name]):
            field = field if name in table.complete else field.with_nullable(True)
            yield field, partial(_typed, like=kept.examples[name])
        elif (kind := arrow_type(shape)) is not None:
            yield pa.field("", kind), partial(_array, kind=kind)
        else:
            yield pa.field("", pa.string()), _json_texts


def _added_column(column: Added) -> Column:
    if column.listed:
        items, build = _added_column(column._replace(listed=False))
        return pa.field("", pa.list_(items.type)), partial(_lists, build_items=build)
    if (kind := _ADDED.get(column.holds) if column.holds else arrow_type(column.shape)) is not None:
        return pa.field("", kind), partial(_array, kind=kind)
    return pa.field("", pa.string()), _json_texts if column.holds in (None, "tool_calls") else _texts


def _lists(cells: list[Any], build_items: Builder) -> pa.Array:
    offsets = pa.array(accumulate((len(cell or ()) for cell in cells), initial=0), pa.int32())
    items = build_items([item for cell in cells for item in cell or ()])
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array([cell is None for cell in cells]))


def _parquet_holds(field: pa.Field, example: pa.Array) -> bool:
    """An Arrow file has types that Parquet lacks."""
    try:
        column = from_json_values([None], example)
        pq.write_table(pa.table([column], pa.schema([field.with_nullable(True)])), pa.MockOutputStream())
    except (pa.ArrowException, TypeError):
        return False
    return True


def arrow_type(shape: Shape) -> pa.DataType | None:
    """None if Parquet has no type for it."""
    if isinstance(shape, list):
        items = arrow_type(shape[0])
        return None if items is None else pa.list_(items)
    if isinstance(shape, dict):
        fields = {name: arrow_type(field) for name, field in shape.items()}
        fits = fields and not any(kind is None or _SURROGATE.search(name) for name, kind in fields.items())
        return pa.struct(fields) if fits else None
    return pa.null() if shape is None else _SCALARS.get(shape)


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:
        return pa.array(_without_surrogates(values), kind)
    except (pa.ArrowInvalid, pa.ArrowTypeError):  # "NaN" among numbers
        return from_json_values(_without_surrogates(values), pa.nulls(0, kind))


def _typed(values: list[Any], like: pa.Array) -> pa.Array:
    try:
        return from_json_values(values, like)
    except UnicodeEncodeError:  # from a JSONL file among Parquet ones
        return from_json_values(_without_surrogates(values), like)


def _texts(values: list[Any]) -> pa.Array:
    return _array([None if value is None else str(value) for value in values], pa.string())


def _json_texts(values: list[Any]) -> pa.Array:
    """For a column of mixed types. As JSON, the number 7 and the text "7" stay apart."""
    return _texts([None if value is None else json_text(value) for value in values])


def _without_surrogates(values: list[Any]) -> Any:
    """Half of a surrogate pair is valid in JSON but not in UTF-8, so it is written as its escape."""
    text = json.dumps(values, ensure_ascii=False)
    return json.loads(_SURROGATE.sub(lambda match: f"\\\\u{ord(match[0]):04x}", text))
