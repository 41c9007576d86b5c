"""Celery's part. A ticket only says that SQL has work for its queue, so it may be lost or doubled."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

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
        self._thread = ThreadPoolExecutor(1, "tickets")
        self._wanted: dict[str, int] = {}
        self._connection = self._app.connection_for_write(transport_options=_PUBLISH_OPTIONS)
        self._failing = False

    def offer(self, queue: str, consumers: int = 1) -> None:
        """See that the queue holds a ticket for each of its consumers. If it fails, the sweep retries."""
        self._wanted[queue] = max(consumers, 1)
        self._thread.submit(self._publish)

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.collect()

    def _publish(self) -> None:
        try:
            while self._wanted:
                self._top_up(*self._wanted.popitem())
        except Exception as error:  # each transport has errors of its own, and none may reach the caller
            if not self._failing:
                log.warning("cannot reach the broker; jobs wait for it", extra={"error": reason(error)})
            self._failing = True
            self._connection.collect()
            self._connection = self._connection.clone()

    def _top_up(self, queue: str, wanted: int) -> None:
        queued = self._connection.default_channel.queue_declare(queue).message_count
        for _ in range(wanted - queued):
            self._app.send_task(_task_name(queue), queue=queue, connection=self._connection, retry=False)
        self._failing = False


def consume(settings: Settings, queue: str, task: Callable[[], None]) -> None:
    """Run `task` for each ticket, one at a time, in a background thread that lasts as long as the process."""

    def work() -> None:
        while True:  # Celery returns after an error that it does not expect, and has logged it
            app = celery_app(settings)
            app.set_current()
            app.task(name=_task_name(queue), shared=False)(task)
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
    app = Celery("batchyard", set_as_current=False, fixups=[])
    app.conf.update(
        broker_url=settings.broker_url or settings.sqlite_url("broker.db"),
        broker_transport=None if settings.broker_url else f"{__package__}.embedded_broker:Transport",
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        task_acks_late=False,  # leases give redelivery; a late ack would run a long task twice
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=True,  # without it, a worker never consumes again after Redis restarts
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options=_CONSUME_OPTIONS,
    )
    return app


def _task_name(queue: str) -> str:
    return "plan" if queue == PLAN_QUEUE else "drain"
