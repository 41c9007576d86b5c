"""Results as Parquet parts in a folder, or as one file in a bucket, with the user's own credentials."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..locations.listing import would_list
from ..locations.parts import PartsFolder, claim_of, part_name
from ..locations.urls import Location, LocationError
from ..locations.whole_files import probe, write_whole
from ..protocol.exports import ExportFormat
from .destinations import Destination, Export
from .errors import StorageError

_KEPT = " The results are kept, and can be written again."


class Parts(Destination):
    """It takes one job's results, and never gives them up for another's."""

    def __init__(self, location: Location) -> None:
        with _writing():
            self._folder = PartsFolder(location)
            self._folder.check_writable()

    def __str__(self) -> str:
        return f"{self._folder.location}/"

    def is_read_by(self, given: Location) -> bool:
        return would_list(given, self._folder.location / part_name(0))

    def check_free(self) -> None:
        with _writing():
            self._folder.check_free()

    def write(self, export: Export) -> None:
        """After an interruption, it goes on with the parts that are missing."""
        ranges = export.part_ranges()
        options = {name: value for name, value in export.options.items() if name != "format"}
        with _writing(_KEPT):
            self._folder.claim(claim_of(export.job_id, ranges, options))
            written = self._folder.written()
            for number, rows in enumerate(ranges):
                if part_name(number) not in written:
                    self._folder.write(number, export(format="parquet", start=rows.start, stop=rows.stop))
            self._folder.finish(len(ranges))


@dataclass(frozen=True, slots=True)
class FileInBucket(Destination):
    """It appears whole or not at all, so an earlier one outlives any failure."""

    location: Location
    format: ExportFormat

    def __post_init__(self) -> None:
        with _writing():
            probe(self.location.parents[0])

    def __str__(self) -> str:
        return str(self.location)

    def is_read_by(self, given: Location) -> bool:
        return would_list(given, self.location)

    def write(self, export: Export) -> None:
        with _writing(_KEPT):
            write_whole(self.location, export(format=self.format))


@contextmanager
def _writing(remedy: str = "") -> Iterator[None]:
    try:
        yield
    except LocationError as error:
        raise StorageError(f"{error.message}.{remedy}") from None
