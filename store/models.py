"""The models that workers have registered: all that the API and the coordinator know of them."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from ..engine.model_info import EngineOptions, Kind, ModelInfo
from ..protocol.states import UNFINISHED
from . import identity, tables
from .columns import NOW
from .database import Database, insert_new
from .errors import Conflict, NotFound
from .tables import jobs, models, workers
from .workers import LIVE_WORKERS, LONGEST, Worker, WorkerStats, record

log = logging.getLogger(__name__)

_MODELS = select(models.c.name, models.c.info, models.c.created_at, LIVE_WORKERS, LONGEST)


class Taken(Conflict):
    """Workers that count as live serve another model under the name."""

    def __init__(self, message: str, seen_at: float) -> None:
        super().__init__(message)
        self.seen_at = seen_at  # their latest heartbeat


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    info: ModelInfo  # with the `max_length` of its longest live worker, or else the last one recorded
    created_at: float
    live_workers: int

    @property
    def kind(self) -> Kind:
        return self.info.kind


def list_all(database: Database) -> list[Model]:
    """Oldest first."""
    with database.read() as connection:
        found = connection.execute(_MODELS.order_by(models.c.created_at, models.c.name)).all()
    return [_model(row) for row in found]


def get(database: Database, name: str) -> Model | None:
    return next((model for model in list_all(database) if model.name == name), None)


def require(database: Database, name: str) -> Model:
    if model := get(database, name):
        return model
    with database.read() as connection:
        raise _unknown(connection, name)


def pin(connection: Connection, name: str) -> ModelInfo:
    """The model as it will stay: it cannot be replaced or removed until this transaction ends."""
    query = _MODELS.where(models.c.name == name).with_for_update(read=True, of=models)
    if (found := connection.execute(query).first()) is None:
        raise _unknown(connection, name)
    return _model(found).info


def tokenizer_files(database: Database, name: str) -> dict[str, bytes]:
    files = tables.tokenizer_files
    with database.read() as connection:
        found = connection.execute(select(files.c.name, files.c.data).where(files.c.model == name))
        return {file.name: file.data for file in found}


def resuming(
    database: Database, name: str, options: EngineOptions, loaded: ModelInfo | None = None
) -> EngineOptions:
    """What the operator left open stays as unfinished jobs began with it, whatever the default is now.

    Given what `options` have `loaded`, they change only if loading again would help.
    """
    with database.read() as connection:
        recorded = connection.scalar(select(models.c.info).where(models.c.name == name))
        if recorded is None:
            return options
        unfinished = _has_unfinished_jobs(connection, name)
    kept = identity.kept_options(recorded, options, loaded) if unfinished else {}
    if kept:
        facts = ", ".join(f"{option} {value}" for option, value in kept.items())
        log.info("%s has unfinished jobs, so it keeps %s", name, facts)
    if identity.is_first_release(recorded):
        kept["former_revision"] = recorded["revision"]
    return replace(options, **kept)


def register(
    database: Database,
    name: str,
    info: ModelInfo,
    files: dict[str, bytes],
    first_beat: tuple[Worker, float] | None = None,
) -> None:
    """Serve `name` with this model from now on, unless unfinished jobs or live workers have another.

    With `first_beat`, that worker counts as live from the same moment, for that many seconds.
    """
    values = {"kind": info.kind, "fingerprint": info.fingerprint, "info": asdict(info)}
    with database.write() as connection:
        new = connection.scalar(insert_new(connection, models).values(name=name, **values).returning(models))
        if new is None:
            old = connection.execute(select(models).where(models.c.name == name).with_for_update()).one()
            if new := old.fingerprint != info.fingerprint:
                _retire(connection, name, old.info, info)
            connection.execute(update(models).where(models.c.name == name).values(values))
        for filename, data in files.items() if new else ():
            connection.execute(insert(tables.tokenizer_files).values(model=name, name=filename, data=data))
        if first_beat:
            record(connection, first_beat[0], WorkerStats(), first_beat[1])


def remove(database: Database, name: str) -> None:
    with database.write() as connection:
        found = connection.execute(_MODELS.where(models.c.name == name).with_for_update(of=models)).first()
        if found is None:
            raise _unknown(connection, name)
        if found.live_workers:
            raise Conflict(f"{name} has a live worker; stop it first")
        if _has_unfinished_jobs(connection, name):
            raise Conflict(f"{name} has unfinished jobs; cancel them first")
        connection.execute(delete(models).where(models.c.name == name))


def _model(row: Row[*tuple[Any, ...]]) -> Model:
    info = ModelInfo(**row.info)
    info = replace(info, max_length=row.longest or info.max_length)
    return Model(row.name, info, row.created_at, row.live_workers)


def _retire(connection: Connection, name: str, recorded: identity.Recorded, info: ModelInfo) -> None:
    """Make way for `info`, or refuse it."""
    changed, unfinished = identity.differences(recorded, info), _has_unfinished_jobs(connection, name)
    if unfinished and (obstacles := identity.obstacles(recorded, info)):
        raise Conflict(
            f"{name} has unfinished jobs that began with {identity.contrast(recorded, info, obstacles)}; "
            "start it as before, finish or cancel those jobs, or serve this model under another name"
        )
    live = select(workers).where(workers.c.model == name, workers.c.expires_at > NOW)
    if changed and (other := connection.execute(live.order_by(workers.c.seen_at.desc())).first()):
        raise Taken(
            f"{name} is being served with {identity.contrast(recorded, info, changed)}; start it like the "
            f"worker on {other.host} (pid {other.pid}), stop {name}'s workers first, or use another name",
            other.seen_at,
        )
    if unfinished and changed:
        log.warning(
            "this version reads %s's %s differently, and its unfinished jobs' remaining rows follow that",
            name,
            ", ".join(changed),
        )
    for table in (workers, tables.tokenizer_files):
        connection.execute(delete(table).where(table.c.model == name))


def _has_unfinished_jobs(connection: Connection, name: str) -> bool:
    pinned = connection.scalars(select(jobs.c.provenance).where(jobs.c.status.in_(UNFINISHED)).distinct())
    return any(name in provenance for provenance in pinned.all())


def _unknown(connection: Connection, name: str) -> NotFound:
    known = ", ".join(connection.scalars(select(models.c.name).order_by(models.c.name)))
    remedy = f"the served models are: {known}" if known else "no worker has registered a model yet"
    message = f'the model "{name[:200]}" is not served here; {remedy}'
    return NotFound(message, code="model_not_found", param="model")
