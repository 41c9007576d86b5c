"""A Parquet file's records as rows."""

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ..protocol.errors import RequestError
from ..protocol.limits import Limits
from .arrow_rows import BATCH_ROWS, UNREADABLE, check_columns, contents_of, readable
from .errors import line_too_long, too_many_bytes, too_many_rows
from .source import Contents, Source
from .streams import BLOCK_BYTES

MAGIC = b"PAR1"
MAX_FOOTER_BYTES = 64 << 20
BATCH_BYTES = 32 << 20  # what a batch would take if every cell were its column's whole dictionary


def check_footer(chunks_backwards: Iterable[bytes]) -> None:
    """Reads only the footer, which ends with its own length and the magic."""
    tail = b""
    for chunk in chunks_backwards:
        tail = chunk + tail
        needed = 8 + int.from_bytes(tail[-8:-4], "little")
        if len(tail) >= 8 and (not tail.endswith(MAGIC) or len(tail) >= min(needed, MAX_FOOTER_BYTES)):
            break
    try:
        check_columns(pq.read_schema(pa.BufferReader(MAGIC + tail)))
    except UNREADABLE as error:
        raise RequestError(f"the file is not readable Parquet: {error}", param="input_file_id") from None


def read_parquet(source: Source) -> Contents:
    copy = source.on_disk()
    with readable("Parquet"):
        file = pq.ParquetFile(copy)
        _check_chunks(file.metadata, copy.seek(0, io.SEEK_END))
        _check_sizes(file.metadata, source.limits)
        schema = file.schema_arrow
    return contents_of(schema, _batches(copy, file.metadata), "Parquet", source.limits)


class _WantsData(Exception):
    pass


class _NoData(io.RawIOBase):
    """A file of which only the size can be known."""

    def __init__(self, size: int) -> None:
        self._size = size

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._size

    def read(self, size: int = -1) -> bytes:
        raise _WantsData


def _check_chunks(metadata: pq.FileMetaData, size: int) -> None:
    """A look at a damaged column chunk's metadata aborts the process, where pyarrow's reader raises an error.

    The reader looks at all of a row group's chunks before it wants any data, so it goes first, and that far.
    """
    file = pq.ParquetFile(_NoData(size), metadata=metadata, buffer_size=BLOCK_BYTES, pre_buffer=False)
    for place in _filled_groups(metadata):
        with suppress(_WantsData):
            next(file.iter_batches(1, row_groups=[place], use_threads=False), None)


def _filled_groups(metadata: pq.FileMetaData) -> list[int]:
    return [place for place in range(metadata.num_row_groups) if metadata.row_group(place).num_rows > 0]


def _check_sizes(metadata: pq.FileMetaData, limits: Limits) -> None:
    """The footer tells of most input past a limit, before anything is decompressed."""
    if metadata.num_rows > limits.max_rows:
        raise too_many_rows("rows", limits)
    line, size = 1, 0
    for group in map(metadata.row_group, _filled_groups(metadata)):
        chunks = _chunks(group)
        if (size := size + sum(chunk.total_uncompressed_size for chunk in chunks)) > limits.max_file_bytes:
            raise too_many_bytes(limits)
        if sum(chunk.num_values for chunk in chunks) > group.num_rows * limits.max_line_bytes:
            raise line_too_long(line, limits)
        line += group.num_rows


def _batches(copy: IO[bytes], metadata: pq.FileMetaData) -> Iterator[pa.RecordBatch]:
    """A few bytes can repeat a huge value in every cell, so a large dictionary makes batches short.

    Where even one row's lists could be too much, the dictionary stays one until the row is measured.
    """
    for place in _filled_groups(metadata):
        group = metadata.row_group(place)
        rows = group.num_rows
        worst = [_dictionary_bytes(chunk) * chunk.num_values // rows for chunk in _chunks(group)]
        packed = [leaf for leaf, size in enumerate(worst) if size > BATCH_BYTES]
        row_bytes = max([group.total_byte_size // rows, *(size for size in worst if size <= BATCH_BYTES), 1])
        file = pq.ParquetFile(
            copy, metadata=metadata, read_dictionary=packed, buffer_size=BLOCK_BYTES, pre_buffer=False
        )
        batch_rows = min(max(BATCH_BYTES // row_bytes, 1), BATCH_ROWS)
        yield from file.iter_batches(batch_rows, row_groups=[place], use_threads=False)


def _chunks(group: pq.RowGroupMetaData) -> list[pq.ColumnChunkMetaData]:
    return [*map(group.column, range(group.num_columns))]


def _dictionary_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """An estimate, which takes the dictionary to be compressed as well as the rest."""
    if chunk.physical_type != "BYTE_ARRAY" or not chunk.has_dictionary_page:
        return 0
    share = (chunk.data_page_offset - chunk.dictionary_page_offset) / max(chunk.total_compressed_size, 1)
    return int(share * chunk.total_uncompressed_size)
