"""Chooses a file's reader, and numbers the rows that it gives."""

import io
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from ..protocol.limits import Limits
from ..protocol.warnings import Warnings
from ..rows.lines import Row
from ..rows.spec import WITH_HEADER, FileFormat, FileOptions, JobSpec
from .containers import container_of
from .csv_input import read_csv
from .errors import FileError, line_too_long, too_many_rows
from .json_input import is_spread, noting_a_wrapper, read_json
from .jsonl_input import read_jsonl
from .source import Contents, Source
from .streams import BLOCK_BYTES, Chunks, decompressed


@dataclass(frozen=True, slots=True)
class OpenFile:
    file_format: FileFormat  # what it is, whatever its name said
    contents: Contents
    rows: Iterator[Row]

    def described_in(self, spec: JobSpec) -> JobSpec:
        """`spec` with what its rows need to know of the file."""
        return replace(spec, file_format=self.file_format, column_storage=self.contents.column_storage)


@contextmanager
def open_file(
    chunks: Iterable[bytes], options: FileOptions, limits: Limits, warnings: Warnings
) -> Iterator[OpenFile]:
    stream = io.BufferedReader(Chunks(decompressed(chunks, limits)), BLOCK_BYTES)
    with ExitStack() as cleanup:
        source = Source(stream, options, limits, warnings, cleanup)
        file_format = container_of(source.start(), options.file_format)
        if source.start():  # an empty shard is of any format
            _check_options(options, file_format)
        contents = _read(source, file_format)
        yield OpenFile(file_format, contents, _numbered(contents, source))


def read_rows(chunks: Iterable[bytes], limits: Limits, file_format: FileFormat = "jsonl") -> Iterator[Row]:
    """The rows alone, of a file that needs no options."""
    with open_file(chunks, FileOptions(file_format), limits, Warnings()) as file:
        yield from file.rows


def _read(source: Source, file_format: FileFormat) -> Contents:
    """The libraries load late: pyarrow takes 60 MB, which most processes never need."""
    match file_format:
        case "parquet":
            from .parquet_input import read_parquet

            return read_parquet(source)
        case "arrow":
            from .arrow_input import read_arrow

            return read_arrow(source)
        case "xlsx":
            from .xlsx_input import read_xlsx

            return Contents(read_xlsx(source))
        case "csv" | "tsv":
            return Contents(read_csv(source))
        case "jsonl":
            lines = read_json(source) if is_spread(source.start()) else read_jsonl(source)
            return Contents(noting_a_wrapper(lines, source))


def _check_options(options: FileOptions, file_format: FileFormat) -> None:
    for name, formats in (("column_names", WITH_HEADER), ("skip_lines", WITH_HEADER), ("sheet", ("xlsx",))):
        if getattr(options, name) and file_format not in formats:
            message = f"`{name}` is for {', '.join(formats)} files, but this one is read as {file_format}"
            raise FileError(message, "invalid_option")


def _numbered(contents: Contents, source: Source) -> Iterator[Row]:
    index, limits = -1, source.limits
    for index, (line, data) in enumerate(contents.lines):
        if index >= limits.max_rows:
            raise too_many_rows("rows", limits)
        if len(data) > limits.max_line_bytes:
            raise line_too_long(line, limits)
        yield Row(index, line, data)
    if index < 0:
        causes = [warning.message for warning in source.warnings]
        raise FileError("; ".join(["the file has no rows", *causes]), "empty_file")
