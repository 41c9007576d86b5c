"""Chooses how a location is reached. Each driver raises LocationError, and nothing else."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from .disk import Disk
from .urls import Entry, Location, LocationError


class Reader(Protocol):
    def find(self, location: Location) -> Entry | None: ...

    def children(self, folder: Location) -> list[Entry]:
        """Empty if there is no such folder."""

    def read(self, file: Location) -> Iterator[bytes]: ...


class Writer(Reader, Protocol):
    def write(self, file: Location, chunks: Iterable[bytes]) -> None:
        """Makes the folders above it. A failure may leave the file cut short."""

    def move(self, file: Location, target: Location) -> None:
        """The target appears whole or not at all."""

    def remove(self, file: Location) -> None:
        """It need not exist."""


def reader_of(location: Location) -> Reader:
    if location.scheme == "hf":
        from .hub import Hub  # the libraries load late, since most jobs need neither

        return Hub()
    return writer_of(location)


def writer_of(location: Location) -> Writer:
    if location.scheme == "hf":
        message = f"{location} is on the hub, which is only read; write to a folder or to s3://"
        raise LocationError(message, "invalid_url")
    if location.scheme == "s3":
        from .s3 import S3

        return S3.of(location)
    return Disk()


def read_unchanged(file: Entry) -> Iterator[bytes]:
    """The bytes of the file that was listed. It is looked at afterwards too, since reading takes time."""
    reader = reader_of(file.location)

    def check() -> None:
        if reader.find(file.location) != file:
            message = f"{file.location} was changed or removed after it was listed; start the job again"
            raise LocationError(message, "input_changed")

    check()
    yield from reader.read(file.location)
    check()
