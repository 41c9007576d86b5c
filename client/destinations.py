"""Where a job's results go."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from ..cli.terminal import CommandError

ExportFormat = Literal["jsonl", "csv", "parquet"]
FORMATS: dict[str, ExportFormat] = {"": "jsonl", ".jsonl": "jsonl", ".csv": "csv", ".parquet": "parquet"}


@dataclass(frozen=True, slots=True)
class Output:
    path: Path | None  # None: standard output
    format: ExportFormat
    pairs: bool

    @classmethod
    def checked(cls, path: Path | None, format: ExportFormat | None, pairs: bool) -> Self:
        """Refuses now what would otherwise fail after hours of work."""
        if path is None or str(path) == "-":
            return cls(None, format or "jsonl", pairs)
        if not (format := format or FORMATS.get(path.suffix.lower())):
            raise CommandError(f"Name {path} .jsonl, .csv or .parquet, or give --format.")
        if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise CommandError(f"Cannot write {path}: {path.parent} is not a folder that you can write to.")
        return cls(path, format, pairs)

    def write(self, chunks: Iterable[bytes]) -> None:
        """A file appears whole or not at all."""
        if self.path is None:
            sys.stdout.buffer.writelines(chunks)
            sys.stdout.buffer.flush()
        elif self.path.exists() and not self.path.is_file():  # a pipe or a device, which must stay one
            _write(self.path, chunks)
        else:
            target = self.path.resolve()
            partial = target.with_name(f".{target.name}.partial")
            try:
                _write(partial, chunks)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(chunks)
