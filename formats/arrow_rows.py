"""Arrow's record batches as rows. Parquet files and Arrow files share this."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import pyarrow as pa

from ..protocol.limits import Limits
from ..protocol.strict_json import dumps
from .arrow_schemas import dump_types
from .arrow_values import expanded_bytes, storage_of, to_json_values
from .errors import FileError, line_too_long, too_many_bytes
from .source import Contents, Lines
from .surveys import MAX_COLUMNS

BATCH_ROWS = 128
UNREADABLE = (pa.ArrowException, OSError, ValueError, MemoryError)  # the last, for a damaged length


@contextmanager
def readable(name: str) -> Iterator[None]:
    try:
        yield
    except UNREADABLE as error:
        raise FileError(f"the {name} file cannot be read: {error}", f"invalid_{name.lower()}") from None


def check_columns(schema: pa.Schema) -> None:
    if len(set(schema.names)) < len(schema) or len(schema) > MAX_COLUMNS:
        raise ValueError(f"it may have up to {MAX_COLUMNS:,} columns, each with a name of its own")


def contents_of(schema: pa.Schema, batches: Iterator[pa.RecordBatch], name: str, limits: Limits) -> Contents:
    """`name` is the format's, for errors."""
    with readable(name):
        check_columns(schema)
        first = next((batch for batch in batches if batch.num_rows), None)
        if first is None:
            return Contents(iter(()))
        storage = {field.name: found for field in schema if (found := storage_of(field.type))}
        return Contents(_lines(chain([first], batches), name, limits), dump_types(schema, first), storage)


def _lines(batches: Iterator[pa.RecordBatch], name: str, limits: Limits) -> Lines:
    line = size = 0
    with readable(name):
        for batch in batches:
            for start in range(0, batch.num_rows, BATCH_ROWS):
                for data in _records(batch.slice(start, BATCH_ROWS), line + 1, limits):
                    line += 1
                    if (size := size + len(data)) > limits.max_file_bytes:
                        raise too_many_bytes(limits)
                    yield line, data


def _records(batch: pa.RecordBatch, line: int, limits: Limits) -> Iterator[bytes]:
    """Converts no more at once than one row may hold. `line` is the first one's."""
    if sum(map(expanded_bytes, batch.columns)) <= limits.max_line_bytes:
        names = batch.schema.names
        for cells in zip(*map(to_json_values, batch.columns), strict=True):
            yield dumps(dict(zip(names, cells, strict=True)))
    elif half := batch.num_rows // 2:
        yield from _records(batch.slice(0, half), line, limits)
        yield from _records(batch.slice(half), line + half, limits)
    else:
        raise line_too_long(line, limits)
