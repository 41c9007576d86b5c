"""A job's results: page by page while it runs, or whole as a download."""

from collections.abc import Iterator
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse

from ..formats.jsonl_output import jsonl_chunks
from ..formats.tables import table_of_objects, table_of_results
from ..formats.writing import table_chunks
from ..protocol.errors import RequestError
from ..protocol.jobs import ResultPage
from ..protocol.limits import Limits
from ..protocol.states import Status
from ..protocol.strict_json import dumps
from ..rows.parsing import parse_row
from ..rows.results import result_id, unfinished_line
from ..stages.pairs import preference_pairs
from ..store import outputs
from ..store.database import Database
from ..store.jobs import Job
from ..store.outputs import Fate
from .dependencies import After, Config, Db, Limit
from .jobs import OwnJob

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["jobs"])

MEDIA_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv", "parquet": "application/vnd.apache.parquet"}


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
) -> Response:
    """In order of completion. Following `after=last_id` never skips or repeats a row, even mid-job."""
    found, has_more = outputs.after_cursor(database, job, after, limit, newest_first=order == "desc")
    lines = [line for _, line in found]
    if include_input:
        lines = [
            b'%s,"input":%s}' % (line[:-1], dumps(parse_row(row, job.spec, settings).body))
            for row, line in outputs.with_rows(database, job, found)
        ]
    ids = [result_id(job.id, index) for index, _ in found]
    rest = {"has_more": has_more, "first_id": ids[0] if ids else None, "last_id": ids[-1] if ids else after}
    page = b'{"object":"list","data":[%s],%s' % (b",".join(lines), dumps(rest)[1:])
    return Response(page, media_type="application/json")


@router.get(
    "/export",
    response_class=StreamingResponse,
    responses={200: {"content": {media_type: {} for media_type in MEDIA_TYPES.values()}}},
)
def export_results(
    job: OwnJob,
    database: Db,
    settings: Config,
    format: Literal["jsonl", "csv", "parquet"] = "jsonl",
    pairs: Annotated[bool, Query(description="A best-of-n job as `prompt`, `chosen`, `rejected`.")] = False,
) -> StreamingResponse:
    """In input order. Of a running job, the rows that are finished so far."""
    if pairs and job.spec.kind != "best_of_n":
        raise RequestError("only a best_of_n job has preference pairs", param="pairs")

    def lines() -> Iterator[bytes]:
        return (
            _pair_lines(database, job, settings)
            if pairs
            else result_lines(database, job, settings, set(Fate))
        )

    if format == "jsonl":
        chunks = jsonl_chunks(lines())
    else:
        labels = job.provenance.get(job.model, {}).get("output_size", 1)
        table = table_of_objects(lines) if pairs else table_of_results(lines, job.spec, labels)
        chunks = table_chunks(table, format)
    disposition = f'attachment; filename="{job.id}{"_pairs" if pairs else ""}.{format}"'
    return StreamingResponse(
        chunks, media_type=MEDIA_TYPES[format], headers={"Content-Disposition": disposition}
    )


def _pair_lines(database: Database, job: Job, limits: Limits) -> Iterator[bytes]:
    for page in outputs.in_input_order(database, job, {Fate.SUCCEEDED}):
        found = outputs.with_rows(database, job, page)
        yield from preference_pairs((parse_row(row, job.spec, limits), line) for row, line in found)


def result_lines(database: Database, job: Job, limits: Limits, fates: set[Fate]) -> Iterator[bytes]:
    """The lines of rows with these fates, in input order. A row is unfinished only once its job has ended."""
    if job.status not in (Status.CANCELLED, Status.EXPIRED):
        fates = fates - {Fate.UNFINISHED}
    for page in outputs.in_input_order(database, job, fates):
        if all(line for _, line in page):
            yield from (line for _, line in page)
        else:
            for row, line in outputs.with_rows(database, job, page):
                yield line or unfinished_line(job.id, parse_row(row, job.spec, limits), job.status)
