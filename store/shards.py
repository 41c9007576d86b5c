"""The queue of shards: each holds some rows of one source, for one stage.

An owner's shards go by priority, then by turn. A job's shards take successive turns, counted from the turn
now being served, so jobs of one priority alternate however large they are and whenever they came.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, exists, func, insert, select, update

from .columns import NOW
from .database import Database
from .job_records import Job
from .tables import models, shards, sources
from .workers import LIVE_WORKERS

SHARD_BYTES = 1 << 20
_LOW_SHARDS = 64

FREE = shards.c.lease_expires_at < NOW
BY_ID = update(shards).where(shards.c.id == bindparam("shard"))
_WAITING = select(models.c.name, LIVE_WORKERS).where(exists().where(shards.c.model == models.c.name, FREE))


class Piece(NamedTuple):
    """One row, as the queue weighs it."""

    stage: int
    position: int
    sequences: int
    bytes: int


@dataclass(slots=True)
class Cut:
    """The rows of a shard."""

    stage: int
    positions: list[int] = field(default_factory=list)
    sequences: int = 0
    bytes: int = 0

    def values(self) -> dict[str, Any]:
        load = {"size": len(self.positions), "sequences": self.sequences, "bytes": self.bytes}
        return load | {"positions": self.positions}


def cut(pieces: Iterable[Piece], most_sequences: int, begun: Cut | None = None) -> Iterator[Cut]:
    """Only a shard of one row can pass the limits."""
    shard = begun
    for piece in pieces:
        if shard and (
            shard.stage != piece.stage
            or shard.sequences + piece.sequences > most_sequences
            or shard.bytes + piece.bytes > SHARD_BYTES
        ):
            yield shard
            shard = None
        shard = shard or Cut(piece.stage)
        shard.positions.append(piece.position)
        shard.sequences += piece.sequences
        shard.bytes += piece.bytes
    if shard:
        yield shard


def add(
    connection: Connection, job: Job, source: int, cuts: Iterable[Cut], *, held: bool = False, length: int = 0
) -> None:
    """The caller holds the job's lock. Shards that are `held` are in no queue until `let_go`."""
    for stage, group in groupby(cuts, lambda each: each.stage):
        shared = {
            "job": job.number,
            "source": source,
            "stage": stage,
            "model": None if held else job.queue_of(stage),
            "owner": job.owner,
            "tier": job.terms.tier,
            "rank": -job.terms.priority,
            "length": length,
            "attempts": 0,
        }
        turns = enumerate(group, _last_turn(connection, job, stage) + 1)
        values = (shared | each.values() | {"turn": 0 if held else turn} for turn, each in turns)
        while page := list(islice(values, 500)):
            connection.execute(insert(shards), page)


def append(
    connection: Connection, job: Job, source: int, pieces: Sequence[Piece], most_sequences: int, length: int
) -> None:
    """Queue rows of one stage as they come, filling up the last shard unless a worker has it."""
    stage = pieces[0].stage
    own = (shards.c.job == job.number, shards.c.stage == stage)
    last = select(shards).where(
        *own, shards.c.turn == select(func.max(shards.c.turn)).where(*own).scalar_subquery()
    )
    untouched = last.where(
        shards.c.source == source,
        shards.c.length == length,
        shards.c.attempts == 0,
        shards.c.lease_token.is_(None),
    )
    found = connection.execute(untouched.with_for_update(skip_locked=True)).first()
    cuts = cut(
        pieces, most_sequences, Cut(stage, found.positions, found.sequences, found.bytes) if found else None
    )
    if found:
        connection.execute(BY_ID, next(cuts).values() | {"shard": found.id})
    add(connection, job, source, cuts, length=length)


def let_go(connection: Connection, job: Job) -> None:
    """Queue the held shards of the sources whose rows have indices by now."""
    numbered = exists().where(sources.c.number == shards.c.source, sources.c.start.is_not(None))
    held = select(shards.c.stage, shards.c.id).where(
        shards.c.job == job.number, shards.c.model.is_(None), numbered
    )
    found = connection.execute(held.order_by(shards.c.stage, shards.c.source, shards.c.id)).all()
    for stage, group in groupby(found, lambda shard: shard.stage):
        turns = enumerate(group, _last_turn(connection, job, stage) + 1)
        model = job.queue_of(stage)
        connection.execute(
            BY_ID, [{"shard": shard.id, "model": model, "turn": turn} for turn, shard in turns]
        )


def runs_low(connection: Connection, job: Job) -> bool:
    """Whether workers may soon find none of the job's shards."""
    free = select(shards.c.id).where(shards.c.job == job.number, shards.c.model.is_not(None), FREE)
    return connection.scalar(free.offset(_LOW_SHARDS).limit(1)) is None


def waiting(database: Database) -> dict[str, int]:
    """The models that have a shard to claim, each with its number of live workers."""
    with database.read() as connection:
        return {model.name: model.live_workers for model in connection.execute(_WAITING)}


def lengths_needed(database: Database, job: Job) -> dict[str, int]:
    """By model, the most tokens that one of the job's rows is known to need, if a worker had too few."""
    query = select(shards.c.model, func.max(shards.c.length)).group_by(shards.c.model)
    with database.read() as connection:
        return dict(connection.execute(query.where(shards.c.job == job.number, shards.c.length > 0)).all())


_TURNS = select(shards.c.turn).where(
    *(shards.c[name] == bindparam(name) for name in ("model", "owner", "tier", "rank"))
)
_LAST_TURNS = select(
    func.coalesce(
        _TURNS.where(FREE).order_by(shards.c.turn).limit(1).scalar_subquery(),
        _TURNS.order_by(shards.c.turn.desc()).limit(1).scalar_subquery(),
        0,
    ),
    func.coalesce(
        select(func.max(shards.c.turn))
        .where(shards.c.job == bindparam("job"), shards.c.stage == bindparam("stage"))
        .scalar_subquery(),
        0,
    ),
)


def _last_turn(connection: Connection, job: Job, stage: int) -> int:
    """The turn being served, or the job's own last one if that is later."""
    queue = {"model": job.queue_of(stage), "owner": job.owner, "tier": job.terms.tier}
    place = {"rank": -job.terms.priority, "job": job.number, "stage": stage}
    return int(max(connection.execute(_LAST_TURNS, queue | place).one()))
