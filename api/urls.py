"""Checks a job's `input_url` and `output_url` as it is submitted, so that a mistake costs no work."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from ..locations.listing import list_files
from ..locations.parts import PartsFolder
from ..locations.roots import Roots
from ..locations.urls import Location, LocationError
from ..protocol.errors import RequestError, printable
from ..protocol.warnings import JobWarning
from ..rows.spec import format_of
from ..settings import Settings
from ..store import parts
from ..store.sources import NewSource

_STATUS_CODES = {"url_not_allowed": 403, "output_taken": 409}


def sources_at(settings: Settings, url: str) -> tuple[list[NewSource], list[JobWarning]]:
    roots = Roots(settings.storage_roots)
    with _refusing("input_url"):
        listing = list_files([roots.locate(url)], roots.check)
    sources = [
        NewSource(
            printable(str(file.location)),
            file_format=format_of(file.location.name) if file.size else "jsonl",
            url=str(file.location),
            size=file.size,
            version=file.version,
        )
        for file in listing.files
    ]
    if listing.warning is None:
        return sources, []
    return sources, [
        JobWarning(
            "files_passed_over", printable(f"some files are {listing.warning}"), len(listing.passed_over), 0
        )
    ]


def check_folder(settings: Settings, url: str) -> None:
    with _refusing("output_url"):
        folder = PartsFolder(Roots(settings.storage_roots).locate(url))
        folder.check_free()
        folder.check_writable()


def check_unreserved(connection: Connection, url: str) -> None:
    """In the transaction that makes the job. If two still pass at once, only one gets to claim the folder."""
    wanted = Location.parse(url).resolved()
    for other in parts.reserved_urls(connection):
        reserved = Location.parse(other).resolved()
        if wanted.is_within(reserved) or reserved.is_within(wanted):
            message = f"an unfinished job will write in, above or below {url}; give another folder"
            raise RequestError(message, status_code=409, code="output_taken", param="output_url")


@contextmanager
def _refusing(param: str) -> Iterator[None]:
    try:
        yield
    except LocationError as error:
        status_code = _STATUS_CODES.get(error.code, 400)
        raise RequestError(error.message, status_code=status_code, code=error.code, param=param) from None
