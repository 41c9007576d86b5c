"""`update`: finds the memo that lies with an earlier output, so that only the rows that it lacks run."""

import gzip
import zlib
from dataclasses import dataclass

from pydantic import ValidationError

from ..locations.drivers import reader_of
from ..rows.memos import Heading
from .destinations import Destination, storing
from .errors import OptionError, cannot_update
from .options import Options
from .paths import listed
from .sources import InputFile

_STORED_AS_GIVEN = ("model", "id_column", "template", "system", "input_column")


@dataclass(frozen=True, slots=True)
class Memo:
    file: InputFile
    heading: Heading


def check_update(options: Options, destination: Destination | None) -> Destination:
    """The destination, as one that is replaced whole."""
    if "id_column" not in options.request:
        raise OptionError("`update` needs `id_column`, by which it knows a row again.")
    for name in ("limit", "sample", "dry_run", "output_url"):
        if name in options.request:
            raise OptionError(f"`update` replaces the whole of `output`, so it cannot go with `{name}`.")
    if destination is None or destination.memo is None:
        raise OptionError("`update` needs a file or a folder as `output`.")
    return destination.replacing()


def earlier_memo(options: Options, destination: Destination) -> Memo | None:
    """None if there is no output yet."""
    assert destination.memo
    with storing():
        if not destination.is_there():
            return None
        entry = reader_of(destination.memo).find(destination.memo)
    if entry is None:
        cause = f"it was not written with `id_column`, or has been parted from {destination.memo}"
        raise cannot_update(destination, cause)
    file = listed(entry, several=False)
    try:
        with file.open() as packed, gzip.open(packed) as lines:
            heading = Heading.model_validate_json(lines.readline())
    except (gzip.BadGzipFile, EOFError, zlib.error, ValidationError):
        raise cannot_update(destination, f"{file.place} is damaged") from None
    if difference := heading.difference(_as_asked(heading, options)):
        raise cannot_update(destination, difference)
    return Memo(file, heading)


def _as_asked(earlier: Heading, options: Options) -> Heading:
    """As far as that is known before the model loads. The service compares the rest."""
    params = {name: value for name, value in options.request.get("params", {}).items() if value is not None}
    params.pop("seed", None)
    plain = {name: options.request[name] for name in _STORED_AS_GIVEN if name in options.request}
    return earlier.model_copy(update={"options": earlier.options | params | plain})
