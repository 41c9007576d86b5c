"""The models that workers have registered: all that the API and the coordinator know of them."""

from dataclasses import asdict, dataclass

from sqlalchemy import Connection, delete, exists, insert, or_, select, update

from ..engine.model_info import Kind, ModelError, ModelInfo
from ..protocol.errors import RequestError
from ..protocol.states import UNFINISHED
from . import tables
from .database import Database, insert_new
from .tables import jobs, models, workers
from .workers import LIVE_WORKERS

_MODELS = select(models.c.name, models.c.info, models.c.created_at, LIVE_WORKERS)


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    info: ModelInfo
    created_at: float
    live_workers: int

    @property
    def kind(self) -> Kind:
        return self.info.kind


def list_all(database: Database) -> list[Model]:
    """Oldest first."""
    with database.read() as connection:
        found = connection.execute(_MODELS.order_by(models.c.created_at, models.c.name)).all()
    return [Model(name, ModelInfo(**info), created_at, live) for name, info, created_at, live in found]


def get(database: Database, name: str) -> Model | None:
    return next((model for model in list_all(database) if model.name == name), None)


def require(database: Database, name: str) -> Model:
    if model := get(database, name):
        return model
    with database.read() as connection:
        raise _unknown(connection, name)


def pin(connection: Connection, name: str) -> ModelInfo:
    """The model as it will stay: it cannot be replaced or removed until this transaction ends."""
    info = connection.scalar(select(models.c.info).where(models.c.name == name).with_for_update(read=True))
    if info is None:
        raise _unknown(connection, name)
    return ModelInfo(**info)


def tokenizer_files(database: Database, name: str) -> dict[str, bytes]:
    files = tables.tokenizer_files
    with database.read() as connection:
        found = connection.execute(select(files.c.name, files.c.data).where(files.c.model == name))
        return {file.name: file.data for file in found}


def register(database: Database, name: str, info: ModelInfo, files: dict[str, bytes]) -> None:
    """Serve `name` with this model from now on, unless that would mix two models within a job."""
    values = {"kind": info.kind, "fingerprint": info.fingerprint, "info": asdict(info)}
    with database.write() as connection:
        new = connection.scalar(insert_new(connection, models).values(name=name, **values).returning(models))
        if new is None:
            old = connection.execute(select(models).where(models.c.name == name).with_for_update()).one()
            if old.fingerprint == info.fingerprint:
                return
            # Field by field, since an upgrade that adds a field changes the fingerprint of the same model.
            before = asdict(ModelInfo(**old.info))
            was = ", ".join(
                f"{key} {before[key]}" for key, value in asdict(info).items() if before[key] != value
            )
            if was and _has_unfinished_jobs(connection, name):
                raise ModelError(
                    f"{name} has unfinished jobs that began with {was}; start the worker as before, "
                    "finish or cancel those jobs, or serve this model under another name"
                )
            connection.execute(update(models).where(models.c.name == name).values(values))
            connection.execute(delete(workers).where(workers.c.model == name))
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


def _has_unfinished_jobs(connection: Connection, name: str) -> bool:
    uses_it = or_(jobs.c.model == name, jobs.c.reward_model == name)
    return bool(connection.scalar(select(exists().where(jobs.c.status.in_(UNFINISHED), uses_it))))


def _unknown(connection: Connection, name: str) -> RequestError:
    known = ", ".join(connection.scalars(select(models.c.name).order_by(models.c.name)))
    remedy = f"the served models are: {known}" if known else "no worker has registered a model yet"
    message = f'the model "{name[:200]}" is not served here; {remedy}'
    return RequestError(message, status_code=404, code="model_not_found", param="model")
