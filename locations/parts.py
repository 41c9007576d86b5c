"""A folder that takes the Parquet parts of one job, and of no other.

Its other files are empty and have names that start with `_`, so that readers of Parquet pass them over.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence

from .drivers import writer_of
from .urls import WILDCARD, Entry, Location, LocationError
from .whole_files import PARTIAL, discard, probe, write_whole

MAX_PARTS = 100_000  # their numbers have five digits, so that their names sort
SUCCESS = "_SUCCESS"
_CLAIM = "_batchyard-"  # and what `claim_of` gives


def part_name(number: int) -> str:
    assert 0 <= number < MAX_PARTS
    return f"part-{number:05}.parquet"


def claim_of(job_id: str, ranges: Sequence[range], options: Mapping[str, object] | None = None) -> str:
    """Parts that were cut or shaped in another way must not be mixed with these, though of the same job."""
    facts = json.dumps([[rows.stop for rows in ranges], options or {}], sort_keys=True)
    return f"{job_id}-{hashlib.sha256(facts.encode()).hexdigest()[:8]}"


def is_ours(name: str) -> bool:
    """Whether writing parts makes a file of this name."""
    return bool(re.fullmatch(rf"part-\d{{5}}\.parquet|{SUCCESS}|{_CLAIM}.+|_.*\{PARTIAL}", name))


def _claimant(name: str) -> str | None:
    return name.removeprefix(_CLAIM) if name.startswith(_CLAIM) else None


def unfinished_output(names: set[str]) -> str | None:
    """The job that has yet to finish a folder with files of these names."""
    return None if SUCCESS in names else min(map(_job_of, _claims(names)), default=None)


def _job_of(claim: str) -> str:
    return claim.partition("-")[0]


def _claims(names: Iterable[str]) -> set[str]:
    return {*filter(None, map(_claimant, names))}


class PartsFolder:
    def __init__(self, location: Location) -> None:
        if WILDCARD.search(location.path) and location.scheme != "file":
            raise LocationError(f"{location} has a wildcard, but the output is one folder", "invalid_url")
        self.location = location
        self._writer = writer_of(location)

    def check_free(self) -> None:
        """This and the next refuse now what would otherwise fail after the work."""
        self._check_free(None)
        self._check_above()

    def check_writable(self) -> None:
        self._check_is_folder()
        probe(self.location)

    def claim(self, claim: str) -> None:
        """Each of two rivals writes its claim before it looks again, so at most one goes on."""
        names = self._check_free(claim)
        if _claims(names) == {claim}:
            return
        for name in sorted(names, reverse=True):
            if name == SUCCESS or _claimant(name):  # of an output whose parts were deleted
                self._writer.remove(self.location / name)
        self._writer.write(self.location / (_CLAIM + claim), [])
        try:
            self._check_free(claim, claiming=True)
            self._check_above()
        except LocationError:
            discard(self.location / (_CLAIM + claim))
            raise

    def written(self) -> set[str]:
        return {name for name in self._names() if not name.startswith(("_", "."))}

    def write(self, number: int, chunks: Iterable[bytes]) -> None:
        write_whole(self.location / part_name(number), chunks)

    def finish(self, count: int) -> None:
        """Says that all `count` parts are there, and removes what killed writers left."""
        names = self._names()
        if missing := [name for name in map(part_name, range(count)) if name not in names]:
            raise LocationError(
                f"{self.location / missing[0]} was removed after it was written", "storage_error"
            )
        for name in names:
            if name.startswith("_") and name.endswith(PARTIAL):
                self._writer.remove(self.location / name)
        self._writer.write(self.location / SUCCESS, [])

    def _names(self) -> set[str]:
        return {entry.location.name for entry in self._writer.children(self.location)}

    def _check_is_folder(self) -> None:
        """Or can become one."""
        if (found := self._writer.find(self.location)) and not found.is_folder:
            raise _taken(f"{self.location} is a file, and not a folder")

    def _check_free(self, claim: str | None, claiming: bool = False) -> set[str]:
        """The names in the folder."""
        self._check_is_folder()
        entries = self._writer.children(self.location)
        names = {entry.location.name for entry in entries}
        claims = _claims(names)
        if claims == {claim} and not claiming:
            return names
        rivals = sorted(claims - {claim})
        occupant = self._occupant(entries)
        if rivals and (occupant or claiming or SUCCESS not in names):
            held = "holds the output" if SUCCESS in names else "is taken by the unfinished output"
            raise _taken(f"{self.location} {held} of {_job_of(rivals[0])}")
        if occupant:
            raise _taken(f"{self.location} is not empty: it holds {occupant}")
        return names

    def _occupant(self, entries: list[Entry], below: bool = False) -> Location | None:
        """A file that a reader would take for a part, or the claim of a job that writes further down."""
        for entry in entries:
            name = entry.location.name
            if name.startswith(("_", ".")) and not (below and _claimant(name)):
                continue
            if (
                not entry.is_folder
                or entry.location.resolved() != entry.location.parents[0].resolved() / name
            ):
                return entry.location
            if found := self._occupant(self._writer.children(entry.location), below=True):
                return found
        return None

    def _check_above(self) -> None:
        """Parts in a folder below another job's would be read as that job's."""
        for folder in self.location.resolved().parents:
            try:
                names = [entry.location.name for entry in self._writer.children(folder)]
            except LocationError:  # the credentials may reach no higher
                return
            if claims := _claims(names):
                raise _taken(f"{self.location} is inside the output of {_job_of(min(claims))}")


def _taken(problem: str) -> LocationError:
    return LocationError(f"{problem}; give a new or empty folder", "output_taken")
