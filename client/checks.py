"""A look at an input's first rows, which finds the commonest mistakes before an upload or a model's load."""

from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from typing import Any

from ..formats.errors import FileError
from ..formats.reading import OpenFile, open_file
from ..protocol.bodies import BODY_TYPES, check_params
from ..protocol.errors import RequestError
from ..protocol.jobs import FILE_OPTIONS
from ..protocol.warnings import Warnings
from ..rows.lines import Row
from ..rows.parsing import parse_row
from ..rows.spec import ENDPOINTS, FileOptions, JobSpec, format_of
from ..settings import Settings
from .environment import read_settings
from .errors import InputError, OptionError
from .sources import InputFile, Source

SAMPLE_ROWS = 1000
_NAMING_COLUMNS = {"input_column", "template", "response_columns"}


def check_rows(source: Source, request: Mapping[str, Any]) -> None:
    """Refuses rows that all lack their input, whatever kind the model turns out to be."""
    settings = read_settings()
    for file in source.files[:1]:
        _check_columns(file, request, settings)


def check_fields(request: Mapping[str, Any], settings: Settings) -> None:
    """Refuses `params` that no route takes. The API would too, but only once the model has loaded."""
    params = {name: value for name, value in request.get("params", {}).items() if name != "reward_model"}
    routes = ENDPOINTS[request["kind"]] if "kind" in request else BODY_TYPES
    refusals = []
    # The route that knows most of the names has the most useful complaint.
    for route in sorted(routes, key=lambda route: len(params.keys() - BODY_TYPES[route].model_fields.keys())):
        try:
            return check_params(route, params, settings.max_n)
        except RequestError as refusal:
            refusals.append(refusal.message)
    raise OptionError(refusals[0])


def _check_columns(file: InputFile, request: Mapping[str, Any], settings: Settings) -> None:
    warnings = Warnings()
    opened, rows = first_rows(file, SAMPLE_ROWS, request, settings, warnings)
    columns = {name: request[name] for name in request.keys() & _NAMING_COLUMNS}
    specs = [
        opened.described_in(JobSpec(kind, request["model"], endpoint, **columns))
        for kind in ([request["kind"]] if "kind" in request else ENDPOINTS)
        for endpoint in ([request["endpoint"]] if "endpoint" in request else ENDPOINTS[kind][:1])
    ]
    errors = (parse_row(row, spec, settings).error for spec in specs for row in rows)
    first = next(errors)
    if first and all(error and error.code == "missing_column" for error in (first, *errors)):
        causes = [f"- line {warning.first_line}: {warning.message}" for warning in warnings]
        raise InputError(" ".join([f"{file.place}: {first.message}", *causes]))


def first_rows(
    file: InputFile, count: int, given: Mapping[str, Any], settings: Settings, warnings: Warnings
) -> tuple[OpenFile, list[Row]]:
    options = FileOptions(
        format_of(file.name), **{name: given[name] for name in FILE_OPTIONS if given.get(name)}
    )
    try:
        with closing(file.blocks()) as blocks, open_file(blocks, options, settings, warnings) as opened:
            return opened, list(islice(opened.rows, count))
    except FileError as error:
        raise InputError(f"{file.place}: {error.message}") from None
