"""Webhook endpoints as OpenAI's SDK manages them, the signing secret, and the delivery log."""

import time
from typing import cast, get_args

from fastapi import APIRouter
from starlette.concurrency import run_in_threadpool

from ..coordinator.webhooks import send
from ..locations.addresses import check_url
from ..protocol.errors import RequestError
from ..protocol.ids import new_id
from ..protocol.resources import Page, WholeList
from ..protocol.webhooks import (
    DeletedEndpoint,
    DeliveryAttempt,
    DeliveryObject,
    EndpointObject,
    EndpointRequest,
    EndpointTest,
    EndpointTestResult,
    EndpointUpdate,
    EndpointWithSecret,
    EventType,
    SecretRotation,
    WebhookSecret,
)
from ..store import deliveries, endpoints
from ..store.endpoints import EndpointChange, LoggedDelivery, NewEndpoint
from .dependencies import After, Config, Db, Limit, Owner
from .job_view import whole_seconds

router = APIRouter(prefix="/v1", tags=["webhooks"])


@router.post("/webhook_endpoints")
def create_endpoint(
    request: EndpointRequest, database: Db, settings: Config, owner: Owner
) -> EndpointWithSecret:
    """The signing secret is shown here and when it is rotated, and never again."""
    check_url(request.url, settings.webhook_allow)
    return _with_secret(endpoints.create(database, owner, NewEndpoint(**dict(request))))


@router.get("/webhook_endpoints")
def list_endpoints(
    database: Db, owner: Owner, after: After = None, limit: Limit = 20
) -> Page[EndpointObject]:
    found = endpoints.list_page(database, owner, after, limit + 1)
    return Page[EndpointObject].of([_describe(endpoint) for endpoint in found], limit)


@router.get("/webhook_endpoints/{endpoint_id}")
def get_endpoint(endpoint_id: str, database: Db, owner: Owner) -> EndpointObject:
    return _describe(endpoints.get(database, owner, endpoint_id))


@router.post("/webhook_endpoints/{endpoint_id}")
def update_endpoint(
    endpoint_id: str, request: EndpointUpdate, database: Db, settings: Config, owner: Owner
) -> EndpointObject:
    if request.url is not None:
        check_url(request.url, settings.webhook_allow)
    return _describe(endpoints.change(database, owner, endpoint_id, EndpointChange(**dict(request))))


@router.delete("/webhook_endpoints/{endpoint_id}")
def delete_endpoint(endpoint_id: str, database: Db, owner: Owner) -> DeletedEndpoint:
    endpoints.remove(database, owner, endpoint_id)
    return DeletedEndpoint(id=endpoint_id)


@router.post("/webhook_endpoints/{endpoint_id}/rotate_secret")
def rotate_secret(
    endpoint_id: str, database: Db, owner: Owner, request: SecretRotation | None = None
) -> EndpointWithSecret:
    keep_old = request is not None and request.keep_old_secret_active_for_24_hours
    return _with_secret(endpoints.rotate_secret(database, owner, endpoint_id, keep_old))


@router.post("/webhook_endpoints/{endpoint_id}/test")
async def test_endpoint(
    endpoint_id: str, request: EndpointTest, database: Db, settings: Config, owner: Owner
) -> EndpointTestResult:
    """Sends one signed sample event now. It is neither logged nor retried."""
    endpoint = await run_in_threadpool(endpoints.get, database, owner, endpoint_id)
    event = {
        "id": new_id("evt_"),
        "object": "event",
        "created_at": int(time.time()),
        "type": request.event_type,
        "data": {"id": "batch_test"},
    }
    attempt = await send(settings, endpoint.url, event, [endpoint.secret])
    if attempt.status_code is None:
        raise RequestError(f"the endpoint did not answer: {attempt.error}", code="webhook_unreachable")
    return EndpointTestResult(
        webhook_endpoint_id=endpoint.id, event_type=request.event_type, status_code=attempt.status_code
    )


@router.get("/webhook_event_types")
async def list_event_types() -> WholeList[str]:
    return WholeList[str](data=list(get_args(EventType)))


@router.get("/webhook_secret")
def get_webhook_secret(database: Db, settings: Config, owner: Owner) -> WebhookSecret:
    """What signs the calls to a job's own `webhook_url`."""
    if settings.webhook_secret is not None:
        # It signs every owner's events, so an owner who could read it could forge the others'.
        message = "the operator set the secret with BATCHYARD_WEBHOOK_SECRET; ask them for it"
        raise RequestError(message, status_code=403, code="secret_set_by_operator")
    return WebhookSecret(secret=deliveries.owner_secret(database, owner))


@router.get("/webhook_deliveries")
def list_deliveries(
    database: Db,
    owner: Owner,
    job_id: str | None = None,
    webhook_endpoint_id: str | None = None,
    after: After = None,
    limit: Limit = 20,
) -> Page[DeliveryObject]:
    """Newest first, each with all of its attempts."""
    found = endpoints.delivery_log(
        database, owner, after, limit + 1, job_id=job_id, endpoint_id=webhook_endpoint_id
    )
    return Page[DeliveryObject].of([_describe_delivery(delivery) for delivery in found], limit)


@router.post("/webhook_deliveries/{delivery_id}/replay", status_code=202)
def replay_delivery(delivery_id: str, database: Db, owner: Owner) -> DeliveryObject:
    """Sends the same event again, as a new delivery."""
    replay_id = deliveries.replay(database, owner, delivery_id)
    return _describe_delivery(endpoints.delivery_log(database, owner, None, 1, id=replay_id)[0])


def _describe(endpoint: endpoints.WebhookEndpoint) -> EndpointObject:
    return EndpointObject(
        id=endpoint.id,
        name=endpoint.name,
        url=endpoint.url,
        event_types=cast(list[EventType], endpoint.event_types),
        signing_secret_hint=f"whsec_...{endpoint.secret[-4:]}",
        created_at=int(endpoint.created_at),
        updated_at=int(endpoint.updated_at),
    )


def _describe_delivery(delivery: LoggedDelivery) -> DeliveryObject:
    return DeliveryObject(
        id=delivery.id,
        job_id=delivery.job_id,
        webhook_endpoint_id=delivery.endpoint_id,
        url=delivery.url,
        event_id=delivery.event_id,
        event_type=cast(EventType, delivery.event_type),
        status=delivery.state,
        attempts=[
            DeliveryAttempt(created_at=int(each.created_at), status_code=each.status_code, error=each.error)
            for each in delivery.attempts
        ],
        created_at=int(delivery.created_at),
        next_attempt_at=whole_seconds(delivery.next_attempt_at),
    )


def _with_secret(endpoint: endpoints.WebhookEndpoint) -> EndpointWithSecret:
    return EndpointWithSecret(**dict(_describe(endpoint)), signing_secret=endpoint.secret)
