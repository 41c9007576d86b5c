"""Objects in S3, or in a server that speaks its protocol, with the credentials of this process."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Self

import pyarrow as pa
import pyarrow.fs

from .urls import Entry, Location, LocationError

BLOCK_BYTES = 8 << 20  # each is a request
TIMEOUT_SECONDS = 60
CONNECT_SECONDS = 10

_KEYS = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
_CAUSES = {
    "NO_SUCH_BUCKET": ("the bucket does not exist", "not_found"),
    "SIGNATURE_DOES_NOT_MATCH|INVALID_ACCESS_KEY_ID|ExpiredToken|InvalidToken": (
        f"the credentials are wrong or have expired; {_KEYS}",
        "access_denied",
    ),
    "ACCESS_DENIED": (
        f"access is denied, so the credentials are wrong or lack the right; {_KEYS}",
        "access_denied",
    ),
    "PermanentRedirect|HTTP status 301|AuthorizationHeaderMalformed": (
        "the bucket is in another region; check AWS_REGION",
        "storage_error",
    ),
}
_PASSING = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|_TIMEOUT|_UNAVAILABLE|INTERNAL_FAILURE|status 5\d\d"
)


class S3:
    def __init__(self, files: pyarrow.fs.FileSystem) -> None:
        self._files = files

    @classmethod
    def of(cls, location: Location) -> Self:
        variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_") and item[1])
        with _explained("reach", location):
            return cls(_connect(location.path.partition("/")[0], variables))

    def find(self, location: Location) -> Entry | None:
        with _explained("read", location):
            found = self._files.get_file_info(location.path)
        if found.type == pyarrow.fs.FileType.NotFound:
            self.children(location)  # only a listing tells of a missing bucket
            return None
        return _entry(found)

    def children(self, folder: Location) -> list[Entry]:
        with _explained("list", folder), suppress(FileNotFoundError):
            return [*map(_entry, self._files.get_file_info(pyarrow.fs.FileSelector(folder.path)))]
        return []

    def read(self, file: Location) -> Iterator[bytes]:
        with _explained("read", file), self._files.open_input_file(file.path) as data:
            while block := data.read(BLOCK_BYTES):
                yield block

    def write(self, file: Location, chunks: Iterable[bytes]) -> None:
        folder = file.parents[0]
        with _explained("write to", folder):
            stream = self._files.open_output_stream(file.path, compression=None)
        try:
            for chunk in chunks:  # whose own errors are not this file's
                with _explained("write to", folder):
                    stream.write(chunk)
        except BaseException:
            with suppress(OSError):
                stream.close()
            raise
        with _explained("write to", folder):
            stream.close()

    def move(self, file: Location, target: Location) -> None:
        with _explained("write", target):
            self._files.move(file.path, target.path)

    def remove(self, file: Location) -> None:
        with _explained("remove", file), suppress(FileNotFoundError):
            self._files.delete_file(file.path)


@lru_cache(maxsize=32)
def _connect(bucket: str, variables: frozenset[tuple[str, str]]) -> pyarrow.fs.FileSystem:
    """The SDK reads the credentials as a client is made, so other variables get another client."""
    given = dict(variables)
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
    return pyarrow.fs.S3FileSystem(
        endpoint_override=endpoint and endpoint.rstrip("/"),
        region=region or ("us-east-1" if endpoint else pyarrow.fs.resolve_s3_region(bucket)),
        request_timeout=TIMEOUT_SECONDS,
        connect_timeout=CONNECT_SECONDS,
        background_writes=False,  # a slow server must slow the writer, and not fill its memory
        allow_delayed_open=True,  # a small file is one request
    )


def _entry(found: pyarrow.fs.FileInfo) -> Entry:
    location = Location("s3", found.path)
    if not found.is_file:
        return Entry(location, is_folder=True)
    return Entry(location, size=found.size, version=str(found.mtime_ns // 10**9))  # only a listing has more


@contextmanager
def _explained(action: str, location: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        said = " ".join(str(error).rpartition("AWS Error ")[2].split())
        for pattern, (cause, code) in _CAUSES.items():
            if re.search(pattern, said):
                raise LocationError(f"cannot {action} {location}: {cause}", code) from None
        passing = bool(_PASSING.search(said))
        if "NETWORK_CONNECTION" in said:
            said = f"the server does not answer ({said.rpartition(': ')[2]}); check AWS_ENDPOINT_URL"
        raise LocationError(f"cannot {action} {location}: {said}", "storage_error", passing) from None
