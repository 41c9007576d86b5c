"""Sends the outbox's events, signed as Standard Webhooks."""

import asyncio
import json
import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import httpx2
from standardwebhooks import Webhook

from ..locations.addresses import WEBHOOK, guarded
from ..protocol.errors import RequestError
from ..settings import Settings
from ..store import deliveries
from ..store.database import Database
from ..store.deliveries import Attempt, Receiver

log = logging.getLogger(__name__)

RECEIVERS_PER_LOOK = 16  # a look reads the whole backlog


def send_due(settings: Settings, database: Database) -> None:
    """Send one delivery after another, until none can be claimed."""
    while sum(
        _send_to(settings, database, receiver)
        for receiver in deliveries.receivers_due(database)[:RECEIVERS_PER_LOOK]
    ):
        pass


def _send_to(settings: Settings, database: Database, receiver: Receiver) -> int:
    """Return how many attempts were made."""
    count = 0
    lease_seconds = settings.webhook_timeout_seconds + settings.lease_seconds
    while delivery := deliveries.claim(database, receiver, lease_seconds):
        secrets = delivery.secrets or [
            settings.webhook_secret or deliveries.owner_secret(database, receiver.owner)
        ]
        attempt = asyncio.run(send(settings, receiver.url, delivery.event, secrets))
        deliveries.record(database, delivery, attempt, settings.webhook_retry_seconds)
        fields = {"job": delivery.job_id, "delivery": delivery.id, "attempt": delivery.attempts}
        if attempt.error:
            log.warning("webhook failed", extra=fields | {"error": attempt.error})
        else:
            log.info("webhook delivered", extra=fields)
        count += 1
    return count


async def send(settings: Settings, url: str, event: Mapping[str, Any], secrets: Sequence[str]) -> Attempt:
    """One try, within the timeout however slowly the receiver answers."""
    body, now = json.dumps(event), datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "user-agent": "batchyard",
        "webhook-id": event["id"],
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(Webhook(secret).sign(event["id"], now, body) for secret in secrets),
    }
    try:
        async with (
            asyncio.timeout(settings.webhook_timeout_seconds),
            guarded("POST", url, settings.webhook_allow, WEBHOOK, headers, body) as response,
        ):
            status = response.status_code
            return Attempt(status, None if response.is_success else f"the receiver answered {status}")
    except TimeoutError:
        return Attempt(None, f"no answer within {settings.webhook_timeout_seconds:g} seconds")
    except RequestError as error:
        return Attempt(None, error.message)
    except (httpx2.HTTPError, OSError) as error:
        return Attempt(None, f"{type(error).__name__}: {error}"[:300])
