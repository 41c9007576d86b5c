"""Celery's part. A ticket only says that SQL has work for its queue, so it may be lost or doubled."""

import logging
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from celery import Celery
from kombu import Connection
from kombu.transport import sqlalchemy as embedded_transport
from sqlalchemy import text

from ..settings import Settings
from .logs import reason

log = logging.getLogger(__name__)

PLAN_QUEUE = "batchyard.plan"
_PUBLISH_OPTIONS = {"socket_timeout": 1, "socket_connect_timeout": 1, "max_retries": 0}
_CONSUME_OPTIONS = {"socket_timeout": 10, "socket_connect_timeout": 5, "socket_keepalive": True}


def model_queue(model: str) -> str:
    return f"batchyard.model.{model}"


class Tickets:
    """Publishes from a thread of its own, so a broker that is down or frozen delays no caller."""

    def __init__(self, settings: Settings) -> None:
        self._app = celery_app(settings)
        self._embedded = _is_embedded(self._app)
        self._thread = ThreadPoolExecutor(1, "tickets")
        self._wanted: dict[str, int] = {}
        self._connection: Connection | None = None
        self._failing = False

    def offer(self, queue: str, consumers: int = 1) -> None:
        """See that the queue holds a ticket for each of its consumers. If it fails, the sweep retries."""
        self._wanted[queue] = max(consumers, 1)
        self._thread.submit(self._try, self._top_up)

    def tidy(self) -> None:
        """The embedded broker keeps delivered messages for ever, unless someone deletes them."""
        if self._embedded:
            self._thread.submit(self._try, _delete_delivered)

    def close(self) -> None:
        self._thread.shutdown()
        if self._connection:
            self._connection.collect()

    def _top_up(self, connection: Connection) -> None:
        while self._wanted:
            queue, wanted = self._wanted.popitem()
            queued = connection.default_channel.queue_declare(queue).message_count
            for _ in range(wanted - queued):
                self._app.send_task(_task_name(queue), queue=queue, connection=connection, retry=False)
            self._failing = False

    def _try(self, action: Callable[[Connection], None]) -> None:
        try:
            if self._connection is None:
                options = {"max_retries": 0} if self._embedded else _PUBLISH_OPTIONS
                self._connection = self._app.connection_for_write(transport_options=options)
            action(self._connection)
        except Exception as error:  # each transport has errors of its own, and none may reach the caller
            if not self._failing:
                log.warning(
                    "cannot reach the broker; jobs wait until it is back", extra={"error": reason(error)}
                )
            broken, self._connection, self._failing = self._connection, None, True
            if broken:
                broken.collect()


def consume(settings: Settings, queue: str, task: Callable[[], None], poll_seconds: float) -> None:
    """Run `task` for each ticket, one at a time, in a background thread that lasts as long as the process."""
    embedded_transport.Transport.polling_interval = poll_seconds  # it has no option for this; Redis pushes

    def work() -> None:
        while True:  # Celery returns after an error that it does not expect, and has logged it
            app = celery_app(settings)
            app.set_current()
            app.task(name=_task_name(queue), shared=False)(lambda: task())
            app.WorkController(
                hostname=f"batchyard@{uuid.uuid4().hex}",
                queues=[queue],
                pool_cls="solo",  # a busy worker reads no ticket that an idle one could use
                concurrency=1,
                without_gossip=True,
                without_mingle=True,
                without_heartbeat=True,
            ).start()
            time.sleep(1)

    threading.Thread(target=work, name="celery", daemon=True).start()


def celery_app(settings: Settings) -> Celery:
    url = settings.broker_url or f"sqla+{settings.sqlite_url('broker.db')}"
    app = Celery("batchyard", broker=url, set_as_current=False, fixups=[])
    embedded_options = {"connect_args": {"timeout": 30, "factory": _BrokerFile}}
    app.conf.update(
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        task_acks_late=False,  # leases give redelivery; a late ack would run a long task twice
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=True,  # without it, a worker never consumes again after Redis restarts
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options=embedded_options if _is_embedded(app) else _CONSUME_OPTIONS,
    )
    return app


def _is_embedded(app: Celery) -> bool:
    return bool(app.conf.broker_url.startswith("sqla+sqlite"))


def _task_name(queue: str) -> str:
    return "plan" if queue == PLAN_QUEUE else "drain"


def _delete_delivered(connection: Connection) -> None:
    session = connection.default_channel.session
    session.execute(text("DELETE FROM kombu_message WHERE NOT visible"))
    session.commit()


class _BrokerFile(sqlite3.Connection):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.execute("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = NORMAL")
