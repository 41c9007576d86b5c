"""The models that an operator has listed, for workers to load on demand, and the work that waits for them."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

from sqlalchemy import Connection, case, delete, exists, func, insert, select, update

from ..engine.model_info import EngineOptions, ModelInfo
from . import models, tables
from .columns import NOW
from .database import Database
from .errors import Conflict
from .shards import FREE
from .standbys import LOADING
from .tables import jobs, listings, shards
from .workers import LIVE_WORKERS

Description = tuple[ModelInfo, dict[str, bytes]]  # with its tokenizer's files


class Member(NamedTuple):
    """A listing's model, or one of its adapters."""

    live_workers: int
    has_work: bool


@dataclass(frozen=True, slots=True)
class Listing:
    """What one engine loads: a model, with its adapters."""

    name: str
    options: EngineOptions
    created_at: float  # listing it again makes another
    loaded: bool
    loading_workers: int
    members: Mapping[str, Member]

    @property
    def workers(self) -> int:
        """That are loading it, or have it with all its adapters."""
        return self.loading_workers + min(member.live_workers for member in self.members.values())

    @property
    def has_work(self) -> bool:
        return any(member.has_work for member in self.members.values())

    def without(self, adapters: Collection[str]) -> Self:
        lora = tuple((name, path) for name, path in self.options.lora if name not in adapters)
        members = {name: member for name, member in self.members.items() if name not in adapters}
        return replace(self, options=replace(self.options, lora=lora), members=members)


@dataclass(frozen=True, slots=True)
class Demand:
    """One job's rows in the queues of one listing."""

    name: str
    job: int
    owner: str
    tier: int
    rank: int
    sequences: int  # that no worker holds
    length: int  # the tokens that a worker must be able to hold, to take any of those
    age_seconds: float  # of the job
    unserved_seconds: float  # since the job was made, or since a worker last had the model


def add(database: Database, name: str, options: EngineOptions, described: Mapping[str, Description]) -> None:
    """List the model and its adapters, all of which are `described`, in place of what `name` listed."""
    paths = {name: None} | dict(options.lora)
    shared = {"base": name, "options": asdict(replace(options, lora=()))}
    with database.write() as connection:
        for adapter in models.adapters_of(connection, name):
            if adapter not in paths:
                models.delete_unused(connection, adapter)
        for each, path in sorted(paths.items()):
            if path and (own := models.adapters_of(connection, each)):
                raise Conflict(f"{each} is the base of {', '.join(own)}; give the adapter another name")
            loaded = models.relist(connection, each, *described[each], options)
            connection.execute(delete(listings).where(listings.c.name == each))
            connection.execute(insert(listings).values(name=each, adapter=path, loaded=loaded, **shared))


def list_all(database: Database) -> dict[str, Listing]:
    has_work = exists().where(shards.c.model == listings.c.name)
    query = select(listings, LIVE_WORKERS, LOADING, has_work.label("has_work")).join(tables.models)
    with database.read() as connection:
        found = connection.execute(query.order_by(listings.c.name)).all()
    members: dict[str, list[Any]] = {}
    for row in found:
        members.setdefault(row.base, []).append(row)
    return {
        row.name: Listing(
            row.name,
            _options(row.options, {each.name: each.adapter for each in members[row.name] if each.adapter}),
            row.created_at,
            row.loaded,
            row.loading_workers,
            {each.name: Member(each.live_workers, each.has_work) for each in members[row.name]},
        )
        for row in found
        if row.name == row.base
    }


def demands(database: Database, names: Collection[str]) -> list[Demand]:
    """Reads all the shards of these models and adapters. An adapter's count for its base."""
    queued = (
        select(
            listings.c.base,
            *shards.c["job", "owner", "tier", "rank"],
            func.sum(case((FREE, shards.c.sequences), else_=0)).label("sequences"),
            func.min(case((FREE, shards.c.length))).label("length"),
            func.max(listings.c.served_at).label("served_at"),
        )
        .join(shards, shards.c.model == listings.c.name)
        .where(listings.c.name.in_(names))
        .group_by(listings.c.base, *shards.c["job", "owner", "tier", "rank"])
        .subquery()
    )
    query = select(queued, NOW - jobs.c.created_at, NOW - queued.c.served_at).join(
        jobs, jobs.c.number == queued.c.job
    )
    with database.read() as connection:
        found = connection.execute(query).all()
    return [
        Demand(name, job, owner, tier, rank, int(sequences), length or 0, age, min(age, unserved))
        for name, job, owner, tier, rank, sequences, length, _, age, unserved in found
    ]


def note_served(database: Database, listing: Listing) -> None:
    with database.write() as connection:
        _note(connection, listing, listing.members, served_at=NOW)


def note_failure(
    database: Database, listing: Listing, error: str, retry_seconds: float, adapter: str | None = None
) -> None:
    """Of that one adapter, or else of the model and so of its adapters too."""
    names = [adapter] if adapter else listing.members
    with database.write() as connection:
        _note(connection, listing, names, error=error, retry_at=NOW + retry_seconds)


def _note(connection: Connection, listing: Listing, names: Collection[str], **values: object) -> None:
    """Unless it has been listed again since."""
    base = listings.alias("listed")
    current = exists().where(base.c.name == listing.name, base.c.created_at == listing.created_at)
    own = select(listings.c.name).where(listings.c.name.in_([*names]), listings.c.base == listing.name)
    in_order = own.where(current).order_by(listings.c.name)
    locked = connection.scalars(in_order.with_for_update(of=listings)).all()
    connection.execute(update(listings).where(listings.c.name.in_(locked)).values(values))


def _options(stored: Mapping[str, Any], adapters: Mapping[str, str]) -> EngineOptions:
    values: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
    }
    return replace(EngineOptions(**values), lora=tuple(adapters.items()))
