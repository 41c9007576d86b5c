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


class WorkerList(WholeList[WorkerObject]):
    backlog: list[Backlog]


class Health(ApiObject):
    status: Literal["ok"] = "ok"
