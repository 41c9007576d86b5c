"""Files on this machine."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .urls import Entry, Location, LocationError

BLOCK_BYTES = 1 << 20


class Disk:
    def find(self, location: Location) -> Entry | None:
        path = Path(location.path)
        with _explained("read", location):
            try:
                facts = path.stat()
            except (FileNotFoundError, NotADirectoryError):
                return Entry(location) if path.is_symlink() else None  # a broken link fails when it is read
        if stat.S_ISDIR(facts.st_mode):
            return Entry(location, is_folder=True)
        return Entry(location, size=facts.st_size, version=str(facts.st_mtime_ns))

    def children(self, folder: Location) -> list[Entry]:
        names: list[str] = []
        with _explained("list", folder), suppress(FileNotFoundError):
            names = [path.name for path in Path(folder.path).iterdir()]
        return [entry for name in names if (entry := self.find(folder / name))]

    def read(self, file: Location) -> Iterator[bytes]:
        flags = os.O_RDONLY | os.O_NONBLOCK  # opening a pipe would otherwise wait for ever
        with (
            _explained("read", file),
            os.fdopen(os.open(file.path, flags), "rb") as data,
        ):
            if not stat.S_ISREG(os.fstat(data.fileno()).st_mode):
                raise LocationError(f"{file} is not a regular file; save its rows in one", "storage_error")
            while block := data.read(BLOCK_BYTES):
                yield block

    def write(self, file: Location, chunks: Iterable[bytes]) -> None:
        folder = file.parents[0]
        with _explained("write to", folder):
            Path(folder.path).mkdir(parents=True, exist_ok=True)
            descriptor = os.open(file.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o666)
        try:
            for chunk in chunks:  # whose own errors are not this file's
                rest = memoryview(chunk)
                with _explained("write to", folder):
                    while rest:
                        rest = rest[os.write(descriptor, rest) :]
            with _explained("write to", folder):
                os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def move(self, file: Location, target: Location) -> None:
        with _explained("write", target):
            Path(file.path).replace(target.path)

    def remove(self, file: Location) -> None:
        with _explained("remove", file):
            Path(file.path).unlink(missing_ok=True)


@contextmanager
def _explained(action: str, location: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause, code = (error.strerror or str(error)).lower(), "storage_error"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause, code = f"the disk is full ({cause})", "disk_full"
        elif isinstance(error, PermissionError):
            code = "access_denied"
        raise LocationError(f"cannot {action} {location}: {cause}", code) from None
