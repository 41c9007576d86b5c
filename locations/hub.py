"""Files of a repository on the Hugging Face hub, with the token of this process."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx2
from huggingface_hub import HfFileSystem
from huggingface_hub.errors import HfHubHTTPError

from .urls import Entry, Location, LocationError

BLOCK_BYTES = 1 << 20


class Hub:
    def __init__(self) -> None:
        self._files = HfFileSystem(skip_instance_cache=True)  # a kept one would keep its old listings

    def find(self, location: Location) -> Entry | None:
        with _explained("read", location):
            self._files.resolve_path(location.path)  # says whether the repository or the revision is missing
            with suppress(FileNotFoundError):
                return _entry(location, self._files.info(location.path))
        return None

    def children(self, folder: Location) -> list[Entry]:
        with _explained("list", folder):
            self._files.resolve_path(folder.path)
            with suppress(FileNotFoundError):
                found: list[Any] = self._files.ls(folder.path, detail=True)
                return [_entry(folder / facts["name"].rpartition("/")[2], facts) for facts in found]
        return []

    def read(self, file: Location) -> Iterator[bytes]:
        with _explained("read", file), self._files.open(file.path, "rb", block_size=0) as data:
            while block := data.read(BLOCK_BYTES):
                yield block


def _entry(location: Location, facts: dict[str, Any]) -> Entry:
    if facts["type"] == "directory":
        return Entry(location, is_folder=True)
    return Entry(location, size=facts["size"], version=facts.get("blob_id") or facts.get("xet_hash") or "")


@contextmanager
def _explained(action: str, location: Location) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        cause = (
            "no such repository or revision; a data set's URL starts with hf://datasets/, "
            "and a private one needs HF_TOKEN"
        )
        raise LocationError(f"cannot {action} {location}: {cause}", "not_found") from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403):
            cause = "access is denied; check HF_TOKEN, and that its owner has accepted the repository's terms"
            raise LocationError(f"cannot {action} {location}: {cause}", "access_denied") from None
        message = f"cannot {action} {location}: the hub answered {status}"
        raise LocationError(message, "storage_error", passing=status == 429 or status >= 500) from None
    except (httpx2.HTTPError, OSError, ValueError, NotImplementedError) as error:  # the last two: a bad name
        message = f"cannot {action} {location}: {' '.join(str(error).split())}"
        raise LocationError(message, "storage_error", isinstance(error, httpx2.TransportError)) from None
