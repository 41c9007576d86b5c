"""For the form: takes the first rows of a job or a retry as far as their requests, and stores nothing."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

from fastapi import APIRouter
from pydantic import Field, model_validator

from ...coordinator.inputs import chunks_of
from ...formats.errors import FileError
from ...formats.reading import open_file
from ...locations.urls import LocationError
from ...protocol import strict_json
from ...protocol.errors import RequestError, printable
from ...protocol.jobs import FILE_OPTIONS, JobRequest, RetryRequest
from ...protocol.resources import ApiObject, WholeList
from ...protocol.warnings import JobWarning, Warnings
from ...rows.images import ATTACHED
from ...rows.lines import Row
from ...rows.parsing import parse_row
from ...rows.results import placed
from ...rows.spec import FileOptions, JobSpec, Stage
from ...rows.values import read_object
from ...settings import MIB, Settings
from ...stages.cells import Cells
from ...stages.flows import Flow
from ...stages.inputs import InputCheck
from ...store import rows, sources
from ...store.sources import NewSource, Source
from ..dependencies import Caller, Service, ThisService
from ..jobs import OwnJob
from ..retries import check_retry
from ..submission import inline_rows, new_job, sources_of

router = APIRouter(prefix="/v1/dashboard")

MAX_ROWS = 20
ENOUGH_BYTES = MIB
MAX_CHARACTERS = 4000  # of one text
MAX_ITEMS = 100  # of one list


class PreviewRequest(JobRequest):
    """A job's request. With neither `model` nor `stages`, its rows are only read."""

    @property
    def only_reads(self) -> bool:
        return self.model is None and self.stages is None

    @model_validator(mode="after")
    def _says_what_runs(self) -> Self:
        return self if self.only_reads else super()._says_what_runs()  # type: ignore[operator]


class PreviewRow(ApiObject):
    """An ellipsis stands for the middle of a long text, and for the end of a long list."""

    line: int
    columns: dict[str, Any]
    input: dict[str, Any] | None = Field(description="The first request that the row would make.")
    error: str | None = Field(description="Why the row would fail, as far as that shows without the model.")


class Preview(WholeList[PreviewRow]):
    has_more: bool
    columns: list[str] = Field(description="Of these rows.")
    warnings: list[JobWarning]


@dataclass(frozen=True, slots=True)
class Found:
    row: Row
    source: NewSource | Source


Rows = Generator[Found, None, None]


@router.post("/jobs/preview")
def preview_job(request: PreviewRequest, service: ThisService, owner: Caller) -> Preview:
    """The first rows of what `POST /v1/jobs` would make of this request. It refuses what that would."""
    warnings, new = Warnings(), None if request.only_reads else new_job(service, owner, request)[0]
    if request.inputs:
        inline = enumerate(inline_rows(service, request))
        found = (Found(Row(index, index + 1, data), NewSource()) for index, data in inline)
    else:
        options = FileOptions(**request.model_dump(include={*FILE_OPTIONS}, exclude_none=True))
        files = new.sources if new else sources_of(service, owner, request)[0]
        found = _rows_of_files(service, files, options, warnings)
    if new is None:
        return _preview(service.settings, found, None, (), warnings)
    service.intake.require_models(new.stages)
    return _preview(service.settings, found, new.spec, new.stages, warnings)


@router.post("/jobs/{job_id}/retry/preview")
def preview_retry(
    job: OwnJob, service: ThisService, _: Caller, changes: RetryRequest | None = None
) -> Preview:
    """The first rows that the retry would run."""
    spec, stages = service.intake.revised(job, changes or RetryRequest())
    check_retry(job)
    with service.database.read() as connection:
        stored = sources.of_job(connection, job.number)
    found = (
        Found(left.row, each) for each in stored for left in rows.unanswered(service.database, each, 0, 0)
    )
    return _preview(service.settings, found, spec, stages, Warnings())


def _rows_of_files(
    service: Service, files: Sequence[NewSource], options: FileOptions, warnings: Warnings
) -> Rows:
    for source in files:
        name = source.name if len(files) > 1 else None
        try:
            chunks = chunks_of(service.settings, service.database, source) or ()
            by_name = replace(options, file_format=source.file_format)
            with open_file(chunks, by_name, service.settings, warnings) as file:
                known = replace(
                    source, file_format=file.file_format, column_storage=file.contents.column_storage
                )
                yield from (Found(row, known) for row in file.rows)
        except FileError as error:
            if error.code != "empty_file" or name is None:
                raise RequestError(placed(error.message, None, name), code=error.code) from None
        except LocationError as error:
            raise RequestError(printable(error.message), code=error.code, param="input_url") from None


def _preview(
    settings: Settings, every: Rows, spec: JobSpec | None, stages: Sequence[Stage], warnings: Warnings
) -> Preview:
    first, has_more = _first(every)
    flow = Flow("stages", stages, {}) if spec and spec.kind == "stages" else None
    shown = []
    for found in first:
        columns: dict[str, Any] = {}
        body = fault = None
        try:
            stored = strict_json.load_own(read_object(found.row, found.source.column_storage, settings)[1])
            columns = {name: cell for name, cell in stored.items() if not name.startswith(ATTACHED)}
            body = _request(settings, found, spec, flow, warnings) if spec else None
        except RequestError as error:
            fault = printable(error.message)
        shown.append(PreviewRow(line=found.row.line, columns=_cut(columns), input=_cut(body), error=fault))
    names = dict.fromkeys(name for row in shown for name in row.columns)
    return Preview(data=shown, has_more=has_more, columns=[*names], warnings=[*warnings])


def _first(every: Rows) -> tuple[list[Found], bool]:
    first: list[Found] = []
    with closing(every):
        for found in every:
            if len(first) == MAX_ROWS or sum(len(each.row.data) for each in first) >= ENOUGH_BYTES:
                return first, True
            first.append(found)
    return first, False


def _request(
    settings: Settings, found: Found, spec: JobSpec, flow: Flow | None, warnings: Warnings
) -> dict[str, Any] | None:
    spec = replace(spec, file_format=found.source.file_format, column_storage=found.source.column_storage)
    parsed = parse_row(found.row, spec, settings, checks_keys=True)
    warnings.add(parsed.line, *parsed.remarks)
    if parsed.error:
        raise parsed.error
    if flow is None:
        return parsed.body
    check = InputCheck(flow)
    check.add(parsed.cells)
    check.finish()
    asks = flow.operations[0].ask(Cells(parsed, flow.cells_of(parsed), settings), [{}])
    return asks[0].body if asks else None


def _cut(value: Any) -> Any:
    match value:
        case str():
            half = MAX_CHARACTERS // 2
            short = value if len(value) <= MAX_CHARACTERS else f"{value[:half]}…{value[-half:]}"
            return short.encode(errors="backslashreplace").decode()
        case list():
            return [*map(_cut, value[:MAX_ITEMS])] + ["…"] * (len(value) > MAX_ITEMS)
        case dict():
            return {_cut(name): _cut(item) for name, item in value.items()}
    return value
