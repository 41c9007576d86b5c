"""The coordinator: runs tasks, and sweeps SQL for whatever is due or was dropped. Several may run at once."""

import logging
from contextlib import closing
from functools import partial

from ..processes import logs
from ..processes.stopping import stop_on_signal
from ..processes.tickets import Tickets, consume, model_queue, task_queue
from ..settings import Settings
from ..store import jobs, schema, shards
from ..store.database import UNAVAILABLE, Database
from .tasks import TASKS, Context

log = logging.getLogger(__name__)

MAX_TICKETS = 32  # in one task's queue; each sweep tops it up


def run_coordinator(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT."""
    logs.configure(settings)
    stopping = stop_on_signal()
    with closing(Database(settings)) as database, closing(Tickets(settings)) as tickets:
        schema.check(database)
        coordinator = Coordinator(Context(settings, database, tickets))
        log.info("coordinator started")
        while not stopping.is_set():
            try:
                coordinator.sweep()
                if settings.alive_file:
                    settings.alive_file.touch()
            except UNAVAILABLE as error:
                log.warning("cannot use the database; trying again", extra={"error": logs.reason(error)})
            stopping.wait(settings.sweep_seconds)


class Coordinator:
    """From its creation on, this process takes its share of the tasks."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._sweeps = 0
        self._consumers = {
            name: consume(
                context.settings, [task_queue(name)], partial(self._run, name), task.slots, task.poll_seconds
            )
            for name, task in TASKS.items()
        }

    def sweep(self) -> None:
        database, tickets = self._context.database, self._context.tickets
        for model, live_workers in shards.waiting(database).items():
            tickets.offer(model_queue(model), live_workers)
        for job in jobs.expire(database):
            log.info("job expired", extra={"job": job.id, "completed": job.completed, "rows": job.total})
        for name, task in TASKS.items():
            if self._sweeps % task.sweeps_apart == 0 and (count := min(task.waiting(database), MAX_TICKETS)):
                tickets.offer(task_queue(name), count)
                if tickets.failing:
                    self._consumers[name].run_without_tickets(count)
        self._sweeps += 1

    def _run(self, name: str) -> None:
        """Whatever a task leaves undone is still in SQL, where a later sweep finds it."""
        try:
            TASKS[name].run(self._context)
        except UNAVAILABLE as error:
            log.warning("cannot use the database", extra={"task": name, "error": logs.reason(error)})
        except Exception as error:  # Celery would log its message, which may quote a prompt
            log.error("task failed", extra={"task": name, "error": logs.origin(error)})
