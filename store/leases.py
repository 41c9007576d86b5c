"""Workers' leases on shards."""

import secrets
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, zip_longest
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, bindparam, case, exists, func, insert, select, update

from ..rows.lines import Row
from ..rows.spec import JobSpec
from . import bulk, jobs, rows, shares, sources, tables
from .columns import NOW
from .database import Database
from .job_records import Job
from .shards import BY_ID, FREE
from .shares import ALONE, SPLIT, Room, Shard
from .sources import Source
from .tables import models, shards
from .workers import Worker

_MAX_CLAIM_SHARDS = 64  # of each owner

_Queue = tuple[Worker, str]  # and an owner
_Queues = Mapping[_Queue, list[Shard]]

_OF_MODEL = shards.c.model == bindparam("model")
_CURRENT = exists().where(
    models.c.name == bindparam("model"), models.c.fingerprint == bindparam("fingerprint")
)
# One look-up for each owner. DISTINCT would read the whole queue.
_first = select(func.min(shards.c.owner).label("owner")).where(_OF_MODEL).cte("owners", recursive=True)
_following = (
    select(func.min(shards.c.owner)).where(_OF_MODEL, shards.c.owner > _first.c.owner).scalar_subquery()
)
_all = _first.union_all(select(_following).select_from(_first).where(_first.c.owner.is_not(None)))
_OWNERS = select(_all.c.owner).where(_all.c.owner.is_not(None))
_NEXT = (
    select(*shards.c[Shard._fields])
    .where(_OF_MODEL, shards.c.owner == bindparam("owner"), FREE, _CURRENT)
    .where(shards.c.length <= bindparam("length"), shards.c.attempts <= bindparam("attempts"))
    .order_by(shards.c.tier, shards.c.rank, shards.c.turn, shards.c.id)
    .limit(bindparam("most"))
)
_NEXT_LOCKED = _NEXT.with_for_update(skip_locked=True, of=shards)
# A row that is to run alone may first wait for others, so its attempt counts when it starts.
_COUNTED = case((shards.c.attempts < ALONE, shards.c.attempts + 1), else_=shards.c.attempts)


class Leased(NamedTuple):
    row: Row
    records: bytes | None  # at the first stage, None or a memo's line with its answer


@dataclass(frozen=True, slots=True, eq=False)
class Lease:
    shard: Shard  # as it was before this claim
    token: str  # the fence: a write under this lease counts only while the shard still has it
    job: Job
    source: Source
    spec: JobSpec  # the job's, for this source
    rows: deque[Leased]  # its holder takes them out as it begins them

    @property
    def model(self) -> str:
        return self.job.queue_of(self.shard.stage)


def claim(database: Database, workers: Sequence[Worker], room: Room, lease_seconds: float) -> list[Lease]:
    """Lease the best shards until the room is full. The `workers` share it, and take turns in this order."""

    def read(connection: Connection, counts: Mapping[_Queue, int], query: Any = _NEXT) -> _Queues:
        found = {}
        for (worker, owner), most in counts.items():
            which = {"model": worker.model, "fingerprint": worker.fingerprint, "length": worker.max_length}
            records = connection.execute(query, which | {"owner": owner, "most": most, "attempts": attempts})
            found[worker, owner] = [*map(Shard._make, records.all())]
        return found

    attempts = room.most_attempts
    with database.read() as connection:  # most looks find nothing, and need no write lock
        queues = [
            (worker, owner)
            for worker in _with_shards(connection, workers)
            for owner in connection.scalars(_OWNERS, {"model": worker.model}).all()
        ]
        if not _choose(room, read(connection, dict.fromkeys(queues, 1))):
            return []
        seen = read(connection, dict.fromkeys(queues, _MAX_CLAIM_SHARDS))
    # Lock each queue as far as it is wanted. What another worker takes meanwhile gives way to what follows.
    best = set(_choose(room, seen))
    wanted = {
        queue: place for queue, found in seen.items() for place, shard in enumerate(found, 1) if shard in best
    }
    token = secrets.token_hex(8)
    lease = update(shards).values(lease_token=token, lease_expires_at=NOW + lease_seconds, attempts=_COUNTED)
    with database.write() as connection:
        chosen = _choose(room, read(connection, wanted, _NEXT_LOCKED))
        taken = lease.where(shards.c.id.in_([shard.id for shard in chosen]))
        found = connection.execute(taken.returning(shards.c.id, shards.c.positions))
        positions = {shard.id: shard.positions for shard in found}
    for place, shard in enumerate(chosen):
        if shard.attempts >= SPLIT and shard.size > 1:
            chosen[place], positions[shard.id] = _split(database, shard, token), positions[shard.id][:1]
    with database.read() as connection:
        return _load(connection, chosen, positions, token)


def _with_shards(connection: Connection, workers: Sequence[Worker]) -> Sequence[Worker]:
    """One query for many adapters, most of which have no work."""
    if len(workers) == 1:
        return workers
    names = set(
        connection.scalars(select(models.c.name).where(exists().where(shards.c.model == models.c.name)))
    )
    return [worker for worker in workers if worker.model in names]


