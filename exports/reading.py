"""A job's results as exports read them: in input order, with one for each row that never ran."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..protocol.limits import Limits
from ..protocol.states import Status
from ..rows.lines import Row
from ..rows.parsing import ParsedRow, parse_row
from ..rows.results import RowResult, not_run
from ..store import outputs
from ..store.database import Database
from ..store.job_records import Job
from ..store.outputs import Fate, Stored
from ..store.sources import Source

EVERY_FATE = frozenset(Fate)


class Entry(NamedTuple):
    source: Source
    result: RowResult
    row: Row | None  # if it was asked for, or holds the result's columns

    @property
    def size(self) -> int:
        return len(self.row.data if self.row else b"") + self.result.size


@dataclass(frozen=True, slots=True)
class Results:
    database: Database
    job: Job  # results that came after this was read are left out
    limits: Limits
    indices: range = range(2**31)

    def in_order(self, fates: Collection[Fate] = EVERY_FATE, *, with_rows: bool = False) -> Iterator[Entry]:
        """A row counts as unfinished only once its job has been cancelled or has expired."""
        if self.job.status not in (Status.CANCELLED, Status.EXPIRED):
            fates = set(fates) - {Fate.UNFINISHED}
        return map(
            self._entry, outputs.in_input_order(self.database, self.job, fates, with_rows, self.indices)
        )

    def by_seq(self, wanted: range, *, with_rows: bool = False) -> Iterator[Entry]:
        return map(self._entry, outputs.by_seq(self.database, self.job, wanted, with_rows))

    def parsed(self, entry: Entry | Stored) -> ParsedRow:
        assert entry.row is not None
        return parse_row(entry.row, entry.source.spec_of(self.job.spec), self.limits)

    def _entry(self, stored: Stored) -> Entry:
        return Entry(
            stored.source, stored.result or not_run(self.parsed(stored), self.job.status), stored.row
        )
