"""The routes, which stand behind the guard as all of /v1 does."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from ...exports.reading import Results
from ...protocol.errors import RequestError
from ...store import browsing, reports
from ...store.browsing import Narrowing, Show
from ..dependencies import Config, Db
from ..job_view import describe_all
from ..jobs import OwnJob
from ..replies import JsonReply
from .glance import glance_at
from .pages import page_of
from .whole_rows import whole_row

router = APIRouter(prefix="/v1/dashboard/jobs/{job_id}", include_in_schema=False)

LAST = 2**31 - 1
Index = Annotated[int | None, Query(ge=0, le=LAST)]


@router.get("/rows")
def read_page(
    job: OwnJob,
    database: Db,
    settings: Config,
    show: Show = "all",
    like: Index = None,
    start: Annotated[int, Query(ge=0, le=LAST)] = 0,
    back: bool = False,
    limit: Annotated[int, Query(ge=1, le=100)] = 25,
) -> JsonReply:
    return JsonReply(page_of(Results(database, job, settings), Narrowing(show, like), start, limit, back))


@router.get("/rows/{index}")
def read_row(
    job: OwnJob, database: Db, settings: Config, index: Annotated[int, Path(ge=0, le=LAST)]
) -> JsonReply:
    if (row := whole_row(Results(database, job, settings), index)) is None:
        raise RequestError(f"This job has no row {index:,}.", status_code=404, code="no_such_row")
    return JsonReply(row)


@router.get("/lines/{line}")
def find_line(job: OwnJob, database: Db, line: Annotated[int, Path(ge=0, le=LAST)]) -> JsonReply:
    if (index := browsing.index_on(database, job, line)) is None:
        raise RequestError(
            f"No row of this job starts on line {line:,}.", status_code=404, code="no_such_row"
        )
    return JsonReply({"index": index})


@router.get("/glance")
def read_glance(job: OwnJob, database: Db, settings: Config) -> JsonReply:
    return JsonReply(glance_at(Results(database, job, settings)))


@router.get("/family")
def read_family(job: OwnJob, database: Db) -> JsonReply:
    """The first job and all its retries, oldest first, and how many of its rows those have answered."""
    first = reports.first_of(database, job)
    retries = reports.retries_of(database, first)
    family = describe_all(database, [first, *retries]) if retries else []
    mended = browsing.count_mended(database, retries)
    return JsonReply({"jobs": [each.model_dump(mode="json") for each in family], "mended": mended})
