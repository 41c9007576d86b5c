"""The one place that chooses a job's source, by its `data`, and its destination, by its `output`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..locations.urls import Location, LocationError
from ..protocol.exports import ExportFormat
from .destinations import Destination, File, StandardOutput
from .errors import OptionError
from .parts import FileInBucket, Parts
from .sources import Source

FORMATS: dict[str, ExportFormat] = {"": "jsonl", ".jsonl": "jsonl", ".csv": "csv", ".parquet": "parquet"}
_DATA_PATH = re.compile(r".{1,4000}\.(?:jsonl?|csv|tsv|xlsx|parquet|arrow)(?:\.gz|\.zst)?", re.IGNORECASE)


class Names(tuple[str, ...]):
    """Of files, as a command is given them. A plain list of texts may be rows."""


@contextmanager
def source_of(data: object, image_column: str | None = None) -> Iterator[Source]:
    """Whatever had to be written down for the upload is gone when the block ends."""
    if not (paths := paths_in(data)):
        from .frame_sources import frame_source

        with frame_source(data, image_column) as source:
            yield source
        return
    from .paths import files_of

    with files_of(paths, image_column) as source:
        yield source


def paths_in(data: object) -> list[str]:
    """Empty if `data` holds the rows themselves. Texts in a list are rows unless each names files of data."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, Names):
        return list(data)
    if not isinstance(data, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in data):
        return []
    if any(isinstance(item, os.PathLike) for item in data) or all(map(_names_data, data)):
        return [os.fspath(item) for item in data]
    return []


def _names_data(text: str) -> bool:
    """A mistyped name still counts, so that it is refused and not taken for a prompt."""
    one_word = not re.search(r"\s", text)
    if text.startswith(("s3://", "hf://")):
        return one_word
    if text.endswith("/"):
        return os.access(text, os.F_OK)
    return bool(_DATA_PATH.fullmatch(text)) and (one_word or os.access(text, os.F_OK))


def destination_of(output: str | os.PathLike[str], format: ExportFormat | None) -> Destination:
    """Refuses now what would otherwise fail after hours of work."""
    if output == "-":
        return StandardOutput(format or "jsonl")
    try:
        location = Location.parse(output)
    except LocationError as error:
        raise OptionError(f"`output`: {error.message}.") from None
    path, is_local = Path(location.path), location.scheme == "file"
    is_folder = path.is_dir() if is_local else not (path.suffix and location.parents)
    if is_folder or os.fspath(output).endswith("/"):
        if format not in (None, "parquet"):
            raise OptionError(
                f"The folder {location} takes Parquet parts. For {format}, give `output` a file's name."
            )
        return Parts(location)
    if not (format := format or FORMATS.get(path.suffix.lower())):
        raise OptionError(f"Name {location} .jsonl, .csv or .parquet, end it with /, or give `format`.")
    if not is_local:
        return FileInBucket(location, format)
    if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise OptionError(f"Cannot write {path}: {path.parent} is not a folder that you can write to.")
    return File(path, format)
