"""Files that appear whole or not at all."""

import secrets
from collections.abc import Iterable
from contextlib import suppress

from .drivers import writer_of
from .urls import Location, LocationError

PARTIAL = ".partial"


def write_whole(file: Location, chunks: Iterable[bytes]) -> None:
    """Even while another process writes it too. An upload that is broken off would still make its object."""
    writer, partial = writer_of(file), _partial(file.parents[0], file.name)
    try:
        writer.write(partial, chunks)
        writer.move(partial, file)
    except BaseException:
        discard(partial)
        raise


def probe(folder: Location) -> None:
    """Raises what writing a file there would."""
    writer, partial = writer_of(folder), _partial(folder, "probe")
    writer.find(folder)  # some servers would make a missing bucket at the first write
    try:
        writer.write(partial, [b"batchyard"])
    except LocationError:
        discard(partial)
        raise
    writer.remove(partial)


def discard(file: Location) -> None:
    with suppress(LocationError):
        writer_of(file).remove(file)


def _partial(folder: Location, name: str) -> Location:
    """With no `.parquet` in its name, since some readers go by that alone."""
    return folder / f"_{name.partition('.')[0]}-{secrets.token_hex(4)}{PARTIAL}"
