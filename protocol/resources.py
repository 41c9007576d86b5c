"""OpenAI's shapes for an object and for a list of them."""

from collections.abc import Sequence
from typing import Generic, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict


class ApiObject(BaseModel):
    """Every field is always sent, and the OpenAPI document says so."""

    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class Resource(ApiObject):
    id: str


Item = TypeVar("Item")
Listed = TypeVar("Listed", bound=Resource)


class WholeList(ApiObject, Generic[Item]):
    object: Literal["list"] = "list"
    data: list[Item]


class Page(WholeList[Listed], Generic[Listed]):
    has_more: bool
    first_id: str | None
    last_id: str | None

    @classmethod
    def of(cls, items: Sequence[Listed], limit: int) -> Self:
        """From a query that asked for one item more than `limit`."""
        data = list(items[:limit])
        first_id, last_id = (data[0].id, data[-1].id) if data else (None, None)
        return cls(data=data, has_more=len(items) > limit, first_id=first_id, last_id=last_id)
