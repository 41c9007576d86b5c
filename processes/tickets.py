"""Celery's part. A ticket only says that SQL has work for its queue, so it may be lost or doubled."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from celery import Celery
from kombu.asynchronous import set_event_loop

from ..settings import Settings
from .logs import reason
from .pool import Pool

log = logging.getLogger(__name__)

_PUBLISH_OPTIONS = {"socket_timeout": 1, "socket_connect_timeout": 1, "max_retries": 0}
_CONSUME_OPTIONS = {"socket_timeout": 10, "socket_connect_timeout": 5, "socket_keepalive": True}
_building = threading.Lock()


def task_queue(name: str) -> str:
    return f"batchyard.{name}"


def model_queue(model: str) -> str:
    return task_queue(f"model.{model}")


PLAN_QUEUE = task_queue("plan")


class Tickets:
    """Publishes from a thread of its own, so a broker that is down or frozen delays no caller."""

    def __init__(self, settings: Settings) -> None:
        self._app = celery_app(settings)
        self._thread = ThreadPoolExecutor(1, "tickets")
        self._wanted: dict[str, int] = {}
        self._connection = self._app.connection_for_write(transport_options=_PUBLISH_OPTIONS)
        self.failing = False  # the last try did not reach the broker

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
            if not self.failing:
                log.warning(
                    "cannot reach the broker; work goes on, but starts later", extra={"error": reason(error)}
                )
            self.failing = True
            self._wanted.clear()  # or offers would pile up behind a frozen broker's timeouts
            self._connection.collect()
            self._connection = self._connection.clone()

    def _top_up(self, queue: str, wanted: int) -> None:
        queued = self._connection.default_channel.queue_declare(queue).message_count
        for _ in range(wanted - queued):
            self._app.send_task(_task_name(queue), queue=queue, connection=self._connection, retry=False)
        self.failing = False


class Consumer:
    """A Celery worker for queues of one task, in a background thread that lasts as long as the process."""

    def __init__(
        self,
        settings: Settings,
        queues: Sequence[str],
        task: Callable[[], None],
        slots: int,
        poll_seconds: float,
    ) -> None:
        self._settings = settings
        self._queues = queues
        self._task = task
        self._slots = slots
        self._poll_seconds = poll_seconds
        self._pool: Pool | None = None

    def run_without_tickets(self, count: int) -> None:
        """Start up to `count` tasks here, as far as slots are free."""
        while count and self._pool and self._pool.try_start(self._task):
            count -= 1

    def work(self) -> None:
        while True:  # Celery returns after an error that it does not expect, and has logged it
            app = celery_app(self._settings)
            if not self._settings.broker_url:
                app.conf.broker_transport_options = {"polling_interval": self._poll_seconds}
            app.set_current()
            app.task(name=_task_name(self._queues[0]), shared=False)(self._on_ticket)
            with _building:
                set_event_loop(None)  # or it would share the event loop of a consumer in another thread
                worker = app.WorkController(
                    hostname=f"batchyard@{uuid.uuid4().hex}",
                    queues=list(self._queues),
                    pool_cls=Pool,
                    concurrency=self._slots,
                    without_gossip=True,
                    without_mingle=True,
                    without_heartbeat=True,
                )
            self._pool = worker.pool
            worker.start()
            time.sleep(1)

    def _on_ticket(self) -> None:
        self._task()  # Celery reads a task's signature and name, which not every callable has


def consume(
    settings: Settings,
    queues: Sequence[str],
    task: Callable[[], None],
    slots: int = 1,
    poll_seconds: float = 0.05,
) -> Consumer:
    """Run `task` for each ticket, `slots` at a time. A busy process leaves the tickets to others."""
    consumer = Consumer(settings, queues, task, slots, poll_seconds)
    threading.Thread(target=consumer.work, name="celery", daemon=True).start()
    return consumer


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
        worker_enable_prefetch_count_reduction=False,  # it would count the tasks of other queues too
        worker_enable_remote_control=True,  # without it, a worker never consumes again after Redis restarts
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options=_CONSUME_OPTIONS,
    )
    return app


def _task_name(queue: str) -> str:
    return "drain" if queue.startswith(model_queue("")) else queue.removeprefix(task_queue(""))
