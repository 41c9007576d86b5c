"""A job's results as exports read them: in input order, with one for each row that never ran."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from ..protocol.limits import Limits
from ..protocol.states import Status
from ..rows.lines import Row
from ..rows.parsing import ParsedRow, parse_row
from ..rows.results import NOT_RUN, RowResult, not_run
from ..stages.flows import Flow
from ..store import outputs
from ..store.database import Database
from ..store.job_records import Job
from ..store.outputs import Fate, Stored, Wanted
from ..store.sources import Source

EVERY_FATE = frozenset(Fate)
_INDEX = attrgetter("result.index")


class Entry(NamedTuple):
    job: Job
    source: Source
    result: RowResult
    row: Row | None  # if it was asked for, or holds the result's columns

    @property
    def fate(self) -> Fate:
        if self.result.cause is None:
            return Fate.SUCCEEDED
        return Fate.UNFINISHED if self.result.status_code == NOT_RUN else Fate.FAILED

    @property
    def size(self) -> int:
        return len(self.row.data if self.row else b"") + self.result.size


@dataclass(frozen=True, slots=True)
class Results:
    database: Database
    job: Job  # results that came after this was read are left out
    limits: Limits
    indices: range = range(2**31)
    retries: Sequence[Job] = ()  # whose results are folded in, oldest first

    def in_order(self, fates: Collection[Fate] = EVERY_FATE, *, with_rows: bool = False) -> Iterator[Entry]:
        """Of a row's results, a success comes before a failure, and a later one before an earlier."""
        if not self.retries:
            return self._of(self.job, fates, with_rows)
        newest_first = [self._of(job, EVERY_FATE, with_rows) for job in [*self.retries[::-1], self.job]]
        rows = groupby(heapq.merge(*newest_first, key=_INDEX), _INDEX)
        best = (min(entries, key=lambda entry: entry.fate.value) for _, entries in rows)
        return (entry for entry in best if entry.fate in fates)

    def by_seq(self, wanted: Wanted, *, with_rows: bool = False) -> Iterator[Entry]:
        found = outputs.by_seq(self.database, self.job, wanted, with_rows)
        return (self._entry(self.job, stored) for stored in found)

    def at(self, sizes: Iterable[tuple[int, int]]) -> Iterator[Entry]:
        """With their rows. Each index comes with about its bytes."""
        found = outputs.at(self.database, self.job, sizes, with_rows=True)
        return (self._entry(self.job, stored) for stored in found)

    def flow(self, job: Job | None = None) -> Flow:
        """The job's, or one of its retries'."""
        job = job or self.job
        return Flow.of(job.spec.kind, job.stages, job.provenance)

    def parsed(self, entry: Entry) -> ParsedRow:
        return self._parsed(entry.job, entry)

    def _of(self, job: Job, fates: Collection[Fate], with_rows: bool) -> Iterator[Entry]:
        """A row counts as unfinished only once its job has been cancelled or has expired."""
        if job.status not in (Status.CANCELLED, Status.EXPIRED):
            fates = set(fates) - {Fate.UNFINISHED}
        found = outputs.in_input_order(self.database, job, fates, with_rows, self.indices)
        return (self._entry(job, stored) for stored in found)

    def _parsed(self, job: Job, found: Entry | Stored) -> ParsedRow:
        assert found.row is not None
        return parse_row(found.row, found.source.spec_of(job.spec), self.limits)

    def _entry(self, job: Job, stored: Stored) -> Entry:
        result = stored.result or not_run(self._parsed(job, stored), job.status)
        return Entry(job, stored.source, result, stored.row)
