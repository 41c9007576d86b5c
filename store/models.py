"""The models that workers have registered: all that the API and the coordinator know of them."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, delete, exists, insert, or_, select, update

from ..engine.model_info import EngineOptions, Kind, ModelError, ModelInfo
from ..protocol.errors import RequestError
from ..protocol.states import UNFINISHED
from . import tables
from .database import Database, insert_new
from .tables import jobs, models, workers
from .workers import LIVE_WORKERS, LONGEST

log = logging.getLogger(__name__)

_CHOSEN = {"backend": "backend", "dtype": "dtype", "max_model_len": "max_length"}  # option: the fact it sets
# Facts that follow from a revision's files alone, which a later version may read better.
_READINGS = {
    *("sampling_defaults", "stop_texts", "normalized", "prompts", "default_prompt_name", "pool_prompt"),
    *("lower_case", "input_format", "template_variables", "keeps_template_end", "add_special_tokens"),
}
_MODELS = select(models.c.name, models.c.info, models.c.created_at, LIVE_WORKERS, LONGEST)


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


def resuming(database: Database, name: str, options: EngineOptions) -> EngineOptions:
    """What the operator left open stays as unfinished jobs began with it, whatever the default is now."""
    with database.read() as connection:
        info = connection.scalar(select(models.c.info).where(models.c.name == name))
        if info is None or not _has_unfinished_jobs(connection, name):
            return options
    kept = {option: info[fact] for option, fact in _CHOSEN.items() if getattr(options, option) is None}
    if kept:
        facts = ", ".join(f"{_CHOSEN[option]} {value}" for option, value in kept.items())
        log.info("%s has unfinished jobs, so it keeps %s", name, facts)
    return replace(options, **kept)


def register(database: Database, name: str, info: ModelInfo, files: dict[str, bytes]) -> None:
    """Serve `name` with this model from now on, unless that would mix two models within a job."""
    values = {"kind": info.kind, "fingerprint": info.fingerprint, "info": asdict(info)}
    with database.write() as connection:
        new = connection.scalar(insert_new(connection, models).values(name=name, **values).returning(models))
        if new is None:
            old = connection.execute(select(models).where(models.c.name == name).with_for_update()).one()
            if old.info == values["info"]:
                return
            if old.fingerprint != info.fingerprint:
                if _has_unfinished_jobs(connection, name):
                    _check_jobs_can_go_on(name, old.info, info)
                connection.execute(delete(workers).where(workers.c.model == name))
            connection.execute(update(models).where(models.c.name == name).values(values))
            connection.execute(delete(tables.tokenizer_files).where(tables.tokenizer_files.c.model == name))
        for filename, data in files.items():
            connection.execute(insert(tables.tokenizer_files).values(model=name, name=filename, data=data))


def remove(database: Database, name: str) -> None:
    with database.write() as connection:
        found = connection.execute(_MODELS.where(models.c.name == name).with_for_update(of=models)).first()
        if found is None:
            raise _unknown(connection, name)
        if found.live_workers:
            raise RequestError(f"{name} has a live worker; stop it first")
        if _has_unfinished_jobs(connection, name):
            raise RequestError(f"{name} has unfinished jobs; cancel them first")
        connection.execute(delete(models).where(models.c.name == name))


def _model(row: Row[Any]) -> Model:
    info = ModelInfo(**row.info)
    info = replace(info, max_length=row.longest or info.max_length)
    return Model(row.name, info, row.created_at, row.live_workers)


def _check_jobs_can_go_on(name: str, recorded: dict[str, Any], info: ModelInfo) -> None:
    before, now = asdict(ModelInfo(**recorded)), asdict(info)
    changed = [key for key in now if before[key] != now[key] and key != "unapplied"]
    free = set(_READINGS)
    if info.kind == "generation" and before["template_hash"] is None:
        free.add("template_hash")  # no row has been answered with another
    upgraded = recorded.keys() < now.keys()  # an earlier version knew fewer facts
    if refused := [key for key in changed if not (upgraded and key in free)]:
        was = ", ".join(f"{key} {before[key]}" for key in refused)
        raise ModelError(
            f"{name} has unfinished jobs that began with {was}; start the worker as before, "
            "finish or cancel those jobs, or serve this model under another name"
        )
    if changed:
        log.warning(
            "this version reads %s's %s differently, and its unfinished jobs' remaining rows follow that",
            name,
            ", ".join(changed),
        )


def _has_unfinished_jobs(connection: Connection, name: str) -> bool:
    uses_it = or_(jobs.c.model == name, jobs.c.reward_model == name)
    return bool(connection.scalar(select(exists().where(jobs.c.status.in_(UNFINISHED), uses_it))))


def _unknown(connection: Connection, name: str) -> RequestError:
    known = ", ".join(connection.scalars(select(models.c.name).order_by(models.c.name)))
    remedy = f"the served models are: {known}" if known else "no worker has registered a model yet"
    message = f'the model "{name[:200]}" is not served here; {remedy}'
    return RequestError(message, status_code=404, code="model_not_found", param="model")
