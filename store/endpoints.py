"""Registered webhook endpoints, and the log of what was sent to them and to jobs' own URLs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sqlalchemy import ColumnElement, Executable, delete, func, insert, select, update

from ..protocol.ids import new_id
from ..protocol.states import DeliveryState
from .columns import NOW
from .database import Database
from .deliveries import new_secret
from .errors import Conflict, NotFound
from .tables import deliveries, delivery_attempts, endpoints

MAX_ENDPOINTS = 100  # for one owner: each adds a row to the transaction that ends a job
OLD_SECRET_SECONDS = 86_400


@dataclass(frozen=True, slots=True)
class NewEndpoint:
    name: str
    url: str
    event_types: Sequence[str]


@dataclass(frozen=True, slots=True)
class EndpointChange:
    """None leaves a value as it is."""

    name: str | None = None
    url: str | None = None
    event_types: Sequence[str] | None = None


@dataclass(frozen=True, slots=True)
class WebhookEndpoint:
    id: str
    name: str
    url: str
    event_types: Sequence[str]
    secret: str
    created_at: float
    updated_at: float


@dataclass(frozen=True, slots=True)
class LoggedAttempt:
    created_at: float
    status_code: int | None
    error: str | None


@dataclass(frozen=True, slots=True)
class LoggedDelivery:
    id: str
    job_id: str
    endpoint_id: str | None  # None for the job's own webhook_url
    url: str
    event_id: str
    event_type: str
    state: DeliveryState
    attempts: Sequence[LoggedAttempt]
    created_at: float
    next_attempt_at: float | None


_COLUMNS = endpoints.c["id", "name", "url", "event_types", "secret", "created_at", "updated_at"]


def create(database: Database, owner: str, new: NewEndpoint) -> WebhookEndpoint:
    values = {"id": new_id("whe_"), "owner": owner, "secret": new_secret(), **asdict(new)}
    with database.write() as connection:
        count = connection.execute(select(func.count()).where(endpoints.c.owner == owner)).scalar_one()
        if count >= MAX_ENDPOINTS:
            raise Conflict(f"you have {MAX_ENDPOINTS} webhook endpoints already; delete one first")
        return WebhookEndpoint(
            *connection.execute(insert(endpoints).values(values).returning(*_COLUMNS)).one()
        )


def get(database: Database, owner: str, endpoint_id: str) -> WebhookEndpoint:
    return _one(database, select(*_COLUMNS).where(_is(owner, endpoint_id)), endpoint_id)


def list_page(database: Database, owner: str, after: str | None, limit: int) -> list[WebhookEndpoint]:
    query = select(*_COLUMNS).where(endpoints.c.owner == owner).order_by(endpoints.c.id.desc()).limit(limit)
    with database.read() as connection:
        rows = connection.execute(query.where(endpoints.c.id < after) if after else query)
        return [WebhookEndpoint(*row) for row in rows]


def change(database: Database, owner: str, endpoint_id: str, changes: EndpointChange) -> WebhookEndpoint:
    values = {name: value for name, value in asdict(changes).items() if value is not None}
    return _update(database, owner, endpoint_id, values)


def rotate_secret(database: Database, owner: str, endpoint_id: str, keep_old: bool) -> WebhookEndpoint:
    values = {
        "secret": new_secret(),
        "old_secret": endpoints.c.secret if keep_old else None,
        "old_secret_expires_at": NOW + OLD_SECRET_SECONDS if keep_old else None,
    }
    return _update(database, owner, endpoint_id, values)


def remove(database: Database, owner: str, endpoint_id: str) -> None:
    _one(database, delete(endpoints).where(_is(owner, endpoint_id)).returning(*_COLUMNS), endpoint_id)


def delivery_log(
    database: Database, owner: str, after: str | None, limit: int, **equal: str | None
) -> list[LoggedDelivery]:
    """Newest first. `equal` narrows the log by the columns that it names."""
    query = select(deliveries).where(
        deliveries.c.owner == owner,
        *(deliveries.c[name] == value for name, value in equal.items() if value is not None),
        *([deliveries.c.id < after] if after else []),
    )
    attempts = defaultdict(list)
    with database.read() as connection:
        found = connection.execute(query.order_by(deliveries.c.id.desc()).limit(limit)).all()
        logged = select(delivery_attempts).where(
            delivery_attempts.c.delivery_id.in_([row.id for row in found])
        )
        for row in connection.execute(logged.order_by(delivery_attempts.c.id)):
            attempts[row.delivery_id].append(LoggedAttempt(row.created_at, row.status_code, row.error))
    return [
        LoggedDelivery(
            id=row.id,
            job_id=row.job_id,
            endpoint_id=row.endpoint_id,
            url=row.url,
            event_id=row.event["id"],
            event_type=row.event["type"],
            state=DeliveryState(row.state),
            attempts=attempts[row.id],
            created_at=row.created_at,
            next_attempt_at=row.next_attempt_at,
        )
        for row in found
    ]


def _update(database: Database, owner: str, endpoint_id: str, values: dict[str, Any]) -> WebhookEndpoint:
    statement = update(endpoints).where(_is(owner, endpoint_id)).values(updated_at=NOW, **values)
    return _one(database, statement.returning(*_COLUMNS), endpoint_id)


def _is(owner: str, endpoint_id: str) -> ColumnElement[bool]:
    return (endpoints.c.owner == owner) & (endpoints.c.id == endpoint_id)


def _one(database: Database, statement: Executable, endpoint_id: str) -> WebhookEndpoint:
    with database.write() as connection:
        row = connection.execute(statement).first()
    if row is None:
        message = f"there is no webhook endpoint {endpoint_id!r}"
        raise NotFound(message, code="webhook_endpoint_not_found")
    return WebhookEndpoint(*row)
