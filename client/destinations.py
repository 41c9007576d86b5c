"""Where a job's results go. `destination_of` is the one place that chooses."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..protocol.exports import ExportFormat
from .errors import OptionError, writing

FORMATS: dict[str, ExportFormat] = {"": "jsonl", ".jsonl": "jsonl", ".csv": "csv", ".parquet": "parquet"}

# Downloads the results in the shape that the user asked for. Its keywords go into the export's query.
Export = Callable[..., Iterator[bytes]]


class Destination(ABC):
    """Its `str` is what a message calls it."""

    @abstractmethod
    def write(self, export: Export) -> None: ...

    def overwrites(self, path: Path) -> bool:
        return False


@dataclass(frozen=True, slots=True)
class StandardOutput(Destination):
    format: ExportFormat

    def __str__(self) -> str:
        return "standard output"

    def write(self, export: Export) -> None:
        with writing(self):
            sys.stdout.buffer.writelines(export(format=self.format))
            sys.stdout.buffer.flush()


@dataclass(frozen=True, slots=True)
class File(Destination):
    """It appears whole or not at all, so an earlier one outlives any failure."""

    path: Path
    format: ExportFormat

    def __str__(self) -> str:
        return str(self.path)

    def overwrites(self, path: Path) -> bool:
        return self.path.exists() and self.path.samefile(path)

    def write(self, export: Export) -> None:
        with writing(self, "The results are kept, and can be written again."):
            if self.path.exists() and not self.path.is_file():  # a pipe or a device, which must stay one
                with self.path.open("wb") as file:
                    file.writelines(export(format=self.format))
                return
            target = self.path.resolve()
            partial = target.with_name(f".{target.name}.partial")
            try:
                with partial.open("wb") as file:
                    file.writelines(export(format=self.format))
                    file.flush()
                    os.fsync(file.fileno())  # some file systems tell only now that they are full
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)


def destination_of(output: str | os.PathLike[str], format: ExportFormat | None) -> Destination:
    """Refuses now what would otherwise fail after hours of work."""
    if output == "-":
        return StandardOutput(format or "jsonl")
    path = Path(output).expanduser()
    if path.is_dir():
        raise OptionError(f"{path} is a folder. Give `output` a file's name.")
    if not (format := format or FORMATS.get(path.suffix.lower())):
        raise OptionError(f"Name {path} .jsonl, .csv or .parquet, or give `format`.")
    if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise OptionError(f"Cannot write {path}: {path.parent} is not a folder that you can write to.")
    return File(path, format)
