"""The models that are registered or listed: all that the API and the coordinator know of them."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, delete, insert, select, update

from ..engine.model_info import EngineOptions, Kind, ModelInfo
from ..protocol.states import UNFINISHED
from . import first_loads, identity, tables
from .columns import NOW
from .database import Database, insert_new
from .errors import Conflict, NotFound
from .standbys import ANY_STANDBY, LOADING
from .tables import jobs, listings, models, workers
from .workers import LIVE_WORKERS, LONGEST, Worker, WorkerStats, record

log = logging.getLogger(__name__)

_MODELS = select(
    *models.c["name", "info", "created_at"],
    *listings.c["base", "options", "adapter", "error"],
    *(LIVE_WORKERS, LONGEST, LOADING),
    (ANY_STANDBY & (listings.c.retry_at < NOW)).label("loadable"),
).select_from(models.outerjoin(listings))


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
    source: str | None = None  # the hub name or the folder that it is listed with; None if it is not listed
    base: str | None = None  # that it is loaded with, if it is listed as an adapter
    loading_workers: int = 0
    load_error: str | None = None  # why its last load failed
    loadable: bool = False  # a worker is live that will load it when it has work

    @property
    def ready(self) -> bool:
        """Its rows will run without the operator's help."""
        return bool(self.live_workers or self.loading_workers or self.loadable)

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
        begun = _has_unfinished_jobs(connection, name) and not first_loads.leaves_dtype_open(connection, name)
    kept = identity.kept_options(recorded, options, loaded) if begun else {}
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
    with database.write() as connection:
        if first_beat:
            _meet_listing(connection, first_beat[0], info)
        _put(connection, name, info, files)
        if first_beat:
            record(connection, first_beat[0], WorkerStats(), first_beat[1])


def relist(
    connection: Connection, name: str, info: ModelInfo, files: dict[str, bytes], options: EngineOptions
) -> bool:
    """Record a model that has not been loaded. True if what a worker recorded of it stands instead."""
    if (recorded := _lock(connection, name)) is None:
        _put(connection, name, info, files)
        return False
    kept = replace(info, dtype=options.dtype or recorded["dtype"])
    same = not identity.differences(recorded, kept)
    has_worker = connection.scalar(select(LIVE_WORKERS).select_from(models).where(models.c.name == name))
    if not (_has_unfinished_jobs(connection, name) or (same and has_worker)):
        _put(connection, name, info, files)
        return False
    if not same:
        _put(connection, name, kept, files)
    return connection.scalar(select(listings.c.loaded).where(listings.c.name == name)) is not False


def remove(database: Database, name: str) -> list[str]:
    """Returns the adapters that were listed with it, and have gone too."""
    with database.write() as connection:
        adapters = adapters_of(connection, name)
        for each in sorted([name, *adapters]):
            delete_unused(connection, each)
    return adapters


def delete_unused(connection: Connection, name: str) -> None:
    if _lock(connection, name) is None:
        raise _unknown(connection, name)
    if _last_fixed_worker(connection, name):
        raise Conflict(f"{name} has a live worker; stop it first")
    if _has_unfinished_jobs(connection, name):
        raise Conflict(f"{name} has unfinished jobs; cancel them first")
    connection.execute(delete(models).where(models.c.name == name))


def adapters_of(connection: Connection, name: str) -> list[str]:
    listed = select(listings.c.name).where(listings.c.base == name, listings.c.name != name)
    return list(connection.scalars(listed.order_by(listings.c.name)))


def _lock(connection: Connection, name: str) -> identity.Recorded | None:
    query = select(models.c.info).where(models.c.name == name).with_for_update()
    recorded: identity.Recorded | None = connection.scalar(query)
    return recorded


def _put(connection: Connection, name: str, info: ModelInfo, files: dict[str, bytes]) -> None:
    values = {"kind": info.kind, "fingerprint": info.fingerprint, "info": asdict(info)}
    new = connection.scalar(insert_new(connection, models).values(name=name, **values).returning(models))
    if new is None:
        old = connection.execute(select(models).where(models.c.name == name).with_for_update()).one()
        if new := old.fingerprint != info.fingerprint:
            _retire(connection, name, old.info, info)
        connection.execute(update(models).where(models.c.name == name).values(values))
    for filename, data in files.items() if new else ():
        connection.execute(insert(tables.tokenizer_files).values(model=name, name=filename, data=data))


def _meet_listing(connection: Connection, worker: Worker, info: ModelInfo) -> None:
    """A worker that was started for another model takes the name over, and the listing goes."""
    name = worker.model
    recorded, own = _lock(connection, name), listings.c.name == name
    if recorded is None or (listing := connection.execute(select(listings).where(own)).first()) is None:
        if worker.on_demand:
            raise Conflict(f"{name} is no longer listed")
        return
    left_open = () if listing.options["dtype"] else ("dtype",)
    if changed := [fact for fact in identity.obstacles(recorded, info) if fact not in left_open]:
        if worker.on_demand:
            raise Conflict(
                f"{name} was listed with {identity.contrast(recorded, info, changed)}; put its files back, "
                "or cancel its jobs and add it again"
            )
        if not _has_unfinished_jobs(connection, name):  # or the worker is refused next
            log.warning("%s was listed as another model, and is no longer loaded on demand", name)
        connection.execute(delete(listings).where(own | (listings.c.base == name)))
        return
    if not listing.loaded and (
        info.dtype == recorded["dtype"] or first_loads.leaves_dtype_open(connection, name)
    ):
        first_loads.settle(connection, name, info)
    connection.execute(update(listings).where(own).values(loaded=True, error=None, retry_at=0))


def _model(row: Row[*tuple[Any, ...]]) -> Model:
    info = ModelInfo(**row.info)
    info = replace(info, max_length=row.longest or info.max_length)
    return Model(
        row.name,
        info,
        row.created_at,
        row.live_workers,
        source=row.options and (row.adapter or row.options["model"]),
        base=row.adapter and row.base,
        loading_workers=row.loading_workers,
        load_error=row.error,
        loadable=bool(row.loadable),
    )


def _retire(connection: Connection, name: str, recorded: identity.Recorded, info: ModelInfo) -> None:
    """Make way for `info`, or refuse it."""
    changed, unfinished = identity.differences(recorded, info), _has_unfinished_jobs(connection, name)
    if unfinished and (obstacles := identity.obstacles(recorded, info)):
        raise Conflict(
            f"{name} has unfinished jobs that began with {identity.contrast(recorded, info, obstacles)}; "
            "start it as before, finish or cancel those jobs, or serve this model under another name"
        )
    if changed and (other := _last_fixed_worker(connection, name)):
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


def _last_fixed_worker(connection: Connection, name: str) -> Row[*tuple[Any, ...]] | None:
    """Of the live ones that were started for this model. One that loaded it on demand just lets it go."""
    live = select(workers).where(workers.c.model == name, workers.c.expires_at > NOW, ~workers.c.on_demand)
    return connection.execute(live.order_by(workers.c.seen_at.desc())).first()


def _has_unfinished_jobs(connection: Connection, name: str) -> bool:
    pinned = connection.scalars(select(jobs.c.provenance).where(jobs.c.status.in_(UNFINISHED)).distinct())
    return any(name in provenance for provenance in pinned.all())


def _unknown(connection: Connection, name: str) -> NotFound:
    known = ", ".join(connection.scalars(select(models.c.name).order_by(models.c.name)))
    remedy = f"the served models are: {known}" if known else "no worker has registered a model yet"
    message = f'the model "{name[:200]}" is not served here; {remedy}'
    return NotFound(message, code="model_not_found", param="model")
