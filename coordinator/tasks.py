"""The coordinator's kinds of task. Each has a Celery queue of its own, which all coordinators read.

A ticket names only its kind. The task claims its work in SQL, and goes on until it finds none.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..processes.tickets import Tickets, model_queue
from ..settings import Settings
from ..store import deliveries, files, parts, plans, retention, shards, space
from ..store.database import Database
from . import webhooks
from .parts import write_next
from .planning import plan_next


@dataclass(frozen=True, slots=True)
class Context:
    settings: Settings
    database: Database
    tickets: Tickets


@dataclass(frozen=True, slots=True)
class Task:
    run: Callable[[Context], None]
    waiting: Callable[[Database], int]  # how many more of these could find work now
    slots: int  # how many run at once in one coordinator
    sweeps_apart: int = 1
    poll_seconds: float = 0.25  # between looks at the embedded broker


def _plan(context: Context) -> None:
    def call_workers(model: str) -> None:
        context.tickets.offer(model_queue(model), shards.waiting(context.database).get(model, 1))

    while plan_next(context.settings, context.database, on_shards=call_workers):
        pass


def _write_parts(context: Context) -> None:
    while write_next(context.settings, context.database):
        pass


def _send(context: Context) -> None:
    webhooks.send_due(context.settings, context.database)


def _tidy(context: Context) -> None:
    days = context.settings.retention_days
    retention_seconds = days and days * 86_400
    retention.retire(context.database, retention_seconds)
    retention.purge(context.database)
    files.sweep(context.database, retention_seconds)
    space.give_back(context.database)


TASKS = {
    # Several slots, so that a small file does not wait behind a large one.
    "plan": Task(_plan, plans.waiting, slots=4, poll_seconds=0.05),
    # One slot makes a row group while the other waits for its upload.
    "part": Task(_write_parts, parts.waiting, slots=2),
    # Slots enough that the caps in `store.deliveries` are what a slow receiver meets.
    "send": Task(_send, deliveries.waiting, slots=1024),
    "tidy": Task(_tidy, lambda _: 1, slots=1, sweeps_apart=30, poll_seconds=1),
}
