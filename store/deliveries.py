"""The webhook outbox: what is owed to whom, and each try at it."""

import base64
import random
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, func, insert, select, update

from ..protocol.ids import new_id
from ..protocol.states import DeliveryState
from .columns import NOW
from .database import Database, insert_new
from .errors import NotFound
from .job_records import Job
from .tables import deliveries, delivery_attempts, endpoints, webhook_secrets

GIVE_UP_SECONDS = 24 * 3600
MAX_PAUSE_SECONDS = 3600
# Over all coordinators, so that a slow receiver holds up only itself.
SENDERS_PER_URL = 4
SENDERS_PER_OWNER = 64
_DUE = deliveries.c.next_attempt_at <= NOW


@dataclass(frozen=True, slots=True)
class Receiver:
    owner: str
    url: str


@dataclass(frozen=True, slots=True)
class Delivery:
    id: str
    job_id: str
    event: Mapping[str, Any]
    attempts: int  # this one included
    age_seconds: float
    secrets: Sequence[str]  # its endpoint's; none for a job's own webhook_url


@dataclass(frozen=True, slots=True)
class Attempt:
    status_code: int | None  # None if no answer came
    error: str | None  # None if the event was delivered


def new_secret() -> str:
    return "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()


def owner_secret(database: Database, owner: str) -> str:
    """What signs the calls to this owner's `webhook_url`s, unless the operator set one secret for all."""
    with database.write() as connection:
        connection.execute(insert_new(connection, webhook_secrets).values(owner=owner, secret=new_secret()))
        stored = select(webhook_secrets.c.secret).where(webhook_secrets.c.owner == owner)
        return str(connection.scalar(stored))


def announce(connection: Connection, job: Job) -> None:
    """Owe an event to everyone who asked for it. Part of the transaction that ends the job."""
    assert job.times.ended_at is not None
    event = {
        "id": new_id("evt_"),
        "object": "event",
        "created_at": int(job.times.ended_at),
        "type": f"batch.{job.status}",
        "data": {"id": job.id},
    }
    if job.terms.webhook_url:
        _owe(connection, owner=job.owner, job_id=job.id, url=job.terms.webhook_url, event=event)
    registered = select(endpoints).where(endpoints.c.owner == job.owner).with_for_update(read=True)
    for endpoint in connection.execute(registered).all():
        if event["type"] in endpoint.event_types:
            _owe(
                connection,
                owner=job.owner,
                job_id=job.id,
                endpoint_id=endpoint.id,
                url=endpoint.url,
                event=event,
            )


def replay(database: Database, owner: str, delivery_id: str) -> str:
    """Send a delivery's event again, as a new delivery whose id is returned."""
    query = select(deliveries, endpoints.c.url.label("endpoint_url")).outerjoin(endpoints)
    with database.write() as connection:
        old = connection.execute(
            query.where(deliveries.c.id == delivery_id, deliveries.c.owner == owner)
        ).first()
        if old is None:
            raise NotFound(f'there is no delivery "{delivery_id[:200]}"', code="not_found")
        url = old.endpoint_url or old.url
        return _owe(
            connection, owner=owner, job_id=old.job_id, endpoint_id=old.endpoint_id, url=url, event=old.event
        )


def _owe(connection: Connection, **values: object) -> str:
    delivery_id = new_id("whd_")
    pending = insert(deliveries).values(id=delivery_id, state=DeliveryState.PENDING, next_attempt_at=NOW)
    connection.execute(pending.values(values))
    return delivery_id


_RECEIVER = deliveries.c.owner, deliveries.c.url
_BY_RECEIVER = select(*_RECEIVER, func.count()).group_by(*_RECEIVER)
_DUE_COUNTS = _BY_RECEIVER.where(_DUE)
_SENDING_COUNTS = _BY_RECEIVER.where(deliveries.c.lease_expires_at > NOW)


