"""What every reader is given, and what it gives back."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from io import BufferedReader
from typing import IO

from ..protocol.limits import Limits
from ..protocol.warnings import Remark, Warnings
from ..rows.spec import FileOptions
from ..rows.values import Storage
from .streams import BLOCK_BYTES, Chunks

Lines = Iterator[tuple[int, bytes]]  # each row's place in the file, and its JSON


@dataclass(frozen=True, slots=True)
class Source:
    stream: "BufferedReader[Chunks]"  # decompressed, and read once from front to back
    options: FileOptions
    limits: Limits
    warnings: Warnings
    cleanup: ExitStack  # closed once the rows are read

    def start(self) -> bytes:
        """The first block, until something is read."""
        return self.stream.peek(BLOCK_BYTES)

    def on_disk(self) -> IO[bytes]:
        """For a format that is not read from front to back."""
        copy = self.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self.stream, copy, BLOCK_BYTES)
        copy.seek(0)
        return copy

    def warn(self, line: int, code: str, message: str) -> None:
        self.warnings.add(line, Remark(code, message))


@dataclass(frozen=True, slots=True)
class Contents:
    lines: Lines
    column_types: str | None = None  # these two are for a file that has a schema
    column_storage: dict[str, Storage] | None = None
