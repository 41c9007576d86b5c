"""Opens a source, and gives its rows."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from ..formats.errors import FileError
from ..formats.reading import OpenFile, open_file
from ..locations.drivers import read_unchanged
from ..locations.roots import Roots
from ..locations.urls import Entry, Location
from ..protocol.warnings import Remark, Warnings
from ..rows.lines import Row
from ..settings import Settings
from ..store import files, jobs, plans, rows, sources
from ..store.database import Database
from ..store.job_records import Job
from ..store.plans import Claim
from ..store.rows import Waiting
from ..store.sources import NewSource, Source


def chunks_of(settings: Settings, database: Database, source: Source | NewSource) -> Iterator[bytes] | None:
    """The bytes of a source's file. None if its rows came inline."""
    if source.url:
        Roots(settings.storage_roots).check(location := Location.parse(source.url))
        return read_unchanged(Entry(location, size=source.size or 0, version=source.version or ""))
    return files.read_chunks(database, source.file_id) if source.file_id else None


class Input:
    """`claim` comes to know the source's file, and `span` counts the positions seen so far."""

    def __init__(
        self, settings: Settings, database: Database, claim: Claim, warnings: Warnings, cleanup: ExitStack
    ) -> None:
        self.claim = claim
        self.span = 0
        self._database = database
        self._warnings = warnings
        self._file: OpenFile | None = None
        if (chunks := chunks_of(settings, database, claim.source)) is not None:
            options = claim.source.spec_of(claim.job.spec).file_options
            self._file = file = cleanup.enter_context(open_file(chunks, options, settings, warnings))
            self.claim = plans.describe(
                database,
                claim,
                file_format=file.file_format,
                column_types=file.contents.column_types,
                column_storage=file.contents.column_storage,
            )

    def rows(self) -> Iterator[Waiting]:
        """Those that the job is to answer."""
        spec, given = self.claim.job.spec, self._every_row()
        if spec.is_trial and self._file:  # rows that are stored have been chosen already
            given = self._chosen(given)
        return (
            rows.with_record_sizes(self._database, self.claim.source, given) if spec.memo_file_id else given
        )

    def _chosen(self, given: Iterator[Waiting]) -> Iterator[Waiting]:
        job, start, span = self.claim.job, self.claim.source.start, self.claim.source.span
        assert start is not None and span is not None
        with self._database.read() as connection:
            chosen = job.spec.chosen(sources.total_span(connection, job.number))
        wanted = {index - start for index in chosen if start <= index < start + span}
        while wanted and (waiting := next(given, None)):
            if waiting.row.index in wanted:
                wanted.remove(waiting.row.index)
                yield waiting

    def _every_row(self) -> Iterator[Waiting]:
        """By position. A retry has another job's unanswered rows, and then those that it never read."""
        source, first = self.claim.source, 0
        if source.copy_of is None and self._file is None:
            yield from rows.unanswered(self._database, source, 0, 0)
        while source.copy_of is not None:
            job, old = self._copied(source.copy_of)
            direct = source is self.claim.source
            yield from rows.unanswered(self._database, old, first, _same_stages(job, self.claim.job) * direct)
            with self._database.read() as connection:
                if not direct and jobs.is_deleted(connection, job.number):  # nothing kept its rows meanwhile
                    raise _gone()
            if old.whole:
                return
            source, self.span = old, (first := max(first, old.stored_until))
        for row in self._rows_of_file():
            self.span = row.index + 1
            if row.index >= first:
                yield Waiting(row)

    def _rows_of_file(self) -> Iterator[Row]:
        """Tools that split a data set leave empty shards, so among several files one may have no rows."""
        try:
            yield from self._file.rows if self._file else ()
        except FileError as error:
            if error.code != "empty_file" or self.claim.source.name is None:
                raise
            self._warnings.add(0, Remark("empty_shard", error.message))

    def _copied(self, number: int) -> tuple[Job, Source]:
        with self._database.read() as connection:
            source = sources.by_number(connection, [number]).get(number)
            if source is None or (job := jobs.by_number(connection, [source.job]).get(source.job)) is None:
                raise _gone()
        return job, source


def _same_stages(old: Job, new: Job) -> int:
    """How many stages would do in `new` what they did in `old`, so that their work can be kept."""
    spec = old.spec
    if spec.kind == "stages":  # these only repeat what its stages say
        spec = replace(
            spec, **{name: getattr(new.spec, name) for name in ("model", "endpoint", "params", "reads")}
        )
    if (spec, old.seed) != (new.spec, new.seed):
        return 0
    for place, (before, now) in enumerate(zip(old.stages, new.stages, strict=False)):
        if before != now or (now.model and old.provenance[now.model] != new.provenance[now.model]):
            return place
    return len(new.stages) - 1  # a row that had got past them all has no stage left to start at


def _gone() -> FileError:
    return FileError(
        "the job that had the rows to retry was deleted; submit the input again", "job_not_found"
    )
