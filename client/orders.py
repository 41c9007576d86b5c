"""A job as the user asked for it: the rows, the options, and where the results go."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ..protocol.jobs import FILE_OPTIONS
from .choosing import destination_of, source_of
from .destinations import Destination
from .errors import OptionError
from .options import Options
from .sources import AtService, Source

if TYPE_CHECKING:
    from .updates import Memo


@dataclass(frozen=True, slots=True)
class Order:
    source: Source
    options: Options
    destination: Destination | None
    memo: "Memo | None" = None  # of the output that it updates


@contextmanager
def order_of(data: object, keywords: Mapping[str, Any]) -> Iterator[Order]:
    """Refuses what can be refused before an upload or a model's load. Every job starts here."""
    from .checks import check_ids, check_rows  # loads the readers of every format
    from .image_paths import image_columns, with_images_read

    options = Options.of(keywords)
    output = options.own.output
    destination = None if output is None else destination_of(output, options.export.get("format"))
    if options.export.get("csv_for") and getattr(destination, "format", None) != "csv":
        raise OptionError("`csv_for` needs an `output` in CSV.")
    if options.export.get("pairs"):
        from ..stages.recipes import kinds_with

        if options.request.get("kind") not in (kinds := kinds_with("pairs")):
            raise OptionError(f"`pairs` needs `kind` {' or '.join(kinds)}.")
    input_url, output_url = map(options.request.get, ("input_url", "output_url"))
    if (data is None) == (input_url is None):
        raise OptionError("Give either the rows or `input_url`.")
    if output_url and destination is None and (unused := options.export.keys() - options.request.keys()):
        raise OptionError(f"`{min(unused)}` is for `output`, and does not apply to `output_url`.")
    memo = None
    if options.own.update:
        from .updates import check_update, earlier_memo

        destination = check_update(options, destination)
        memo = earlier_memo(options, destination)
    image_column = next(iter(image_columns(options.request)), None)
    with nullcontext(AtService(input_url, ())) if input_url else source_of(data, image_column) as source:
        for given in source.given:
            if destination and destination.is_read_by(given):
                raise OptionError(f"The results would become a part of the input, {given}. Change `output`.")
        for file in source.files:
            if destination and file.path and destination.overwrites(file.path):
                raise OptionError(f"The results would overwrite the input, {file.place}. Change `output`.")
        with with_images_read(source, options.request) as whole:
            if whole is not source:  # whose files they were for
                request = {name: value for name, value in options.request.items() if name not in FILE_OPTIONS}
                options = replace(options, request=request)
            check_rows(whole, options.request)
            check_ids(whole, options.request)
            yield Order(whole, options, destination, memo)
