"""The queue of shards, and workers' leases on them.

Shards go by priority, then by turn. A job's shards take successive turns, counted from the turn now being
served, so jobs of one priority alternate however large they are and whenever they came.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    and_,
    bindparam,
    exists,
    func,
    insert,
    select,
    update,
)

from ..rows.lines import Row
from . import bulk, rows
from .columns import NOW
from .database import Database
from .jobs import Job
from .tables import candidates, jobs, models, shards, workers
from .workers import LIVE_WORKERS, Worker

_FREE = shards.c.lease_expires_at < NOW
_CURRENT = exists().where(models.c.name == shards.c.model, models.c.fingerprint == bindparam("fingerprint"))
_NEXT = (
    select(shards)
    .where(shards.c.model == bindparam("model"), _FREE, _CURRENT)
    .order_by(shards.c.rank, shards.c.turn, shards.c.id)
    .limit(bindparam("most"))
)
_NEXT_LOCKED = _NEXT.with_for_update(skip_locked=True, of=shards)
_WAITING = select(models.c.name, LIVE_WORKERS).where(exists().where(shards.c.model == models.c.name, _FREE))
_MAX_CLAIM_SHARDS = 64


@dataclass(frozen=True, slots=True, eq=False)
class Lease:
    shard: int
    token: str  # the fence: a write under this lease counts only while the shard still has it
    job: Job
    rows: Sequence[tuple[Row, bytes | None]]  # each with its candidates, in best-of-n's second stage


def add(connection: Connection, job: Job, groups: Iterable[Sequence[int]], *, scoring: bool = False) -> None:
    model = job.reward_model if scoring else job.model
    turns = select(shards.c.turn).where(shards.c.model == model, shards.c.rank == -job.priority).limit(1)
    serving = func.coalesce(
        turns.where(_FREE).order_by(shards.c.turn).scalar_subquery(),
        turns.order_by(shards.c.turn.desc()).scalar_subquery(),
        0,
    )
    own = select(func.max(shards.c.turn)).where(shards.c.job == job.number, shards.c.scoring == scoring)
    last_turn = max(connection.execute(select(serving, func.coalesce(own.scalar_subquery(), 0))).one())
    shared = {"job": job.number, "model": model, "scoring": scoring, "rank": -job.priority}
    values = (
        shared | {"indices": indices, "size": len(indices), "turn": turn}
        for turn, indices in enumerate(groups, last_turn + 1)
    )
    while page := list(islice(values, 500)):
        connection.execute(insert(shards), page)


def claim(
    database: Database, worker: Worker, held: Mapping[int, int], room: int, lease_seconds: float
) -> list[Lease]:
    """Lease the best shards until the worker has `room` rows. `held` counts its rows by priority.

    Rows of a lower priority than a shard's take up no room for it, so urgent work gets into a full worker.
    """

    def choose(connection: Connection, query: Executable, most: int) -> list[Any]:
        found = connection.execute(
            query, {"model": worker.model, "fingerprint": worker.fingerprint, "most": most}
        )
        chosen, taken = [], 0
        for shard in found.all():
            if taken + sum(count for priority, count in held.items() if priority >= -shard.rank) >= room:
                break
            chosen.append(shard)
            taken += shard.size
        return chosen

    with database.read() as connection:  # most looks find nothing, and need no write lock
        wanted = choose(connection, _NEXT, 1) and choose(connection, _NEXT, _MAX_CLAIM_SHARDS)
    if not wanted:
        return []
    token = secrets.token_hex(8)
    with database.write() as connection:
        chosen = choose(connection, _NEXT_LOCKED, len(wanted))
        lease = update(shards).values(lease_token=token, lease_expires_at=NOW + lease_seconds)
        connection.execute(lease.where(shards.c.id.in_([shard.id for shard in chosen])))
        records = connection.execute(select(jobs).where(jobs.c.number.in_({shard.job for shard in chosen})))
        by_number = {record.number: Job.of(record) for record in records}
        leases = []
        for (job, scoring), group in groupby(chosen, lambda shard: (shard.job, shard.scoring)):
            alike = list(group)
            loaded = _load(connection, job, scoring, [index for shard in alike for index in shard.indices])
            for shard in alike:
                leases.append(Lease(shard.id, token, by_number[job], list(islice(loaded, shard.size))))
        return leases


def _load(
    connection: Connection, job: int, scoring: bool, indices: Sequence[int]
) -> Iterator[tuple[Row, bytes | None]]:
    found = rows.fetch(connection, job, indices)
    answers = bulk.fetch(connection, candidates, job, indices) if scoring else {}
    return ((found[index], answers[index].data if scoring else None) for index in indices)


def under(leases: Collection[Lease]) -> ColumnElement[bool]:
    """The shards that still carry one of these leases' tokens."""
    return and_(
        shards.c.id.in_({lease.shard for lease in leases}),
        shards.c.lease_token.in_({lease.token for lease in leases}),
    )


def renew(database: Database, leases: Collection[Lease], lease_seconds: float) -> dict[Lease, bool]:
    """Return the leases that are gone, each with whether another claim took it (else its job ended)."""
    with database.write() as connection:
        _set(connection, under(leases), lease_expires_at=NOW + lease_seconds)
        found = select(shards.c.id, shards.c.lease_token).where(
            shards.c.id.in_({lease.shard for lease in leases})
        )
        tokens = {shard.id: shard.lease_token for shard in connection.execute(found)}
    return {lease: lease.shard in tokens for lease in leases if tokens.get(lease.shard) != lease.token}


def release(database: Database, leases: Collection[Lease]) -> None:
    with database.write() as connection:
        _set(connection, under(leases), lease_token=None, lease_expires_at=0)


def release_all(database: Database) -> None:
    """Forget every lease and heartbeat. For a supervisor that knows that nothing else uses the database."""
    with database.write() as connection:
        for table in (shards, jobs):
            leased = update(table).where(table.c.lease_token.is_not(None))
            connection.execute(leased.values(lease_token=None, lease_expires_at=0))
        connection.execute(workers.delete())


def _set(connection: Connection, which: ColumnElement[bool], **values: object) -> None:
    # A locked shard is being deleted or claimed. Waiting for it could deadlock with the end of its job.
    unlocked = select(shards.c.id).where(which).with_for_update(skip_locked=True).correlate(None)
    connection.execute(update(shards).where(shards.c.id.in_(unlocked)).values(values))


def waiting(database: Database) -> dict[str, int]:
    """The models that have a shard to claim, each with its number of live workers."""
    with database.read() as connection:
        return {model.name: model.live_workers for model in connection.execute(_WAITING)}
