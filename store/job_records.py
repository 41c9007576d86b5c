"""A job as the rest of the service sees it. `tables.jobs` explains the fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

from sqlalchemy import Row

from ..formats.surveys import Survey
from ..protocol.errors import LineError
from ..protocol.states import Status
from ..protocol.warnings import JobWarning
from ..rows.spec import JobSpec, Stage
from .label_counts import LabelCounts
from .step_times import StepTimes

CALL_TIER = -(2**30)  # somebody is waiting on the line


@dataclass(frozen=True, slots=True)
class Terms:
    """How a job is handled, as opposed to what it does. The API settles them, and they never change."""

    priority: int = 0  # among its owner's jobs
    tier: int = 0  # among everybody's: the lowest goes first
    hidden: bool = False  # it is in no list, and its end makes no file and no event
    dry_run: bool = False  # its planner checks the rows, and queues none
    input_file_id: str | None = None
    input_url: str | None = None
    output_url: str | None = None
    retry_of: str | None = None
    webhook_url: str | None = None
    completion_window: str | None = None  # as the user wrote it
    metadata: Mapping[str, str] | None = None
    output_expires_seconds: int | None = None


@dataclass(frozen=True, slots=True)
class Times:
    created_at: float
    planned_at: float | None
    finalizing_at: float | None
    cancelling_at: float | None
    ended_at: float | None
    expires_at: float | None


class Tally(NamedTuple):
    """The rows that have left a stage, and the tokens that they took there."""

    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    records_in: int = 0  # these are counted only where the user wrote the stages
    records_out: int = 0
    dropped: int = 0

    @classmethod
    def of(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))


@dataclass(frozen=True, slots=True)
class Output:
    """What a job's results hold, recorded as they come."""

    surveys: Mapping[str, Survey] = field(default_factory=dict)  # by view
    # The bytes of the rows' lines. A vector is not written out until it is read, so then they are unknown.
    completed_bytes: int | None = 0
    failed_bytes: int = 0
    reused: int = 0  # rows that a memo answered
    times: Mapping[str, StepTimes] = field(default_factory=dict)  # of a trial, by model
    labels: LabelCounts | None = field(default_factory=dict)  # None if it began before they were counted

    def dump(self) -> dict[str, Any]:
        surveys = {view: survey.dump() for view, survey in self.surveys.items()}
        return {
            "surveys": surveys,
            "completed_bytes": self.completed_bytes,
            "failed_bytes": self.failed_bytes,
            "reused": self.reused,
            "times": self.times,
            "labels": self.labels,
        }

    @classmethod
    def load(cls, stored: dict[str, Any]) -> Self:
        surveys = {view: Survey.load(survey) for view, survey in stored["surveys"].items()}
        times = {model: StepTimes(*sums) for model, sums in stored.get("times", {}).items()}
        sizes = stored["completed_bytes"], stored["failed_bytes"]
        return cls(surveys, *sizes, stored.get("reused", 0), times, stored.get("labels"))


@dataclass(frozen=True, slots=True)
class Job:
    number: int
    id: str
    owner: str
    status: Status
    spec: JobSpec
    stages: Sequence[Stage]
    provenance: Mapping[str, Mapping[str, Any]]
    seed: int
    terms: Terms
    times: Times
    total: int
    completed: int
    failed: int
    last_seq: int
    tallies: Sequence[Tally]
    output: Output | None
    output_file_id: str | None
    error_file_id: str | None
    errors: Sequence[LineError] | None
    warnings: Sequence[JobWarning]

    @property
    def refused(self) -> bool:
        """Its input was. A job that failed only at writing its parts has all its results."""
        return self.status is Status.FAILED and self.times.finalizing_at is None

    def queue_of(self, stage: int) -> str:
        """The model whose workers take the stage's rows: its own, or else the next one, or the last."""
        nearest = (*self.stages[stage:], *self.stages[:stage][::-1])
        return next((each.model for each in nearest if each.model), self.spec.model)

    @classmethod
    def of(cls, record: Row[Any]) -> Self:
        stored = dict(zip(record._fields, record, strict=True))
        stored.update(
            status=Status(record.status),
            spec=JobSpec.load(record.spec),
            stages=[Stage(**stage) for stage in record.stages],
            terms=Terms(*map(stored.__getitem__, _TERMS)),
            times=Times(*map(stored.__getitem__, _TIMES)),
            tallies=[Tally(*tally) for tally in record.tallies],
            output=record.output and Output.load(record.output),
            errors=record.errors and [LineError(**error) for error in record.errors],
            warnings=[JobWarning(**warning) for warning in record.warnings],
        )
        return cls(*map(stored.__getitem__, _FIELDS))


_TERMS, _TIMES, _FIELDS = ([each.name for each in fields(kind)] for kind in (Terms, Times, Job))
