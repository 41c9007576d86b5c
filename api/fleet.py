"""What is being served, and whether it is well: models, workers, health and readiness."""

from dataclasses import asdict

from fastapi import APIRouter

from ..protocol.errors import RequestError
from ..protocol.fleet import Backlog, Health, ModelObject, OnDemandWorker, WorkerList, WorkerObject
from ..protocol.resources import WholeList
from ..store import models, reports, standbys
from .dependencies import Db

router = APIRouter(tags=["service"])


@router.get("/v1/models")
def list_models(database: Db) -> WholeList[ModelObject]:
    return WholeList[ModelObject](data=[_describe(model) for model in models.list_all(database)])


@router.get("/v1/models/{model:path}")
def get_model(model: str, database: Db) -> ModelObject:
    return _describe(models.require(database, model))


@router.get("/v1/workers")
def list_workers(database: Db) -> WorkerList:
    rows = reports.backlog_rows(database)
    backlog = [
        Backlog(model=model.name, rows=rows.get(model.name, 0), live_workers=model.live_workers)
        for model in models.list_all(database)
    ]
    return WorkerList(
        data=[*map(_describe_worker, reports.list_workers(database))],
        backlog=backlog,
        on_demand=[OnDemandWorker(**asdict(standby)) for standby in standbys.list_live(database)],
    )


@router.get("/health")
async def get_health() -> Health:
    """Answers while the API lives."""
    return Health()


@router.get("/ready")
def get_readiness(database: Db, model: str | None = None) -> Health:
    """200 when the database answers and `model`, if given, has a worker or will get one. Otherwise 503."""
    live = {served.name for served in models.list_all(database) if served.ready}
    if model is not None and model not in live:
        raise RequestError(f"no worker is live for {model!r}", status_code=503, code="no_live_worker")
    return Health()


def _describe_worker(worker: reports.ListedWorker) -> WorkerObject:
    times = {"created_at": int(worker.created_at), "seen_at": int(worker.seen_at)}
    return WorkerObject.model_validate(asdict(worker) | times | {"max_model_len": worker.max_length})


def _describe(model: models.Model) -> ModelObject:
    return ModelObject(
        id=model.name,
        created=int(model.created_at),
        kind=model.kind,
        max_model_len=model.info.max_length,
        revision=model.info.revision,
        dtype=model.info.dtype,
        live_workers=model.live_workers,
        ready=model.ready,
        on_demand=model.source is not None,
        base=model.base,
        loading_workers=model.loading_workers,
        load_error=model.load_error,
    )
