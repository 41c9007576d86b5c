"""A job's results: page by page while it runs, or whole as a download."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from ..exports.downloads import export_chunks
from ..exports.memos import memo_chunks
from ..exports.parts import part_ranges
from ..exports.reading import Entry, Results
from ..formats.streams import BLOCK_BYTES
from ..protocol.errors import RequestError
from ..protocol.exports import ExportQuery
from ..protocol.job_objects import PartRange, ResultPage
from ..protocol.resources import WholeList
from ..protocol.states import Status
from ..protocol.strict_json import dumps
from ..rows.result_lines import index_in, line_of, result_id
from ..settings import MIB
from ..store import outputs, reports
from ..store.database import Database
from ..store.job_records import Job
from ..store.outputs import Wanted
from .dependencies import After, Config, Db, Limit
from .jobs import OwnJob

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["jobs"])

PAGE_BYTES = 32 * MIB  # a page of large results has fewer than were asked for
END = 2**31 - 1
MEDIA_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv", "parquet": "application/vnd.apache.parquet"}


class RangeQuery(ExportQuery):
    start: int = Field(0, ge=0, le=END, description="The first index.")
    stop: int = Field(END, ge=0, le=END, description="The index after the last.")


@router.get("/results", response_model=ResultPage)
def list_results(
    job: OwnJob,
    database: Db,
    settings: Config,
    after: After = None,
    limit: Limit = 100,
    order: Literal["asc", "desc"] = "asc",
    include_input: Annotated[
        bool, Query(description="Adds `input`, the request that each row made.")
    ] = False,
    status: Literal["succeeded", "failed"] | None = None,
    index: Annotated[int | None, Query(ge=0, lt=2**31, description="Only this row's result.")] = None,
) -> Response:
    """In order of completion. Following `after=last_id` never skips or repeats a row, even mid-job."""
    results = Results(database, job, settings)
    if order == "desc":
        ready = range(_seq_of(database, job, after) - 1 if after else job.last_seq, 0, -1)
    else:
        ready = range(_seq_of(database, job, after) + 1 if after else 1, job.last_seq + 1)
    wanted = Wanted(ready, limit + 1, None if status is None else status == "succeeded", index)
    chunks = _page(results, results.by_seq(wanted, with_rows=include_input), limit, after, include_input)
    if len(first := next(chunks)) < BLOCK_BYTES:
        return Response(first, media_type="application/json")
    return StreamingResponse(chain([first], chunks), media_type="application/json")


def _page(
    results: Results, entries: Iterator[Entry], limit: int, after: str | None, include_input: bool
) -> Iterator[bytes]:
    """In blocks, of which only the last is short, so that a large page is never held whole."""
    ids: list[str] = []
    block, size = bytearray(b'{"object":"list","data":['), 0
    for entry in islice(entries, limit):
        line = line_of(results.job.id, entry.result, entry.row)
        if include_input:
            line = b'%s,"input":%s}' % (line[:-1], dumps(results.parsed(entry).body))
        block += b"," + line if ids else line
        ids.append(result_id(results.job.id, entry.result.index))
        if len(block) >= BLOCK_BYTES:
            yield bytes(block)
            block.clear()
        if (size := size + len(line)) > PAGE_BYTES:
            break
    has_more = next(entries, None) is not None
    rest = {"has_more": has_more, "first_id": ids[0] if ids else None, "last_id": ids[-1] if ids else after}
    yield b"%s],%s" % (block, dumps(rest)[1:])


@router.get(
    "/export",
    response_class=StreamingResponse,
    responses={200: {"content": {media_type: {} for media_type in MEDIA_TYPES.values()}}},
)
def export_results(
    job: OwnJob,
    database: Db,
    settings: Config,
    query: Annotated[RangeQuery, Query()],
) -> StreamingResponse:
    """In input order. Of a running job, the rows that are finished so far."""
    format = query.format or "jsonl"
    retries = reports.retries_of(database, job) if query.merged else ()
    chunks = export_chunks(
        Results(database, job, settings, range(query.start, query.stop), retries=retries), format, query
    )
    disposition = f'attachment; filename="{job.id}{"_pairs" if query.pairs else ""}.{format}"'
    return StreamingResponse(
        chunks, media_type=MEDIA_TYPES[format], headers={"Content-Disposition": disposition}
    )


@router.get("/parts")
def list_parts(job: OwnJob, database: Db, settings: Config, merged: bool = False) -> WholeList[PartRange]:
    """Ranges for `export`, whose Parquet files then have one schema and about the same size."""
    if not job.status.ended and job.status is not Status.FINALIZING:
        message = f"{job.id} is {job.status}, and its parts are cut once it ends; until then, export one file"
        raise RequestError(message, status_code=409, code="job_unfinished")
    retries = reports.retries_of(database, job) if merged else ()
    ranges = part_ranges(database, job, settings.part_bytes, retries)
    return WholeList[PartRange](data=[PartRange(start=rows.start, stop=rows.stop) for rows in ranges])


@router.get("/memo", response_class=StreamingResponse, responses={200: {"content": {"application/gzip": {}}}})
def export_memo(job: OwnJob, database: Db, settings: Config) -> StreamingResponse:
    """The answers so far, in a form of the service's own. Upload it for a later job's `memo_file_id`."""
    if job.spec.id_column is None:
        raise RequestError(f"{job.id} has no `id_column`, and so no memo", param="id_column")
    return StreamingResponse(memo_chunks(Results(database, job, settings)), media_type="application/gzip")


def _seq_of(database: Database, job: Job, after: str) -> int:
    index = index_in(job.id, after)
    if index is None or (seq := outputs.seq_of(database, job, index)) is None:
        raise RequestError(f"{after!r} is not the id of one of this job's results", param="after")
    return seq
