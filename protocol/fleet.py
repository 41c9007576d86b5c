"""The replies of /v1/models and /v1/workers."""

from typing import Literal

from pydantic import Field

from .resources import ApiObject, Resource, WholeList


class ModelObject(Resource):
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "batchyard"
    kind: Literal["generation", "embedding", "reward"]
    max_model_len: int
    revision: str
    dtype: str
    live_workers: int
    ready: bool = Field(description="It has a live worker, or one is live that will load it.")
    on_demand: bool = Field(description="It is listed, for workers to load when it has work.")
    base: str | None = Field(description="The model that it is listed with, as an adapter.")
    loading_workers: int
    load_error: str | None = Field(description="Why its last load on demand failed.")


class WorkerObject(Resource):
    object: Literal["worker"] = "worker"
    model: str
    host: str
    pid: int
    live: bool
    created_at: int
    seen_at: int
    max_model_len: int = Field(description="The longest row that this worker can hold, in tokens.")
    stats: dict[str, float]


class Backlog(ApiObject):
    model: str
    rows: int = Field(description="Rows that are waiting or running, of all owners.")
    live_workers: int


class OnDemandWorker(Resource):
    """A live worker that loads any listed model. While it has one, it is in `data` too, by another id."""

    host: str
    pid: int
    loading: str | None = Field(description="The model that it is loading, or is about to.")
    loads: int = Field(description="How often it has loaded a model.")


class WorkerList(WholeList[WorkerObject]):
    backlog: list[Backlog]
    on_demand: list[OnDemandWorker]


class Health(ApiObject):
    status: Literal["ok"] = "ok"
