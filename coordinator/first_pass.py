"""A look at all of a job's files before any row is stored, for what no one file can tell.

It counts the rows for a trial, checks that ids differ, and finds the rows that a memo answers.
The planner of the first source makes it, while the other sources wait.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing

from ..formats.errors import FileError
from ..formats.reading import open_file
from ..protocol.errors import LineError, RequestError
from ..protocol.states import Status
from ..protocol.warnings import Warnings
from ..rows.ids import IdCheck
from ..rows.lines import Row
from ..rows.parsing import parse_row
from ..rows.results import placed
from ..rows.spec import JobSpec
from ..settings import MIB, Settings
from ..store import plans, sources
from ..store.attempts import Attempt
from ..store.database import Database
from ..store.plans import Claim
from ..store.sources import Source
from .inputs import chunks_of
from .memos import Memo
from .passes import InputRefused

PAGE_ROWS = 5000
PAGE_BYTES = 4 * MIB


def first_pass(settings: Settings, database: Database, claim: Claim, attempt: Attempt) -> Claim | None:
    """The claim, once every source knows its length and its start. None if the job was cancelled first."""
    job, spans = claim.job, {}
    if not job.spec.needs_first_pass or claim.source.span is not None:
        return claim
    with database.read() as connection:
        every = sources.of_job(connection, job.number)

    def goes_on(source: Source, known: dict[int, bytes], rows: int) -> bool:
        with database.write() as connection:
            status = plans.keep_answers(connection, claim, source, known).status
            attempt.survived(connection, rows)
        return status is not Status.CANCELLING

    rows = 0  # since the last page, in whichever files
    with ExitStack() as cleanup:
        column, memo_id = job.spec.id_column, job.spec.memo_file_id
        ids = cleanup.enter_context(closing(IdCheck(column, settings))) if column else None
        memo = cleanup.enter_context(closing(Memo(settings, database, memo_id))) if memo_id else None
        for source in every:
            known: dict[int, bytes] = {}
            count = size = 0
            for row, spec in _rows(settings, database, job.spec, source):
                count, rows = count + 1, rows + 1
                try:
                    if ids:
                        ids.add(row, spec.column_storage, source.name)
                except RequestError as error:
                    raise InputRefused(
                        [LineError(error.code, error.message, row.line, error.param)]
                    ) from None
                if memo and (answer := memo.answer_to(parse_row(row, spec, settings), job.seed)):
                    known[row.index], size = answer, size + len(answer)
                if rows >= PAGE_ROWS or size >= PAGE_BYTES:
                    if not goes_on(source, known, rows):
                        return None
                    known, size, rows = {}, 0, 0
            if known:
                goes_on(source, known, 0)
            spans[source.number] = count
    with database.write() as connection:
        claim = plans.set_spans(connection, claim, spans)
        attempt.begin_second_pass(connection)
    return claim


def _rows(
    settings: Settings, database: Database, spec: JobSpec, source: Source
) -> Iterator[tuple[Row, JobSpec]]:
    chunks, spec = chunks_of(settings, database, source), source.spec_of(spec)
    assert chunks is not None
    try:
        with open_file(chunks, spec.file_options, settings, Warnings()) as file:
            spec = file.described_in(spec)
            yield from ((row, spec) for row in file.rows)
    except FileError as error:
        if error.code != "empty_file" or source.name is None:
            message = placed(error.message, None, source.name)
            raise InputRefused([LineError(error.code, message, error.line)]) from None
