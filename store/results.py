"""The transaction that gives each row its one result."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, select, update

from ..protocol.states import Status
from ..protocol.warnings import Remark, Warnings
from ..rows.results import Result
from . import bulk, jobs, shards, tables
from .database import Database
from .jobs import Job
from .shards import Lease
from .tables import candidates, results

_SHRINK = update(tables.shards).where(tables.shards.c.id == bindparam("shard"))


class Tokens(NamedTuple):
    """What a row adds to its job's counters of the same names."""

    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a worker made of one row: its result, or the candidates that best-of-n has yet to score."""

    lease: Lease
    index: int
    value: Result | bytes
    tokens: Tokens = Tokens()  # noqa: RUF009
    line: int = 0  # the row's place in its file, for the remarks
    remarks: Sequence[Remark] = ()

    @property
    def size(self) -> int:
        return len(self.value if isinstance(self.value, bytes) else self.value.line)


def commit(database: Database, outcomes: Sequence[Outcome]) -> list[Job]:
    """Store the outcomes whose leases hold, and return the jobs that this ended. Safe to repeat."""
    numbers = {outcome.lease.job.number for outcome in outcomes}
    in_order = select(tables.jobs).where(tables.jobs.c.number.in_(numbers)).order_by(tables.jobs.c.number)
    with database.write() as connection:
        # Jobs before shards, and in one order: whoever ends a job locks the same way.
        locked = {record.number: Job.of(record) for record in connection.execute(in_order.with_for_update())}
        by_job: defaultdict[int, list[Outcome]] = defaultdict(list)
        for outcome in _take_from_shards(connection, outcomes):
            by_job[outcome.lease.job.number].append(outcome)
        changed = [_store(connection, locked[number], accepted) for number, accepted in by_job.items()]
    return [job for job in changed if job.status.ended]


def _take_from_shards(connection: Connection, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The fence. An outcome counts only if its shard has the lease's token and still lists the row."""
    held = select(tables.shards).where(shards.under({outcome.lease for outcome in outcomes}))
    left = {
        (shard.id, shard.lease_token): dict.fromkeys(shard.indices, True)
        for shard in connection.execute(held.with_for_update())
    }
    accepted = [
        outcome
        for outcome in outcomes
        if left.get((outcome.lease.shard, outcome.lease.token), {}).pop(outcome.index, False)
    ]
    if emptied := [shard for (shard, _), indices in left.items() if not indices]:
        connection.execute(delete(tables.shards).where(tables.shards.c.id.in_(emptied)))
    if rest := [
        {"shard": shard, "indices": list(indices), "size": len(indices)}
        for (shard, _), indices in left.items()
        if indices
    ]:
        connection.execute(_SHRINK, rest)
    return accepted


def _store(connection: Connection, job: Job, outcomes: Sequence[Outcome]) -> Job:
    finished = [outcome.value for outcome in outcomes if isinstance(outcome.value, Result)]
    to_score = {outcome.index: outcome.value for outcome in outcomes if isinstance(outcome.value, bytes)}
    if to_score:
        bulk.add(connection, candidates, job.number, {"index": [*to_score], "data": [*to_score.values()]})
        shards.add(connection, job, [list(to_score)], scoring=True)
    if finished:
        first = job.completed + job.failed + 1
        columns = {
            name: [getattr(result, name) for result in finished] for name in ("index", "line", "cause")
        }
        bulk.add(connection, results, job.number, columns | {"seq": [*range(first, first + len(finished))]})
    if finished and job.reward_model:
        scored = delete(candidates).where(
            candidates.c.job == job.number, candidates.c.index == bindparam("at")
        )
        connection.execute(scored, [{"at": result.index} for result in finished])
    completed = [len(result.line) + 1 for result in finished if result.cause is None]
    failed = [len(result.line) + 1 for result in finished if result.cause is not None]
    tokens = {
        name: getattr(job, name) + sum(getattr(outcome.tokens, name) for outcome in outcomes)
        for name in Tokens._fields
    }
    warnings = Warnings(job.warnings)
    for outcome in outcomes:
        warnings.add(outcome.line, *outcome.remarks)
    job = jobs.change(
        connection,
        job,
        completed=job.completed + len(completed),
        failed=job.failed + len(failed),
        completed_bytes=job.completed_bytes + sum(completed),
        failed_bytes=job.failed_bytes + sum(failed),
        warnings=[*map(asdict, warnings)],
        **tokens,
    )
    return jobs.end(connection, job, Status.COMPLETED) if job.completed + job.failed == job.total else job


def first_lines(database: Database, job_numbers: Sequence[int]) -> dict[int, bytes]:
    """The result of row 0, for those of the jobs that have one."""
    query = select(results.c.job, results.c.line).where(results.c.job.in_(job_numbers), results.c.index == 0)
    with database.read() as connection:
        return {result.job: result.line for result in connection.execute(query)}