class _Senders:
    """The deliveries that are being sent."""

    def __init__(self, connection: Connection) -> None:
        self.to_receiver: Counter[Receiver] = Counter()
        self.for_owner: Counter[str] = Counter()
        for owner, url, count in connection.execute(_SENDING_COUNTS):
            self.add(Receiver(owner, url), count)

    def add(self, receiver: Receiver, count: int) -> None:
        self.to_receiver[receiver] += count
        self.for_owner[receiver.owner] += count

    def room(self, receiver: Receiver) -> int:
        at_url = SENDERS_PER_URL - self.to_receiver[receiver]
        return max(min(at_url, SENDERS_PER_OWNER - self.for_owner[receiver.owner]), 0)


def waiting(database: Database) -> int:
    """How many deliveries could be claimed now."""
    with database.read() as connection:
        due = connection.execute(_DUE_COUNTS).all()
        if not due:
            return 0
        senders = _Senders(connection)
    before = senders.for_owner.total()
    for owner, url, count in due:
        receiver = Receiver(owner, url)
        senders.add(receiver, min(count, senders.room(receiver)))
    return senders.for_owner.total() - before


def receivers_due(database: Database) -> list[Receiver]:
    """Those with a delivery to claim: the least busy first, and equals at random, to spread the senders."""
    with database.read() as connection:
        due = [Receiver(owner, url) for owner, url, _ in connection.execute(_DUE_COUNTS)]
        senders = _Senders(connection)
    return sorted(
        filter(senders.room, due),
        key=lambda each: (senders.for_owner[each.owner], senders.to_receiver[each], random.random()),
    )


def claim(database: Database, receiver: Receiver, lease_seconds: float) -> Delivery | None:
    """The receiver's oldest due delivery, unless a cap is met. It falls due again should the sender die."""
    oldest = (
        select(deliveries, NOW.label("now"), *endpoints.c["secret", "old_secret", "old_secret_expires_at"])
        .outerjoin(endpoints)
        .where(_DUE, deliveries.c.owner == receiver.owner, deliveries.c.url == receiver.url)
        .order_by(deliveries.c.next_attempt_at)
        .limit(1)
    )
    with database.write() as connection:
        if not database.embedded:  # an owner's claims take turns, or two could both take its last place
            turn = func.hashtext(f"batchyard.deliveries.{receiver.owner!a}")
            connection.execute(select(func.pg_advisory_xact_lock(turn)))
        due = connection.execute(oldest.with_for_update(skip_locked=True, of=deliveries)).first()
        if due is None or not _Senders(connection).room(receiver):
            return None
        end = NOW + lease_seconds
        leased = update(deliveries).values(
            attempts=due.attempts + 1, next_attempt_at=end, lease_expires_at=end
        )
        connection.execute(leased.where(deliveries.c.id == due.id))
    old_secret = due.old_secret if (due.old_secret_expires_at or 0) > due.now else None
    signing = [secret for secret in (due.secret, old_secret) if secret]
    return Delivery(due.id, due.job_id, due.event, due.attempts + 1, due.now - due.created_at, signing)


def record(database: Database, delivery: Delivery, attempt: Attempt, first_pause_seconds: float) -> None:
    """Log the attempt. After a failure the pause doubles, up to an hour, for a day."""
    state, next_attempt_at = DeliveryState.DELIVERED, None
    if attempt.error and delivery.age_seconds >= GIVE_UP_SECONDS:
        state = DeliveryState.FAILED
    elif attempt.error:
        pause = min(first_pause_seconds * 2 ** (delivery.attempts - 1), MAX_PAUSE_SECONDS)
        state, next_attempt_at = DeliveryState.PENDING, NOW + pause
    pending = update(deliveries).where(
        deliveries.c.id == delivery.id, deliveries.c.state == DeliveryState.PENDING
    )
    settled = pending.values(state=state, next_attempt_at=next_attempt_at, lease_expires_at=None)
    with database.write() as connection:
        if connection.execute(settled).rowcount:
            values = {"delivery_id": delivery.id, "status_code": attempt.status_code, "error": attempt.error}
            connection.execute(insert(delivery_attempts).values(values))
