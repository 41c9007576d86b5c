"""A look at an input's first rows, which finds the commonest mistakes before an upload or a model's load."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from ..formats.errors import FileError
from ..formats.reading import OpenFile, open_file
from ..protocol.bodies.decisions import DECISIONS
from ..protocol.errors import RequestError
from ..protocol.jobs import FILE_OPTIONS
from ..protocol.strict_json import load_own
from ..protocol.warnings import Warnings
from ..rows.ids import IdCheck
from ..rows.lines import Row
from ..rows.parsing import parse_row
from ..rows.spec import ENDPOINTS, FileOptions, JobSpec, format_of
from ..rows.templates import list_columns
from ..settings import Settings
from ..stages.flows import Flow
from ..stages.inputs import InputCheck
from .environment import read_settings
from .errors import InputError, OptionError
from .request_checks import blaming_options, with_questions, written_stages
from .sources import InputFile, Source

SAMPLE_ROWS = 1000
_NAMING_COLUMNS = {"input_column", "template", "system_template", "response_columns", "image_column"}


class _NoRows(InputError):
    pass


def check_rows(source: Source, request: Mapping[str, Any]) -> None:
    """Refuses rows that all lack their input, whatever kind the model turns out to be."""
    settings = read_settings()
    keep = request.get("keep", ()) if len(source.files) == 1 else ()
    for file in source.files:
        try:
            _check_columns(file, request, settings, keep=keep)
            return
        except _NoRows:  # a shard may be empty
            if file is source.files[-1]:
                raise


def check_ids(source: Source, request: Mapping[str, Any]) -> None:
    """Reads every row. The service does too, but only after the upload and the model's load."""
    if (column := request.get("id_column")) is None:
        return
    settings = read_settings()
    with closing(IdCheck(column, settings)) as ids:
        for file in source.files:
            try:
                with open_input(file, request, settings, Warnings()) as opened:
                    for row in opened.rows:
                        ids.add(row, opened.contents.column_storage, None if source.in_memory else file.place)
            except FileError:  # the service judges the file, by its own limits
                continue
            except RequestError as error:
                raise InputError(f"{error.message}.") from None


@contextmanager
def open_input(
    file: InputFile, given: Mapping[str, Any], settings: Settings, warnings: Warnings
) -> Iterator[OpenFile]:
    """As the service will read it, by its name and the file options among those `given`."""
    chosen = {name: given[name] for name in FILE_OPTIONS if given.get(name)}
    with (
        closing(file.blocks()) as blocks,
        open_file(blocks, FileOptions(format_of(file.name), **chosen), settings, warnings) as opened,
    ):
        yield opened


def _check_columns(
    file: InputFile, request: Mapping[str, Any], settings: Settings, keep: Sequence[str]
) -> None:
    warnings = Warnings()
    opened, rows = first_rows(file, SAMPLE_ROWS, request, settings, warnings)
    if "stages" in request:
        specs = [_check_stage_columns(opened, rows, request, settings, file.place)]
    else:
        specs = _possible_specs(opened, with_questions(request))
    errors = (parse_row(row, spec, settings).error for spec in specs for row in rows)
    first = next(errors)
    if first and all(error and error.code == "missing_column" for error in (first, *errors)):
        causes = [f"- line {warning.first_line}: {warning.message}" for warning in warnings]
        raise InputError(" ".join([f"{file.place}: {first.message}", *causes]))
    if keep and _shows_every_column(opened, rows):
        own = (parse_row(row, specs[0], settings).columns or row.data for row in rows)
        names = dict.fromkeys(name for line in own for name in load_own(line))
        if missing := [name for name in keep if name not in names]:
            raise OptionError(f"`keep` names {missing[0]!r}, but {file.place} has {list_columns(names)}.")


def _possible_specs(opened: OpenFile, request: Mapping[str, Any]) -> list[JobSpec]:
    request = {**request, "kind": "embedding"} if "chunk" in request else request
    columns = {name: request[name] for name in request.keys() & _NAMING_COLUMNS}
    if request.get("endpoint") == DECISIONS:
        columns["params"] = request.get("params", {})
    return [
        opened.described_in(JobSpec(kind, request["model"], endpoint, takes_images=True, **columns))
        for kind in ([request["kind"]] if "kind" in request else ENDPOINTS)
        for endpoint in ([request["endpoint"]] if "endpoint" in request else ENDPOINTS[kind][:1])
    ]


def _check_stage_columns(
    opened: OpenFile, rows: Sequence[Row], request: Mapping[str, Any], settings: Settings, place: str
) -> JobSpec:
    with blaming_options():
        flow = Flow("stages", written_stages(request) or (), {})
    spec = JobSpec("stages", "", flow.endpoint, reads=flow.reads, image_column=request.get("image_column"))
    spec, check = opened.described_in(spec), InputCheck(flow)
    if _shows_every_column(opened, rows):
        for row in rows:
            check.add(parse_row(row, spec, settings).cells)
    try:
        check.finish()
    except RequestError as refusal:
        raise InputError(f"{place}: {refusal.message}") from None
    return spec


def _shows_every_column(opened: OpenFile, rows: Sequence[Row]) -> bool:
    """A later line of JSONL may have a column that the first ones lack."""
    return len(rows) < SAMPLE_ROWS or opened.file_format != "jsonl"


def first_rows(
    file: InputFile, count: int, given: Mapping[str, Any], settings: Settings, warnings: Warnings
) -> tuple[OpenFile, list[Row]]:
    try:
        with open_input(file, given, settings, warnings) as opened:
            return opened, list(islice(opened.rows, count))
    except FileError as error:
        kind = _NoRows if error.code == "empty_file" else InputError
        raise kind(f"{file.place}: {error.message}") from None
