"""Cuts a file's bytes into rows, in flat memory. What a row means is for `rows.py` to say."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from .limits import Limits, past_limit
from .spec import FileFormat

GZIP_MAGIC = b"\x1f\x8b"
BLOCK_BYTES = 1 << 20

Content = TypeVar("Content")


class FileError(Exception):
    """The file as a whole cannot be read, so its job fails."""

    def __init__(self, message: str, code: str, line: int | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.line = line


@dataclass(frozen=True, slots=True)
class Row:
    index: int  # place among the rows, from 0
    line: int  # place in the file, from 1; blank lines count
    data: bytes  # one line that should be a JSON object


def read_rows(chunks: Iterable[bytes], limits: Limits, file_format: FileFormat = "jsonl") -> Iterator[Row]:
    index = -1
    for index, (line, data) in enumerate(_numbered_lines(chunks, limits, file_format)):
        if index >= limits.max_rows:
            raise too_many_rows("rows", limits)
        if len(data) > limits.max_line_bytes:
            raise line_too_long(line, limits)
        yield Row(index, line, data)
    if index < 0:
        raise FileError("the file has no rows", "empty_file")


def too_many_rows(what: str, limits: Limits) -> FileError:
    return FileError(
        past_limit(f"the file has too many {what}", "max_rows", limits.max_rows), "too_many_rows"
    )


def too_many_bytes(limits: Limits) -> FileError:
    message = past_limit("the file has too many bytes unzipped", "max_file_bytes", limits.max_file_bytes)
    return FileError(message, "file_too_large")


def line_too_long(line: int, limits: Limits) -> FileError:
    message = past_limit(f"line {line} has too many bytes", "max_line_bytes", limits.max_line_bytes)
    return FileError(message, "line_too_long", line)


def _numbered_lines(
    chunks: Iterable[bytes], limits: Limits, file_format: FileFormat
) -> Iterator[tuple[int, bytes]]:
    stream = io.BufferedReader(_Chunks(_unzipped(chunks, limits)), BLOCK_BYTES)
    if file_format == "parquet":
        from .parquet_input import read_parquet  # pyarrow takes 60 MB, which most processes never need

        return read_parquet(stream, limits)
    if stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise FileError("the file is UTF-16; save it as UTF-8", "invalid_encoding", 1)
    if file_format == "jsonl":
        return _read_jsonl(stream, limits)
    from .csv_input import read_csv

    return read_csv(stream, limits, "\t" if file_format == "tsv" else _delimiter_of(stream.peek(1)))


def _delimiter_of(start: bytes) -> str:
    """Spreadsheets in many countries save "CSV" with semicolons. The header shows which it is."""
    header = b"".join(start.lstrip().splitlines()[:1])
    return max(",;\t", key=lambda delimiter: header.count(delimiter.encode()))


def _read_jsonl(stream: IO[bytes], limits: Limits) -> Iterator[tuple[int, bytes]]:
    for place, (line, data) in enumerate(without_blanks(_stripped_lines(stream, limits), bool, limits)):
        if place == 0 and data in (b"[", b"{", b"[{"):
            message = "the file is JSON spread over many lines, but JSONL has one whole object on each line"
            raise FileError(f"line {line}: {message}; `jq -c '.[]'` converts an array", "not_jsonl", line)
        yield line, data


def _stripped_lines(stream: IO[bytes], limits: Limits) -> Iterator[tuple[int, bytes]]:
    longest = limits.max_line_bytes + len(codecs.BOM_UTF8 + b"\r\n")
    for line, raw in enumerate(iter(lambda: stream.readline(longest + 1), b""), 1):
        if len(raw) > longest:
            raise line_too_long(line, limits)
        yield line, raw.removeprefix(codecs.BOM_UTF8).strip()  # joined files keep a mark on any line


def without_blanks(
    lines: Iterable[tuple[int, Content]], has_content: Callable[[Content], bool], limits: Limits
) -> Iterator[tuple[int, Content]]:
    """Blank lines are not rows, but they are limited as well: a small gzip file can hold billions."""
    blank = 0
    for line, content in lines:
        if has_content(content):
            yield line, content
        elif (blank := blank + 1) > limits.max_rows:
            raise too_many_rows("blank lines", limits)


def _unzipped(chunks: Iterable[bytes], limits: Limits) -> Iterator[bytes]:
    raw = io.BufferedReader(_Chunks(chunks))
    stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
    size = 0
    try:
        while block := stream.read(BLOCK_BYTES):
            size += len(block)
            if size > limits.max_file_bytes:
                raise too_many_bytes(limits)
            yield block
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise FileError(f"the gzip file is damaged: {error}", "invalid_gzip") from None


class _Chunks(io.RawIOBase):
    """Byte strings as a readable file. Only the last read is short, which `peek` relies on."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer):
            if not self._rest:
                if (chunk := next(self._chunks, None)) is None:
                    break
                self._rest = memoryview(chunk)
            size = min(len(self._rest), len(buffer) - filled)
            buffer[filled : filled + size] = self._rest[:size]
            self._rest = self._rest[size:]
            filled += size
        return filled
