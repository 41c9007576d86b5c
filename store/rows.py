"""A job's input rows, kept as they came until the job is deleted, and their records between stages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, literal, select

from ..rows.lines import Row
from . import bulk, images
from .database import Database, insert_new
from .sources import Source
from .tables import records, results, rows

ROW_BYTES = func.coalesce(rows.c.size, func.length(rows.c.data))  # with its images


class Waiting(NamedTuple):
    """A row that is to be queued, under its position."""

    row: Row
    stage: int = 0
    record_bytes: int = 0


def add(connection: Connection, owner: str, source: Source, new: Sequence[Row]) -> None:
    """Rows that are there already stay, so a plan can be repeated."""
    if new:
        found: dict[str, bytes] = {}
        cut = [images.cut_out(row.data, owner, found) for row in new]
        columns: dict[str, Sequence[Any]] = {
            "position": [row.index for row in new],
            "line": [row.line for row in new],
            "data": [left for left, _ in cut],
        }
        if found:
            images.keep(connection, source.number, found)
            columns["gaps"] = [gaps or None for _, gaps in cut]
            columns["size"] = [len(row.data) for row in new]
        bulk.add(connection, rows, source.number, columns, skip_taken=True)


def fetch(connection: Connection, source: int, positions: Sequence[int], start: int = 0) -> dict[int, Row]:
    """By position. `start` makes each row's index of it."""
    found = bulk.fetch(connection, rows, source, positions).values()
    kept = images.load(connection, {digest for each in found for _, digest, _ in each.gaps or ()})
    return {
        position: Row(start + position, line, images.put_back(data, gaps, kept) if gaps else data)
        for _, position, line, data, gaps, _ in found
        if not gaps or all(digest in kept for _, digest, _ in gaps)  # else its job is being removed
    }


def sizes(connection: Connection, source: int, low: int, high: int) -> list[tuple[int, int]]:
    """The positions in a closed range, in order, each with its row's bytes."""
    query = select(rows.c.position, ROW_BYTES).order_by(rows.c.position)
    found = connection.execute(query.where(rows.c.source == source, rows.c.position.between(low, high)))
    return [(position, size) for position, size in found]


def unanswered(database: Database, source: Source, first: int, last_stage: int) -> Iterator[Waiting]:
    """The stored rows from position `first` on that have not succeeded.

    Each comes with the stage that it had reached, if that is no later than `last_stage`.
    """
    for low, high in bulk.spans(first, source.stored_until):
        reached = select(records.c.position, records.c.stage, func.length(records.c.data)).where(
            records.c.source == source.number,
            records.c.position.between(low, high),
            records.c.stage <= last_stage,
        )
        with database.read() as connection:
            answered = _succeeded(connection, source, low, high)
            wanted = [each for each in sizes(connection, source.number, low, high) if each[0] not in answered]
            stages = {position: (stage, size) for position, stage, size in connection.execute(reached)}
        for page in bulk.pages(wanted):
            with database.read() as connection:
                found = fetch(connection, source.number, page)
            yield from (Waiting(found[at], *stages.get(at, ())) for at in page if at in found)


def _succeeded(connection: Connection, source: Source, low: int, high: int) -> set[int]:
    if (start := source.start) is None:
        return set()
    query = select(results.c.index - start).where(
        results.c.job == source.job,
        results.c.index.between(start + low, start + high),
        results.c.cause.is_(None),
    )
    return set(connection.scalars(query))


def with_record_sizes(database: Database, source: Source, given: Iterable[Waiting]) -> Iterator[Waiting]:
    """For rows that a memo may have answered."""
    found: dict[int, int] = {}
    end = 0
    for waiting in given:
        if (position := waiting.row.index) >= end:
            end = position + bulk.PAGE_ROWS
            query = select(records.c.position, func.length(records.c.data)).where(
                records.c.source == source.number, records.c.position.between(position, end - 1)
            )
            with database.read() as connection:
                found = dict(connection.execute(query).all())
        yield waiting._replace(record_bytes=found.get(position, waiting.record_bytes))


def put_records(
    connection: Connection,
    source: int,
    stage: int,
    by_position: Mapping[int, bytes],
    skip_taken: bool = False,
) -> None:
    columns: dict[str, Sequence[Any]] = {
        "position": [*by_position],
        "stage": [stage] * len(by_position),
        "data": [*by_position.values()],
    }
    bulk.add(connection, records, source, columns, skip_taken)


def copy_records(connection: Connection, source: Source, positions: Sequence[int]) -> None:
    """Give a retry's rows the records that they had in the source that it copies."""
    if positions:
        theirs = select(literal(source.number), records.c.position, records.c.stage, records.c.data).where(
            records.c.source == source.copy_of, records.c.position.in_(positions)
        )
        connection.execute(insert_new(connection, records).from_select(records.columns.keys(), theirs))
