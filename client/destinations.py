"""Where a job's results go."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..locations.listing import would_list
from ..locations.urls import Location, LocationError
from ..locations.whole_files import discard, write_whole
from ..protocol.exports import ExportFormat
from .errors import StorageError, writing

KEPT = "The results are kept, and can be written again."


@dataclass(frozen=True, slots=True)
class Export:
    """Downloads a job's results in the shape that the user asked for."""

    job_id: str
    options: Mapping[str, Any]
    download: Callable[..., Generator[bytes, None, None]]
    part_ranges: Callable[[], list[range]]
    memo: Callable[[], Iterator[bytes]] | None = None  # of a job that has ids

    def __call__(self, **query: Any) -> Generator[bytes, None, None]:
        return self.download(**{**self.options, **query})


class Destination(ABC):
    """Its `str` is what a message calls it."""

    @abstractmethod
    def write(self, export: Export) -> None: ...

    @property
    def memo(self) -> Location | None:
        """Where the memo of its answers goes. Only what can be updated has one, and the next two."""
        return None

    def is_there(self) -> bool:
        return False

    def replacing(self) -> "Destination":
        """The same place, but for results that take over from what is there."""
        return self

    def remember(self, export: Export) -> None:
        """Comes before the results, since a memo is true of its answers whichever output it lies with."""
        if self.memo and export.memo:
            with storing(KEPT):
                write_whole(self.memo, export.memo())

    def forget(self, export: Export) -> None:
        """Comes after the results. Those of a job without ids cannot be updated."""
        if self.memo and not export.memo:
            discard(self.memo)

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

    @property
    def memo(self) -> Location | None:
        is_stream = self.path.exists() and not self.path.is_file()
        return None if is_stream else memo_beside(Location("file", str(self.path.resolve())))

    def is_there(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    def write(self, export: Export) -> None:
        with writing(self, KEPT):
            if self.path.exists() and not self.path.is_file():  # a pipe or a device, which must stay one
                with self.path.open("wb") as file:
                    file.writelines(export(format=self.format))
                return
            self.remember(export)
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
            self.forget(export)


def memo_beside(file: Location) -> Location:
    return file.parents[0] / f".{file.name}.memo"


@contextmanager
def storing(remedy: str = "") -> Iterator[None]:
    try:
        yield
    except LocationError as error:
        raise StorageError(f"{error.message}. {remedy}".strip()) from None
