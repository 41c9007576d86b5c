"""What a worker made of one row at one stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..protocol.warnings import Remark
from ..rows.results import RowResult
from .job_records import Tally
from .leases import Lease
from .step_times import StepTimes


@dataclass(slots=True)
class Advance:
    """The row joins a queue: a later stage's, or its own again if it needs a worker that holds more."""

    stage: int
    records: bytes | None  # None leaves them as they are
    sequences: int
    length: int = 0  # the tokens that its next worker must hold


@dataclass(slots=True)
class Finished:
    result: RowResult
    line_bytes: int | None  # None if it has vectors or records
    views: Mapping[str, Mapping[str, Any]]  # its cells in each view of the job, for their surveys
    labels: Sequence[tuple[str, str | None]] = ()  # for `LabelCounts`
    cut: str | None = None  # as in `tables.results`


@dataclass(slots=True)
class Failed:
    result: RowResult
    line_bytes: int
    stage: int
    records: bytes | None = None  # that this stage got, for a retry. None leaves them as they are


@dataclass(slots=True)  # these are made for every row, and freezing would triple the cost of that
class Outcome:
    lease: Lease
    index: int
    fate: Advance | Finished | Failed
    row_bytes: int = 0  # of the input
    usage: Tally = Tally()  # noqa: RUF009
    line: int = 0  # the row's place in its file, for the remarks
    remarks: Sequence[Remark] = ()
    reused: bool = False  # a memo had its answer
    times: StepTimes | None = None  # its share of the engine's, in a trial
    asked: int | None = None  # the stage that `usage` is of, if not the shard's
    counts: Sequence[Tally] = ()  # of records, for each stage from the shard's on

    @property
    def position(self) -> int:
        return self.index - (self.lease.source.start or 0)

    @property
    def size(self) -> int:
        """What it takes to store."""
        if isinstance(self.fate, Finished):
            return self.fate.result.size
        return len(self.fate.records or b"") + (self.fate.result.size if isinstance(self.fate, Failed) else 0)
