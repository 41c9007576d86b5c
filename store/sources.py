"""Where a job's rows come from: files, inline rows, or another job's unanswered ones."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from sqlalchemy import Connection, Row, exists, func, insert, select

from ..formats.surveys import Survey
from ..rows.spec import FileFormat, JobSpec
from ..rows.values import Storage
from .tables import sources

_NEVER = 1e18


@dataclass(frozen=True, slots=True)
class NewSource:
    name: str | None = None
    file_id: str | None = None
    file_format: FileFormat = "jsonl"
    copy_of: int | None = None
    span: int | None = None
    column_storage: dict[str, Storage] | None = None
    column_types: str | None = None
    url: str | None = None
    size: int | None = None
    version: str | None = None


@dataclass(frozen=True, slots=True)
class Source:
    """One record of `tables.sources`, which explains the fields, without its two long ones."""

    number: int
    job: int
    place: int
    name: str | None
    file_id: str | None
    url: str | None
    size: int | None
    version: str | None
    copy_of: int | None
    file_format: FileFormat
    column_storage: dict[str, Storage] | None
    start: int | None
    span: int | None
    rows: int
    stored_until: int
    queued_until: int
    pending: bool
    attempts: int
    reached: int
    strikes: int
    lease_token: str | None

    @property
    def whole(self) -> bool:
        """All its rows are stored."""
        return self.span is not None and self.stored_until >= self.span

    def spec_of(self, spec: JobSpec) -> JobSpec:
        """The job's spec as it applies to these rows."""
        if (spec.file_format, spec.column_storage) == (self.file_format, self.column_storage):
            return spec
        return replace(spec, file_format=self.file_format, column_storage=self.column_storage)

    @classmethod
    def of(cls, record: Row[Any]) -> Self:
        return cls(**record._mapping)


@dataclass(frozen=True, slots=True)
class Columns:
    """What an export needs to know of a source."""

    name: str | None
    survey: Survey
    column_types: str | None


COLUMNS = [sources.c[each.name] for each in fields(Source)]


def add(
    connection: Connection, job: int, new: Sequence[NewSource], first_pass: bool = False, **progress: Any
) -> list[Source]:
    """With a `first_pass` to come, no planner can claim any but the first until that is done."""
    values = []
    start: int | None = 0
    for place, source in enumerate(new):
        name = source.name if len(new) > 1 else None
        values.append(
            asdict(source)
            | {"job": job, "place": place, "name": name, "start": start, "pending": True}
            | {"lease_expires_at": _NEVER if first_pass and place and new[0].span is None else 0}
            | progress
        )
        start = None if start is None or source.span is None else start + source.span
    added = connection.execute(insert(sources).returning(*COLUMNS), values)
    return sorted(map(Source.of, added), key=lambda source: source.place)


def of_job(connection: Connection, job: int) -> list[Source]:
    query = select(*COLUMNS).where(sources.c.job == job).order_by(sources.c.place)
    return [*map(Source.of, connection.execute(query))]


def numbered(connection: Connection, job: int) -> list[Source]:
    """Those whose rows have indices."""
    return [source for source in of_job(connection, job) if source.start is not None]


def total_span(connection: Connection, job: int) -> int:
    """How many rows the job's input has, chosen or not."""
    return int(connection.scalar(select(func.sum(sources.c.span)).where(sources.c.job == job)) or 0)


def by_number(connection: Connection, numbers: Collection[int]) -> dict[int, Source]:
    query = select(*COLUMNS).where(sources.c.number.in_(numbers))
    return {record.number: Source.of(record) for record in connection.execute(query)}


def columns_of(connection: Connection, job: int, places: Collection[int] | None = None) -> list[Columns]:
    """Of the sources at these places, or else of all whose rows have indices."""
    query = select(*sources.c["name", "survey", "column_types"]).order_by(sources.c.place)
    wanted = sources.c.start.is_not(None) if places is None else sources.c.place.in_(places)
    found = connection.execute(query.where(sources.c.job == job, wanted))
    return [Columns(name, Survey.load(survey), types) for name, survey, types in found]


def for_retry(connection: Connection, job: int) -> list[NewSource]:
    query = select(*COLUMNS, sources.c.column_types).where(sources.c.job == job).order_by(sources.c.place)
    return [_copy_of(Source(*old), column_types) for *old, column_types in connection.execute(query)]


def _copy_of(old: Source, column_types: str | None) -> NewSource:
    """It needs the file only for the rows that were never stored."""
    return NewSource(
        name=old.name,
        file_id=None if old.whole else old.file_id,
        file_format=old.file_format,
        copy_of=old.number,
        span=old.span,
        column_storage=old.column_storage,
        column_types=column_types,
        url=None if old.whole else old.url,
        size=old.size,
        version=old.version,
    )


def awaiting(*conditions: Any) -> Any:
    """Whether a source that has yet to be planned meets these conditions."""
    return exists().where(sources.c.pending, *conditions)
