"""The files that some names stand for: files, folders and globs, in one sorted list."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..protocol.jobs import MAX_FILES
from .drivers import Reader, reader_of
from .parts import unfinished_output
from .urls import Entry, Location, LocationError

NAMES_SHOWN = 3

_HIDDEN = (".", "_", "~$")  # the last is Excel's lock
_PAPERS = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation)(\.(txt|rst|cff|html|pdf))?|.*\.md"
    r"|.*\.(crc|md5|sha1|sha256|sha512)|(md5|sha\d+)sums(\.txt)?|thumbs\.db|desktop\.ini|.*_\$folder\$",
    re.IGNORECASE,
)
_DATASETS_OWN = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}.*\.arrow")
_ABOUT_ROWS = re.compile(r"(config|manifest|meta|metadata|schema|stats)\.json", re.IGNORECASE)
# Those that no reader takes are here too, so that they are refused and not passed over.
_ROWS = re.compile(
    r".*\.(jsonl|ndjson|json|csv|tsv|xlsx?|parquet|parq|pq|arrow|feather|ipc|avro|orc)"
    r"(\.(gz|gzip|zst|zstd|bz2|xz|lz4|zip))?",
    re.IGNORECASE | re.DOTALL,
)
_PICTURE = re.compile(
    r".*\.(jpe?g|jfif|png|webp|gif|bmp|tiff?|avif|hei[cf]|jxl|jp2|svg)", re.IGNORECASE | re.DOTALL
)

Guard = Callable[[Location], object]  # raises for a place that must not be looked at


@dataclass(frozen=True, slots=True)
class Listing:
    files: list[Entry]
    passed_over: list[Location]  # they may hold rows, so the user is told

    @property
    def warning(self) -> str | None:
        if not self.passed_over:
            return None
        more = len(self.passed_over) - NAMES_SHOWN
        names = ", ".join(map(str, self.passed_over[:NAMES_SHOWN]))
        names += f" and {more:,} more" if more > 0 else ""
        return f"not read, since the name is not that of a file of rows: {names}. A glob chooses other files"


def list_files(
    locations: Iterable[Location], guard: Guard = lambda location: None, pictures: int = 0
) -> Listing:
    """A file that is named is read whatever its name. One that is named twice is read once.

    With room for so many `pictures`, a folder that has no file of rows gives those.
    """
    files: dict[Location, Entry] = {}
    others: dict[Location, Entry] = {}
    for location in locations:
        chosen, rest = _expanded(location, guard, pictures)
        files |= {entry.location.absolute(): entry for entry in chosen}
        others |= {entry.location.absolute(): entry for entry in rest}
        if len(files) > MAX_FILES + min(pictures, sum(map(is_picture, files)) if pictures else 0):
            raise _too_many(location)
    return Listing(
        [files[name] for name in sorted(files, key=str)],
        [others[name].location for name in sorted(others.keys() - files.keys(), key=str)],
    )


def would_list(location: Location, file: Location) -> bool:
    """Whether a file that is written there later would be among the files of `location`."""
    folder, pattern = location.split_pattern()
    folder, file = folder.resolved(), file.resolved()
    names = file.path.removeprefix(folder.path).strip("/").split("/")
    return file.is_within(folder) and _matches(pattern, names)


def is_picture(location: Location) -> bool:
    return bool(_PICTURE.fullmatch(location.name))


def _expanded(location: Location, guard: Guard, pictures: int) -> tuple[list[Entry], list[Entry]]:
    """The files to read, and the ones to tell of."""
    folder, pattern = location.split_pattern()
    guard(folder)
    guard(location)
    if pattern.count("**") > 2:  # matching takes time to that power
        raise LocationError(f"{location} has `**` more than twice", "invalid_url")
    reader = reader_of(location)
    if named := reader.find(location):  # `rows[1].csv` may be no pattern
        if not named.is_folder:
            return [named], []
        folder, pattern = location, []
    elif not pattern:
        raise LocationError(f"{location} does not exist", "not_found")
    found = []
    for entry in _walk(reader, guard, pattern, [folder]):
        found.append(entry)
        if len(found) > 2 * MAX_FILES + pictures:
            raise _too_many(location)
    if not found:
        problem = "matches no file of rows" if pattern else "holds no file of rows"
        raise LocationError(f"{location} {problem}", "not_found")
    rows = [entry for entry in found if _holds_rows(entry.location.name)]
    others = [entry for entry in found if not _holds_rows(entry.location.name)]
    if pictures:
        rows = rows or [entry for entry in others if is_picture(entry.location)]
        others = [entry for entry in others if not is_picture(entry.location)]
    return (rows, others) if rows else (found, [])


def _holds_rows(name: str) -> bool:
    return bool(_ROWS.fullmatch(name)) and not _ABOUT_ROWS.fullmatch(name)


def _walk(reader: Reader, guard: Guard, pattern: list[str], trail: list[Location]) -> Iterator[Entry]:
    """`trail` leads from the pattern's folder to the one that is listed."""
    children = {entry.location.name: entry for entry in reader.children(trail[-1])}
    above = [folder.name for folder in trail[1:]]
    if _matches(pattern, above):  # a glob that picks among a folder's files is taken at its word
        _check_whole(trail[-1], set(children))
    by_datasets = not {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}.isdisjoint(children)
    for name, entry in sorted(children.items()):
        if not _matches(pattern, [*above, name], partly=entry.is_folder):
            continue
        if entry.is_folder:
            guard(entry.location)
            if entry.location.resolved() not in map(Location.resolved, trail):  # a link may lead back up
                yield from _walk(reader, guard, pattern, [*trail, entry.location])
        elif not (_PAPERS.fullmatch(name) or (by_datasets and _DATASETS_OWN.fullmatch(name))):
            guard(entry.location)
            yield entry


def _matches(pattern: Sequence[str], names: Sequence[str], partly: bool = False) -> bool:
    """A folder that matches gives all that is in it. `partly`: or something below `names` might match.

    Only a segment that starts as a hidden name does matches one.
    """
    if not pattern:
        return not any(name.startswith(_HIDDEN) for name in names)
    if not names:
        return partly
    visible = not names[0].startswith(_HIDDEN)
    if pattern[0] == "**":
        return _matches(pattern[1:], names, partly) or (visible and _matches(pattern, names[1:], partly))
    fits = fnmatchcase(names[0], pattern[0]) and (visible or pattern[0].startswith(_HIDDEN))
    return fits and _matches(pattern[1:], names[1:], partly)


def _check_whole(folder: Location, names: set[str]) -> None:
    """Refuses a folder whose files are not its rows."""
    if "_delta_log" in names or ".hoodie" in names:
        message = (
            f"{folder} is a Delta or Hudi table, whose files hold deleted rows too; export it to Parquet"
        )
        raise LocationError(message, "unsupported_format")
    if job := unfinished_output(names):
        raise LocationError(f"{folder} does not hold all the parts of {job} yet", "incomplete_input")


def _too_many(location: Location) -> LocationError:
    message = f"with {location}, the job has over {MAX_FILES:,} files; join small ones, or make several jobs"
    return LocationError(message, "too_many_files")
