"""Where a job's results go."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..locations.listing import would_list
from ..locations.urls import Location
from ..protocol.exports import ExportFormat
from .errors import writing


@dataclass(frozen=True, slots=True)
class Export:
    """Downloads a job's results in the shape that the user asked for."""

    job_id: str
    options: Mapping[str, Any]
    download: Callable[..., Generator[bytes, None, None]]
    part_ranges: Callable[[], list[range]]

    def __call__(self, **query: Any) -> Generator[bytes, None, None]:
        return self.download(**{**self.options, **query})


class Destination(ABC):
    """Its `str` is what a message calls it."""

    @abstractmethod
    def write(self, export: Export) -> None: ...

    def overwrites(self, path: Path) -> bool:
        return False

    def is_read_by(self, given: Location) -> bool:
        """Whether the same input would take in the results, once they are written."""
        return False

    def check_free(self) -> None:  # noqa: B027
        """Refuses a place that a new job may not have."""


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

    def is_read_by(self, given: Location) -> bool:
        return would_list(given, Location("file", str(self.path))) and not Path(given.path).is_file()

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
