"""The transaction that gives each row its one result, or takes it on to its next stage."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from sqlalchemy import Connection, delete, select

from ..formats.surveys import Survey
from ..protocol.warnings import JobWarning, Warnings
from ..rows.results import RowResult
from . import bulk, jobs, leases, rows, shards, tables
from .columns import NOW
from .database import Database
from .job_records import Job, Output, Tally
from .label_counts import with_labels
from .outcomes import Advance, Failed, Finished, Outcome
from .shards import Piece
from .step_times import StepTimes
from .tables import results

FIELDS = [each.name for each in fields(RowResult)]


def commit(database: Database, outcomes: Sequence[Outcome], shard_sequences: int) -> list[Job]:
    """Store the outcomes whose leases hold, and return the jobs that this ended. Safe to repeat."""
    with database.write() as connection:
        locked = jobs.by_number(connection, {outcome.lease.shard.job for outcome in outcomes}, lock=True)
        by_job: defaultdict[int, list[Outcome]] = defaultdict(list)
        for outcome in _take_from_shards(connection, outcomes):
            by_job[outcome.lease.shard.job].append(outcome)
        changed = []
        for number, accepted in by_job.items():
            _move_records(connection, locked[number], accepted, shard_sequences)
            changed.append(_store(connection, locked[number], accepted))
    return [job for job in changed if job.status.ended]


def _take_from_shards(connection: Connection, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The fence. An outcome counts only if its shard has the lease's token and still lists the row."""
    query = select(*tables.shards.c["id", "lease_token", "size", "sequences", "bytes", "positions"])
    query = query.where(leases.under({outcome.lease for outcome in outcomes})).with_for_update()
    held = {(shard.id, shard.lease_token): shard for shard in connection.execute(query)}
    left = {key: dict.fromkeys(shard.positions, True) for key, shard in held.items()}
    accepted = [
        outcome
        for outcome in outcomes
        if left.get((outcome.lease.shard.id, outcome.lease.token), {}).pop(outcome.position, False)
    ]
    if emptied := [shard.id for key, shard in held.items() if not left[key]]:
        connection.execute(delete(tables.shards).where(tables.shards.c.id.in_(emptied)))
    if shrunk := [_shrunk(shard, [*left[key]]) for key, shard in held.items() if left[key]]:
        connection.execute(shards.BY_ID, shrunk)
    return accepted


