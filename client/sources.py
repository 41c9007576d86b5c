"""Where a job's rows come from."""

import hashlib
import io
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, ClassVar, Self

from ..formats.streams import Chunks
from ..locations.urls import Location
from .errors import InputError

if TYPE_CHECKING:
    import pyarrow as pa

BLOCK_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class InputFile:
    """Bytes that the client can read, as often as it needs."""

    name: str  # its suffixes tell its format
    place: str  # what a message calls it
    size: int
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    path: Path | None = None  # if it is a file of the user's on this machine
    location: Location | None = None  # where it lies, unless it is a copy

    @classmethod
    def at(cls, path: Path) -> Self:
        if not path.exists():
            raise InputError(f"There is no file {path}.")
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Save the rows in one first.")
        return cls(path.name, str(path), path.stat().st_size, lambda: path.open("rb"), path)

    @classmethod
    def of_copy(cls, copy: IO[bytes], name: str, place: str) -> Self:
        """Of a temporary file that has just been written."""
        size, read_at = copy.tell(), partial(os.pread, copy.fileno(), BLOCK_BYTES)
        starts = range(0, size, BLOCK_BYTES)
        return cls(name, place, size, lambda: io.BufferedReader(Chunks(map(read_at, starts))))

    def blocks(self, size: int = BLOCK_BYTES) -> Generator[bytes]:
        with self.open() as data:
            yield from iter(partial(data.read, size), b"")


@dataclass(frozen=True)
class Source:
    """Rows in files that the client reads and uploads. Any other kind of input overrides what differs."""

    title: str  # the job's, unless it is given a `name`
    files: Sequence[InputFile]
    notes: Sequence[str] = field(default=(), kw_only=True)  # of how they were chosen, for the user
    given: Sequence[Location] = field(default=(), kw_only=True)  # the files, folders and globs as named
    in_memory: ClassVar[bool] = False  # `run` returns its results even if it also writes them

    @property
    def image_columns(self) -> Sequence[str]:
        """Those whose paths are read even if the job names none."""
        return ()

    def rewritten(self, files: Sequence[InputFile], notes: Sequence[str]) -> Self:
        """With a copy in each file's place."""
        return replace(self, files=files, notes=[*self.notes, *notes])

    def send(self, upload: Callable[[InputFile], str]) -> dict[str, Any]:
        """The fields of POST /v1/jobs that name the input. `upload` gives a file's id."""
        file_ids = [*map(upload, self.files)]
        return {"input_file_ids": file_ids} if len(file_ids) > 1 else {"input_file_id": file_ids[0]}

    def identify(self, digest: "hashlib._Hash") -> object:
        """Feeds the rows to the digest that names a run's folder, and returns what else tells them apart."""
        (file,) = self.files
        for block in file.blocks():
            digest.update(block)
        return Path(file.name).suffixes

    def like_input(self, results: "pa.Table", options: Mapping[str, Any]) -> Any:
        """What `run` returns for the results of an export with these options."""
        return results


@dataclass(frozen=True)
class AtService(Source):
    """The service reads the job's `input_url` by itself."""

    def send(self, upload: Callable[[InputFile], str]) -> dict[str, Any]:
        return {}

    def identify(self, digest: "hashlib._Hash") -> object:
        return None
