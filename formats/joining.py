"""One schema for files whose columns differ. Types are joined only where no value changes."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter

import pyarrow as pa
from pyarrow import types

from .arrow_schemas import KeptTypes, dump_types
from .common_types import Clash, common_categories, common_type, decoded, holds
from .errors import FileError
from .parquet_output import arrow_type
from .shapes import Shape, join


@dataclass(frozen=True, slots=True)
class FileColumns:
    name: str
    shapes: Mapping[str, Shape]  # of its values; empty if it has no rows
    column_types: str | None  # only Parquet and Arrow have them


@dataclass(frozen=True, slots=True)
class _Column:
    """As one file has it."""

    file: str
    shape: Shape
    field: pa.Field | None = None  # this and the next, if the file has types
    example: pa.Array | None = None

    @property
    def type(self) -> pa.DataType | None:
        return arrow_type(self.shape) if self.field is None else self.field.type


def joined_types(files: Sequence[FileColumns]) -> str | None:
    """The `column_types` of all the rows. Columns that no file gives a type are left to their values."""
    files = [file for file in files if file.shapes]
    if len(files) == 1 or not any(file.column_types for file in files):
        return files[0].column_types if files else None
    distinct: dict[tuple[str | None, str], FileColumns] = {}
    for file in files:
        distinct.setdefault((file.column_types, repr(file.shapes)), file)
    loaded = [(file, KeptTypes.load(file.column_types)) for file in distinct.values()]
    columns: dict[str, list[_Column]] = {}
    for file, kept in loaded:
        for name, shape in file.shapes.items():
            typed = (kept.schema.field(name), kept.examples[name]) if name in kept.examples else ()
            columns.setdefault(name, []).append(_Column(file.name, shape, *typed))
    joined = [_column(name, found) for name, found in columns.items() if _is_typed(found)]
    schema = pa.schema([field for field, _ in joined], _metadata([kept.schema for _, kept in loaded]))
    return dump_types(schema, pa.record_batch([example for _, example in joined], schema=schema))


def _with_a_say(found: list[_Column]) -> list[_Column]:
    """A file in which the column is all null has none: pandas, for one, then writes it as floats."""
    filled = [column for column in found if column.shape is not None]
    return filled or [column for column in found if column.field is not None][:1]


def _is_typed(found: list[_Column]) -> bool:
    return any(column.field is not None for column in _with_a_say(found))


def _column(name: str, found: list[_Column]) -> tuple[pa.Field, pa.Array]:
    try:
        example = _example(_with_a_say(found))
    except Clash:
        raise _refusal(name, _with_a_say(found)) from None
    fields = [column.field for column in found]
    if all(field is not None and field.type == example.type for field in fields):
        return max(fields, key=attrgetter("nullable")), example
    return pa.field(name, example.type), example


def _example(columns: Sequence[_Column]) -> pa.Array:
    kinds = [column.type for column in columns]
    if any(kind is None for kind in kinds):  # JSON values of several types
        raise Clash
    plain = [*map(decoded, kinds)]
    common = reduce(common_type, plain)
    if len(set(plain)) > 1 and not holds(common, reduce(join, (column.shape for column in columns))):
        raise Clash
    if all(map(types.is_dictionary, kinds)):
        return reduce(common_categories, (column.example for column in columns))
    return pa.nulls(0, common)


def _refusal(name: str, columns: list[_Column]) -> FileError:
    def clash(some: Sequence[_Column]) -> bool:
        try:
            _example(some)
        except Clash:
            return True
        return False

    place = bisect_left(range(len(columns)), True, lo=1, key=lambda last: clash(columns[: last + 1]))
    later = columns[place]
    earlier = next((column for column in columns[:place] if clash([column, later])), columns[0])
    both = " but ".join(f"{column.type or 'of mixed types'} in {column.file}" for column in (earlier, later))
    message = f"the column {json.dumps(name, ensure_ascii=False)} is {both}, and no type holds both"
    return FileError(f"{message}; cast it in one of them, or give them to separate jobs", "columns_differ")


def _metadata(schemas: list[pa.Schema]) -> dict[bytes, bytes]:
    """The writers' notes, where they say the same of the same columns."""
    if len({frozenset((field.name, decoded(field.type)) for field in schema) for schema in schemas}) > 1:
        return {}
    notes = [{key: _note(key, value) for key, value in (schema.metadata or {}).items()} for schema in schemas]
    return {key: value for key, value in notes[0].items() if all(each.get(key) == value for each in notes)}


def _note(key: bytes, value: bytes) -> bytes:
    """Without what is true of one file alone, such as an index that is stored as a range."""
    with suppress(ValueError, LookupError, TypeError):  # not of the form we know
        if key == b"pandas":
            notes = json.loads(value)
            notes["index_columns"] = [level for level in notes["index_columns"] if isinstance(level, str)]
            for column in notes["columns"]:
                if column["pandas_type"] == "categorical":
                    column |= {"numpy_type": "int32", "metadata": None}
            return json.dumps(notes).encode()
        if key == b"huggingface":
            return json.dumps({"info": {"features": json.loads(value)["info"]["features"]}}).encode()
    return value