def _choose(room: Room, queues: _Queues) -> list[Shard]:
    """An owner's queues of several models make one, in which equally urgent shards alternate."""
    by_owner: dict[str, list[list[Shard]]] = {}
    for (_, owner), found in queues.items():
        by_owner.setdefault(owner, []).append(found)
    merged = {
        owner: sorted(filter(None, chain(*zip_longest(*own))), key=lambda shard: (shard.tier, shard.rank))
        for owner, own in by_owner.items()
    }
    return shares.choose(room, merged)


def _split(database: Database, shard: Shard, token: str) -> Shard:
    """Keep the first row, and give each of the others a shard of its own."""
    single = {
        "size": 1,
        "sequences": max(shard.sequences // shard.size, 1),
        "bytes": shard.bytes // shard.size,
    }
    with database.write() as connection:
        jobs.by_number(connection, [shard.job], lock=True)
        ours = select(shards).where(shards.c.id == shard.id, shards.c.lease_token == token)
        if whole := connection.execute(ours.with_for_update()).mappings().first():
            first, *others = whole["positions"]
            connection.execute(BY_ID, single | {"shard": shard.id, "positions": [first]})
            free = {"lease_token": None, "lease_expires_at": 0, "attempts": shard.attempts}
            alike = {name: value for name, value in whole.items() if name != "id"} | single | free
            connection.execute(insert(shards), [alike | {"positions": [position]} for position in others])
    return shard._replace(**single)  # type: ignore[arg-type]


def _load(
    connection: Connection, chosen: Sequence[Shard], positions: Mapping[int, list[int]], token: str
) -> list[Lease]:
    """Leaves out a shard whose rows have gone since, with its job or to another worker."""
    its_jobs = jobs.by_number(connection, {shard.job for shard in chosen})
    its_sources = sources.by_number(connection, {shard.source for shard in chosen})
    leases = []
    for (number, stage), group in groupby(chosen, lambda shard: (shard.source, shard.stage)):
        if (source := its_sources.get(number)) is None or (job := its_jobs.get(source.job)) is None:
            continue
        assert source.start is not None
        alike, spec = list(group), source.spec_of(job.spec)
        found: dict[int, Row] = {}
        records: dict[int, Any] = {}
        for page in bulk.pages(
            (at, shard.bytes // shard.size) for shard in alike for at in positions[shard.id]
        ):
            found |= rows.fetch(connection, number, page, source.start)
            records |= (
                bulk.fetch(connection, tables.records, number, page) if stage or spec.memo_file_id else {}
            )
        for shard in alike:
            own = positions[shard.id]
            if all(at in found and (at in records or not stage) for at in own):
                leased = deque(Leased(found[at], records[at].data if at in records else None) for at in own)
                leases.append(Lease(shard, token, job, source, spec, leased))
    return leases


def under(leases: Collection[Lease]) -> ColumnElement[bool]:
    """The shards that still carry one of these leases' tokens."""
    return and_(
        shards.c.id.in_({lease.shard.id for lease in leases}),
        shards.c.lease_token.in_({lease.token for lease in leases}),
    )


def renew(database: Database, leases: Collection[Lease], lease_seconds: float) -> dict[Lease, bool]:
    """Return the leases that are gone, each with whether another claim took it (else its job ended)."""
    with database.write() as connection:
        _set(connection, under(leases), lease_expires_at=NOW + lease_seconds)
        found = select(shards.c.id, shards.c.lease_token).where(
            shards.c.id.in_({lease.shard.id for lease in leases})
        )
        tokens = {shard.id: shard.lease_token for shard in connection.execute(found)}
    return {lease: lease.shard.id in tokens for lease in leases if tokens.get(lease.shard.id) != lease.token}


def count_attempt(database: Database, lease: Lease) -> None:
    """For a row that is about to run alone."""
    with database.write() as connection:
        _set(connection, under([lease]), attempts=lease.shard.attempts + 1)


def release(database: Database, attempts: Mapping[Lease, int]) -> None:
    """Free the shards, each with the attempts that now count against it."""
    with database.write() as connection:
        for count in set(attempts.values()):
            alike = [lease for lease in attempts if attempts[lease] == count]
            _set(connection, under(alike), lease_token=None, lease_expires_at=0, attempts=count)


def release_all(database: Database) -> None:
    """Forget every lease and heartbeat. For a supervisor that knows that nothing else uses the database."""
    with database.write() as connection:
        for table in (shards, tables.sources):
            leased = update(table).where(table.c.lease_token.is_not(None))
            connection.execute(leased.values(lease_token=None, lease_expires_at=0))
        for table in (tables.workers, tables.standbys):
            connection.execute(table.delete())


def _set(connection: Connection, which: ColumnElement[bool], **values: object) -> None:
    # A locked shard is being deleted or claimed. Waiting for it could deadlock with the end of its job.
    unlocked = select(shards.c.id).where(which).with_for_update(skip_locked=True).correlate(None)
    connection.execute(update(shards).where(shards.c.id.in_(unlocked)).values(values))
