"""A job's results on their way out: in order of completion for the live cursor, else in input order.

Sizes are read before values, so that a page is bounded in bytes. No connection is held between pages.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection, select

from ..rows.lines import Row
from ..rows.results import RowResult
from . import bulk, jobs, rows, sources
from .database import Database
from .job_records import Job
from .results import FIELDS
from .sources import Source
from .tables import results

_RESULT = itemgetter(*map(results.columns.keys().index, FIELDS))
_EVERY_INDEX = range(2**31)


class Fate(Enum):
    """From the best to the worst."""

    SUCCEEDED = auto()
    FAILED = auto()
    UNFINISHED = auto()


class Stored(NamedTuple):
    source: Source
    result: RowResult | None  # None for an unfinished row
    row: Row | None  # only if it was asked for, or the result needs it


class Wanted(NamedTuple):
    """Which results a page of the live cursor has."""

    seqs: range  # which may count down
    limit: int
    succeeded: bool | None = None
    row: int | None = None  # an index


def seq_of(database: Database, job: Job, index: int) -> int | None:
    query = select(results.c.seq).where(results.c.job == job.number, results.c.index == index)
    with database.read() as connection:
        seq: int | None = connection.scalar(query)
    return seq


def by_seq(database: Database, job: Job, wanted: Wanted, with_rows: bool = False) -> Iterator[Stored]:
    if not (seqs := wanted.seqs):
        return
    query = select(results.c.index, results.c.size).limit(wanted.limit)
    low, high = sorted([seqs[0], seqs[-1]])
    query = query.where(results.c.job == job.number, results.c.seq.between(low, high))
    if wanted.succeeded is not None:
        query = query.where(results.c.cause.is_(None) if wanted.succeeded else results.c.cause.is_not(None))
    if wanted.row is not None:
        query = query.where(results.c.index == wanted.row)
    with database.read() as connection:
        found = connection.execute(query.order_by(results.c.seq if seqs.step > 0 else results.c.seq.desc()))
        sizes = [(index, size) for index, size in found]
    yield from at(database, job, sizes, with_rows)


def in_input_order(
    database: Database,
    job: Job,
    fates: Collection[Fate],
    with_rows: bool = False,
    indices: range = _EVERY_INDEX,
) -> Iterator[Stored]:
    """Results later than `job` are left out."""
    for source, sizes in _sizes_by_span(database, job, fates, indices):
        for page in bulk.pages(sizes):
            yield from _load(database, job, [source], page, with_rows)
    # If it was deleted meanwhile, break the download, so that it cannot look whole.
    jobs.get(database, job.owner, job.id)


def at(database: Database, job: Job, sizes: Iterable[tuple[int, int]], with_rows: bool) -> Iterator[Stored]:
    """The rows with these indices, each of which comes with about its bytes."""
    with database.read() as connection:
        every = sources.numbered(connection, job.number)
    for page in bulk.pages(sizes):
        yield from _load(database, job, every, page, with_rows)


def sizes_in_order(database: Database, job: Job) -> Iterator[tuple[int, int]]:
    """Each row's index, and the bytes that are stored of it."""
    fates = set(Fate) if job.last_seq < job.total else {Fate.SUCCEEDED, Fate.FAILED}
    for _, sizes in _sizes_by_span(database, job, fates, _EVERY_INDEX):
        yield from sizes


def _sizes_by_span(
    database: Database, job: Job, fates: Collection[Fate], indices: range
) -> Iterator[tuple[Source, list[tuple[int, int]]]]:
    with database.read() as connection:
        numbered = sources.numbered(connection, job.number)
    for source in numbered:
        start = source.start or 0
        first, end = max(start, indices.start), min(start + source.stored_until, indices.stop)
        for low, high in bulk.spans(first, end):
            with database.read() as connection:
                sizes = _sizes(connection, job, source, fates, low, high)
            yield source, sizes


def _sizes(
    connection: Connection, job: Job, source: Source, fates: Collection[Fate], low: int, high: int
) -> list[tuple[int, int]]:
    query = select(results.c.index, results.c.size, results.c.seq, results.c.cause.is_(None))
    query = query.where(results.c.job == job.number, results.c.index.between(low, high))
    if set(fates) == {Fate.FAILED}:
        query = query.where(results.c.cause.is_not(None))
    found = connection.execute(query).all()
    wanted = {True: Fate.SUCCEEDED in fates, False: Fate.FAILED in fates}
    sizes = [
        (index, size) for index, size, seq, succeeded in found if wanted[succeeded] and seq <= job.last_seq
    ]
    if Fate.UNFINISHED in fates:
        start, answered = source.start or 0, {record[0] for record in found}
        every = rows.sizes(connection, source.number, low - start, high - start)
        sizes += [(start + position, size) for position, size in every if start + position not in answered]
    return sorted(sizes)


def _load(
    database: Database, job: Job, numbered: Sequence[Source], indices: Sequence[int], with_rows: bool
) -> list[Stored]:
    starts = [source.start or 0 for source in numbered]
    places = {index: bisect_right(starts, index) - 1 for index in indices}
    with database.read() as connection:
        found = bulk.fetch(connection, results, job.number, indices)
        answers = {index: RowResult(*_RESULT(record)) for index, record in found.items()}
        needed = {
            index for index in indices if with_rows or index not in answers or answers[index].columns is None
        }
        inputs: dict[int, Row] = {}
        for place, group in groupby(sorted(needed), places.__getitem__):
            positions = [index - starts[place] for index in group]
            loaded = rows.fetch(connection, numbered[place].number, positions, starts[place])
            inputs |= {row.index: row for row in loaded.values()}
    return [
        Stored(numbered[places[index]], answers.get(index), inputs.get(index))
        for index in indices
        if index in inputs or index not in needed  # else its job is being removed
    ]
