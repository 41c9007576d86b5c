"""The requests and replies of /v1/webhook_endpoints, and of the delivery log."""

from typing import Annotated, Literal

from pydantic import Field

from .bodies.fields import Fields, Name
from .jobs import Url
from .resources import ApiObject, Resource
from .states import DeliveryState

EventType = Literal["batch.completed", "batch.failed", "batch.cancelled", "batch.expired"]
EventTypes = Annotated[list[EventType], Field(min_length=1, max_length=16)]


class EndpointRequest(Fields):
    name: Name
    url: Url
    event_types: EventTypes


class EndpointUpdate(Fields):
    name: Name | None = None
    url: Url | None = None
    event_types: EventTypes | None = None


class SecretRotation(Fields):
    keep_old_secret_active_for_24_hours: bool = False


class EndpointTest(Fields):
    event_type: EventType


class EndpointObject(Resource):
    object: Literal["webhook_endpoint"] = "webhook_endpoint"
    name: str
    url: str
    event_types: list[EventType]
    signing_secret_hint: str
    created_at: int
    updated_at: int


class EndpointWithSecret(EndpointObject):
    signing_secret: str


class DeletedEndpoint(Resource):
    object: Literal["webhook_endpoint.deleted"] = "webhook_endpoint.deleted"
    deleted: bool = True


class EndpointTestResult(ApiObject):
    object: Literal["webhook_endpoint.test"] = "webhook_endpoint.test"
    webhook_endpoint_id: str
    event_type: EventType
    status_code: int = Field(description="What the receiver answered.")
    success: Literal[True] = True


class WebhookSecret(ApiObject):
    object: Literal["webhook_secret"] = "webhook_secret"
    secret: str


class DeliveryAttempt(ApiObject):
    created_at: int
    status_code: int | None
    error: str | None


class DeliveryObject(Resource):
    object: Literal["webhook_delivery"] = "webhook_delivery"
    job_id: str
    webhook_endpoint_id: str | None = Field(description="Null for the job's own `webhook_url`.")
    url: str
    event_id: str
    event_type: EventType
    status: DeliveryState
    attempts: list[DeliveryAttempt]
    created_at: int
    next_attempt_at: int | None
