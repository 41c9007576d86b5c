"""A look at an input's first rows, which finds the commonest mistakes before an upload or a model's load."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from ..formats.errors import FileError
from ..formats.reading import OpenFile, open_file
from ..protocol.bodies import BODY_TYPES, check_params
from ..protocol.bodies.decisions import DECISIONS
from ..protocol.errors import RequestError
from ..protocol.exports import OutputOptions
from ..protocol.jobs import FILE_OPTIONS, JobRequest
from ..protocol.strict_json import load_own
from ..protocol.warnings import Warnings
from ..rows.ids import IdCheck
from ..rows.lines import Row
from ..rows.parsing import parse_row
from ..rows.spec import ENDPOINTS, FileOptions, JobSpec, Stage, format_of
from ..rows.templates import check_braces, check_template, list_columns
from ..settings import Settings
from ..stages.flows import Flow, checked_flow, stages_of
from ..stages.inputs import InputCheck
from ..stages.questions import check_decision_output, spelled_out
from ..stages.recipes import check_output
from ..stages.typed_answers import check_schema
from .environment import read_settings
from .errors import InputError, OptionError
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
            options = file_options(file, request)
            try:
                with (
                    closing(file.blocks()) as blocks,
                    open_file(blocks, options, settings, Warnings()) as opened,
                ):
                    for row in opened.rows:
                        ids.add(row, opened.contents.column_storage, None if source.in_memory else file.place)
            except FileError:  # the service judges the file, by its own limits
                continue
            except RequestError as error:
                raise InputError(f"{error.message}.") from None


def file_options(file: InputFile, given: Mapping[str, Any]) -> FileOptions:
    return FileOptions(
        format_of(file.name), **{name: given[name] for name in FILE_OPTIONS if given.get(name)}
    )


def written_stages(request: Mapping[str, Any]) -> list[Stage] | None:
    """Those that the user wrote, or that `chunk` is short for."""
    fields = {
        name: request[name]
        for name in ("model", "stages", "chunk", "overlap", "pool", "params", "image_column")
        if name in request
    }
    return stages_of(JobRequest.model_validate({"input_file_id": "", **fields}))


def check_fields(request: Mapping[str, Any], settings: Settings) -> None:
    """Refuses what the API would too, but only once the model has loaded."""
    request = _spelled_out(request)
    try:
        if stages := written_stages(request):
            checked_flow(stages, {}, settings).check_output(OutputOptions.model_validate(request))
        else:
            _check_params(request, settings)
        if request.get("endpoint") == DECISIONS:
            check_decision_output(request.get("params", {}), OutputOptions.model_validate(request))
        if "template" in request:
            check_template(request["template"], request.get("image_column"))
        check_braces(request.get("system_template", ""), "system_template")
        if "schema" in request:
            check_schema(request["schema"], request.get("params", {}))
        check_output(request.get("kind", "generation"), OutputOptions.model_validate(request))
    except RequestError as refusal:
        raise OptionError(refusal.message) from None


def _spelled_out(request: Mapping[str, Any]) -> Mapping[str, Any]:
    whole = request if "input_url" in request else {"input_file_id": "", **request}
    try:
        meant = spelled_out(JobRequest.model_validate(whole))
    except RequestError as refusal:
        raise OptionError(refusal.message) from None
    return {**request, **meant.model_dump(include={"endpoint", "params"}, exclude_defaults=True)}


def _check_params(request: Mapping[str, Any], settings: Settings) -> None:
    params = {name: value for name, value in request.get("params", {}).items() if name != "reward_model"}
    routes = [*(ENDPOINTS[request["kind"]] if "kind" in request else BODY_TYPES)]
    if request.get("endpoint") == DECISIONS:
        routes = [DECISIONS]
    refusals = []
    # The route that knows most of the names has the most useful complaint.
    for route in sorted(routes, key=lambda route: len(params.keys() - BODY_TYPES[route].model_fields.keys())):
        try:
            return check_params(route, params, settings.max_n)
        except RequestError as refusal:
            refusals.append(refusal.message)
    raise OptionError(refusals[0])


def _check_columns(
    file: InputFile, request: Mapping[str, Any], settings: Settings, keep: Sequence[str]
) -> None:
    warnings = Warnings()
    opened, rows = first_rows(file, SAMPLE_ROWS, request, settings, warnings)
    if "stages" in request:
        specs = [_check_stage_columns(opened, rows, request, settings, file.place)]
    else:
        specs = _possible_specs(opened, _spelled_out(request))
    errors = (parse_row(row, spec, settings).error for spec in specs for row in rows)
    first = next(errors)
    if first and all(error and error.code == "missing_column" for error in (first, *errors)):
        causes = [f"- line {warning.first_line}: {warning.message}" for warning in warnings]
        raise InputError(" ".join([f"{file.place}: {first.message}", *causes]))
    if keep and (len(rows) < SAMPLE_ROWS or opened.file_format != "jsonl"):  # or a later line may have it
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
    try:
        flow = Flow("stages", written_stages(request) or (), {})
    except RequestError as refusal:
        raise OptionError(refusal.message) from None
    spec, check = (
        opened.described_in(
            JobSpec("stages", "", flow.endpoint, reads=flow.reads, image_column=request.get("image_column"))
        ),
        InputCheck(flow),
    )
    for row in (
        rows if len(rows) < SAMPLE_ROWS or opened.file_format != "jsonl" else ()
    ):  # or a later line may do
        check.add(parse_row(row, spec, settings).cells)
    try:
        check.finish()
    except RequestError as refusal:
        raise InputError(f"{place}: {refusal.message}") from None
    return spec


def first_rows(
    file: InputFile, count: int, given: Mapping[str, Any], settings: Settings, warnings: Warnings
) -> tuple[OpenFile, list[Row]]:
    options = file_options(file, given)
    try:
        with closing(file.blocks()) as blocks, open_file(blocks, options, settings, warnings) as opened:
            return opened, list(islice(opened.rows, count))
    except FileError as error:
        kind = _NoRows if error.code == "empty_file" else InputError
        raise kind(f"{file.place}: {error.message}") from None
