"""Results as Parquet parts in a folder, or as one file in a bucket, with the user's own credentials."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..locations.drivers import reader_of
from ..locations.listing import would_list
from ..locations.parts import PartsFolder, claim_of, is_ours, part_name
from ..locations.urls import Location
from ..locations.whole_files import probe, write_whole
from ..protocol.exports import ExportFormat
from .destinations import KEPT, Destination, Export, memo_beside, storing
from .errors import OptionError, writing

_MEMO = "_memo"


class Parts(Destination):
    """It takes one job's results, and never gives them up for another's."""

    def __init__(self, location: Location) -> None:
        with storing():
            self._folder = PartsFolder(location)
            self._folder.check_writable()

    def __str__(self) -> str:
        return f"{self._folder.location}/"

    def is_read_by(self, given: Location) -> bool:
        return would_list(given, self._folder.location / part_name(0))

    @property
    def memo(self) -> Location:
        return self._folder.location / _MEMO

    def is_there(self) -> bool:
        return bool(self._folder.written())

    def replacing(self) -> Destination:
        return ReplacedParts(self._folder.location)

    def check_free(self) -> None:
        with storing():
            self._folder.check_free()

    def write(self, export: Export) -> None:
        """After an interruption, it goes on with the parts that are missing."""
        ranges = export.part_ranges()
        options = {name: value for name, value in export.options.items() if name != "format"}
        with storing(KEPT):
            self._folder.claim(claim_of(export.job_id, ranges, options))
            self.remember(export)
            self.forget(export)
            written = self._folder.written()
            for number, rows in enumerate(ranges):
                if part_name(number) not in written:
                    self._folder.write(number, export(format="parquet", start=rows.start, stop=rows.stop))
            self._folder.finish(len(ranges))


class ReplacedParts(Parts):
    """The new parts are written beside the folder, and take its place once they are all there."""

    def __init__(self, location: Location) -> None:
        self._path = path = Path(location.resolved().path)
        if location.scheme != "file" or os.path.ismount(path) or Path.cwd().is_relative_to(path):
            message = f"`update` cannot replace the folder {location} at once"
            raise OptionError(f"{message}. Give `output` one file, or a new folder on a disk.")
        self._new, self._old = (path.with_name(f".{path.name}.{end}") for end in ("new", "old"))
        with writing(location), storing():
            if self._old.exists() and not any(path.glob("*")):  # a crash came between the two renames
                self._old.replace(path)
            probe(Location("file", str(path.parent)))
        super().__init__(location)
        self.check_free()

    def check_free(self) -> None:
        for found in self._path.glob("*"):
            if found.is_dir() or not (found.name == _MEMO or is_ours(found.name)):
                raise OptionError(f"`update` replaces the whole of {self}, so move {found.name} out of it.")

    def write(self, export: Export) -> None:
        with writing(self, KEPT):
            for leftover in (self._new, self._old):
                shutil.rmtree(leftover, ignore_errors=True)
            try:
                Parts(Location("file", str(self._new))).write(export)
                self.check_free()
                self._path.mkdir(exist_ok=True)
                shutil.copymode(self._path, self._new)
                self._path.rename(self._old)
                self._new.rename(self._path)
            finally:
                if self._old.exists() and not self._path.exists():
                    self._old.rename(self._path)
                shutil.rmtree(self._new, ignore_errors=True)
            shutil.rmtree(self._old)


@dataclass(frozen=True, slots=True)
class FileInBucket(Destination):
    """It appears whole or not at all, so an earlier one outlives any failure."""

    location: Location
    format: ExportFormat

    def __post_init__(self) -> None:
        with storing():
            probe(self.location.parents[0])

    def __str__(self) -> str:
        return str(self.location)

    def is_read_by(self, given: Location) -> bool:
        return would_list(given, self.location)

    def write(self, export: Export) -> None:
        self.remember(export)
        with storing(KEPT):
            write_whole(self.location, export(format=self.format))
        self.forget(export)

    @property
    def memo(self) -> Location:
        return memo_beside(self.location)

    def is_there(self) -> bool:
        return reader_of(self.location).find(self.location) is not None
