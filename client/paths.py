"""Rows in files, folders, globs, buckets, the hub and pipes, read with the user's own credentials."""

import codecs
import hashlib
import io
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Self

from ..formats.streams import GZIP_MAGIC, ZSTD_MAGIC, Chunks
from ..locations.drivers import read_unchanged
from ..locations.listing import is_picture, list_files
from ..locations.urls import Entry, Location, LocationError
from ..protocol.strict_json import dumps
from .environment import read_settings
from .errors import InputError, writing_temporary
from .sources import BLOCK_BYTES, InputFile, Source

STANDARD_INPUT = "-"
_JSON_START = re.compile(rb'\s*([{\[]|"([^"\\\n]|\\.)*+"[ \t]*(\r?\n|$)|$)')  # or a line that is one text


@dataclass(frozen=True)
class Files(Source):
    versions: Sequence[str | None]  # for each file that is too far away to read just for its digest

    def rewritten(self, files: Sequence[InputFile], notes: Sequence[str]) -> Self:
        return replace(super().rewritten(files, notes), versions=[None] * len(files))

    def identify(self, digest: "hashlib._Hash") -> object:
        if list(self.versions) == [None]:
            return super().identify(digest)
        for file, version in zip(self.files, self.versions, strict=True):
            if version is None:
                for block in file.blocks():
                    digest.update(block)
        return [
            [Path(file.name).suffixes, file.size, version and [file.place, version]]
            for file, version in zip(self.files, self.versions, strict=True)
        ]


@contextmanager
def files_of(names: Sequence[str], image_column: str | None = None) -> Iterator[Source]:
    """With an `image_column`, they may be pictures, each of which is then a row with its path."""
    with ExitStack() as cleanup, _refusing():
        given = [Location.parse(name) for name in names if name != STANDARD_INPUT]
        pipes = [
            location for location in given if location.scheme == "file" and Path(location.path).is_fifo()
        ]
        stored = [location for location in given if location not in pipes]
        listing = list_files(stored, pictures=read_settings().max_rows if image_column else 0)
        notes = [f"Some files are {listing.warning}."] if listing.warning else []
        if image_column and any(is_picture(entry.location) for entry in listing.files):
            if len(stored) < len(names) or not all(is_picture(entry.location) for entry in listing.files):
                raise InputError("Give either pictures or files of rows, and not both.")
            rows = b"".join(dumps({image_column: str(entry.location)}) + b"\n" for entry in listing.files)
            file = _saved(io.BytesIO(rows), "pictures.jsonl", "the pictures", cleanup)
            yield Files(", ".join(names), [file], [None], notes=notes, given=given)
            return
        several = len(listing.files) + len(names) - len(given) + len(pipes) > 1
        found = [(listed(entry, several), _version(entry)) for entry in listing.files]
        for pipe in pipes:
            with Path(pipe.path).open("rb") as data:
                found.append((_saved(data, pipe.name, str(pipe), cleanup), None))
        if STANDARD_INPUT in names:
            found.insert(0, (_saved(sys.stdin.buffer, "standard input", "standard input", cleanup), None))
        # An upload needs a byte.
        found = [(file, version) for file, version in found if file.size] or found[:1]
        files, versions = zip(*found, strict=True)
        title = ", ".join(names) if several else files[0].name
        yield Files(title, files, versions, notes=notes, given=given)


def listed(entry: Entry, several: bool) -> InputFile:
    """Among several, a file is uploaded under its whole name, by which errors tell it from the others."""
    location = entry.location

    def chunks() -> Iterator[bytes]:
        with _refusing():
            yield from read_unchanged(entry)

    path = Path(location.path) if location.scheme == "file" else None
    name = str(location) if several else location.name
    return InputFile(
        name, str(location), entry.size, lambda: io.BufferedReader(Chunks(chunks())), path, location
    )


def _version(entry: Entry) -> str | None:
    return None if entry.location.scheme == "file" else entry.version


def _saved(data: IO[bytes], name: str, place: str, cleanup: ExitStack) -> InputFile:
    """A pipe can be read only once. Its copy has no name, so not even a kill leaves it behind."""
    with writing_temporary(f"a copy of {place}"):
        copy = cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(data, copy, BLOCK_BYTES)
        copy.flush()
    name += "" if Path(name).suffix else _suffix_of(os.pread(copy.fileno(), BLOCK_BYTES, 0))
    return InputFile.of_copy(copy, name, place)


def _suffix_of(start: bytes) -> str:
    """Only a name tells CSV from JSON, and a pipe has none. A binary format's first bytes outrank it."""
    is_compressed = start.startswith(GZIP_MAGIC) or ZSTD_MAGIC.match(start)
    is_json = _JSON_START.match(start.removeprefix(codecs.BOM_UTF8)) or b'\n{"' in start[:4096]
    return "" if is_compressed or is_json else ".csv"


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except LocationError as error:
        raise InputError(f"{error.message}.") from None