def _shrunk(shard: Any, positions: list[int]) -> dict[str, Any]:
    sequences, size = (-(-total * len(positions) // shard.size) for total in (shard.sequences, shard.bytes))
    return {
        "shard": shard.id,
        "positions": positions,
        "size": len(positions),
        "sequences": sequences,
        "bytes": size,
    }


def _move_records(
    connection: Connection, job: Job, outcomes: Sequence[Outcome], shard_sequences: int
) -> None:
    spent: defaultdict[int, list[int]] = defaultdict(list)
    onward: defaultdict[tuple[int, int, int], list[tuple[Outcome, Advance]]] = defaultdict(list)
    left: defaultdict[tuple[int, int], dict[int, bytes]] = defaultdict(dict)
    for outcome in outcomes:
        shard, fate = outcome.lease.shard, outcome.fate
        if isinstance(fate, Advance):
            onward[shard.source, fate.stage, fate.length].append((outcome, fate))
        elif isinstance(fate, Failed) and fate.records:
            left[shard.source, fate.stage][outcome.position] = fate.records
        if outcome.reused or (shard.stage and (isinstance(fate, Finished) or fate.records)):
            spent[shard.source].append(outcome.position)
    for source, positions in spent.items():
        bulk.remove(connection, tables.records, source, positions)
    for (source, stage), kept in left.items():
        rows.put_records(connection, source, stage, kept)
    for (source, stage, length), group in onward.items():
        if new := {outcome.position: fate.records for outcome, fate in group if fate.records}:
            rows.put_records(connection, source, stage, new)
        pieces = [
            Piece(stage, outcome.position, fate.sequences, outcome.row_bytes + outcome.size)
            for outcome, fate in group
        ]
        shards.append(connection, job, source, pieces, shard_sequences, length)


def _store(connection: Connection, job: Job, outcomes: Sequence[Outcome]) -> Job:
    ended = [(outcome, outcome.fate) for outcome in outcomes if not isinstance(outcome.fate, Advance)]
    if ended:
        columns = {name: [getattr(fate.result, name) for _, fate in ended] for name in FIELDS} | {
            "seq": [*range(job.last_seq + 1, job.last_seq + 1 + len(ended))],
            "size": [outcome.row_bytes + outcome.size for outcome, _ in ended],
            "cut": [fate.cut if isinstance(fate, Finished) else None for _, fate in ended],
            "created_at": [connection.scalar(select(NOW))] * len(ended),
        }
        bulk.add(connection, results, job.number, columns)
    finished = [fate for _, fate in ended if isinstance(fate, Finished)]
    failed = [fate for _, fate in ended if isinstance(fate, Failed)]
    job = jobs.change(
        connection,
        job,
        completed=job.completed + len(finished),
        failed=job.failed + len(failed),
        last_seq=job.last_seq + len(ended),
        tallies=_tallies(job, outcomes),
        output=job.output and _with_work(_output(job.output, finished, failed), outcomes).dump(),
        warnings=[*map(asdict, _warnings(job, outcomes))],
    )
    return jobs.complete_if_done(connection, job)


def _tallies(job: Job, outcomes: Sequence[Outcome]) -> list[Tally]:
    parts = [[tally] for tally in job.tallies]
    ways: Counter[tuple[int, int, bool]] = Counter()
    for outcome in outcomes:
        first, fate = outcome.lease.shard.stage, outcome.fate
        parts[outcome.asked or first].append(outcome.usage)
        for stage, counted in enumerate(outcome.counts, first):
            parts[stage].append(counted)
        ways[first, len(parts) if isinstance(fate, Finished) else fate.stage, isinstance(fate, Failed)] += 1
    for (first, reached, failed), count in ways.items():
        for stage in range(first, reached):
            parts[stage].append(Tally(completed=count))
        if failed:
            parts[reached].append(Tally(failed=count))
    return [*map(Tally.of, parts)]


def _output(before: Output, finished: Sequence[Finished], failed: Sequence[Failed]) -> Output:
    surveys = defaultdict(Survey, before.surveys)
    for fate in finished:
        for view, cells in fate.views.items():
            surveys[view].add(cells)
    sizes = [before.completed_bytes, *(fate.line_bytes for fate in finished)]
    completed_bytes = None if None in sizes else sum(filter(None, sizes))
    failed_bytes = before.failed_bytes + sum(fate.line_bytes for fate in failed)
    new = (label for fate in finished for label in fate.labels)
    labels = None if before.labels is None else with_labels(before.labels, new)
    return replace(
        before, surveys=surveys, completed_bytes=completed_bytes, failed_bytes=failed_bytes, labels=labels
    )


def _with_work(before: Output, outcomes: Sequence[Outcome]) -> Output:
    times = dict(before.times)
    for outcome in outcomes:
        if outcome.times:
            model = outcome.lease.job.queue_of(outcome.lease.shard.stage)
            times[model] = StepTimes.of([times.get(model, StepTimes()), outcome.times])
    return replace(before, times=times, reused=before.reused + sum(outcome.reused for outcome in outcomes))


def _warnings(job: Job, outcomes: Sequence[Outcome]) -> Sequence[JobWarning]:
    by_file: defaultdict[str | None, Warnings] = defaultdict(Warnings)
    for outcome in outcomes:
        if outcome.remarks:
            by_file[outcome.lease.source.name].add(outcome.line, *outcome.remarks)
    warnings = Warnings(job.warnings)
    for name, found in by_file.items():
        for warning in found:
            warnings.merge(warning, name)
    return list(warnings)


def firsts(database: Database, job_numbers: Sequence[int]) -> dict[int, RowResult]:
    """The result of row 0, for those of the jobs that have one."""
    query = select(results.c.job, *results.c[*FIELDS]).where(
        results.c.job.in_(job_numbers), results.c.index == 0
    )
    with database.read() as connection:
        return {job: RowResult(*result) for job, *result in connection.execute(query)}
