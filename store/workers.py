"""Workers' heartbeats."""

import os
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from sqlalchemy import Connection, delete, func, select, update

from ..engine.requests import Stats
from .columns import NOW
from .database import Database, insert_new
from .tables import models, workers

# Columns for a query on `models`.
_SERVING = (workers.c.model == models.c.name, workers.c.expires_at > NOW)
LIVE_WORKERS = select(func.count()).where(*_SERVING).label("live_workers")
LONGEST = select(func.max(workers.c.max_length)).where(*_SERVING).label("longest")  # null with no live worker


@dataclass(frozen=True, slots=True)
class Worker:
    """A worker under one of the names that it serves: its model's, or an adapter's."""

    id: str
    model: str
    fingerprint: str
    max_length: int  # the longest sequence that it can hold
    on_demand: bool = False


@dataclass(frozen=True, slots=True)
class WorkerStats(Stats):
    tokens_per_second: float = 0  # prompt and generated, since the heartbeat before
    lease_losses: int = 0
    engine_restarts: int = 0


def beat(database: Database, worker: Worker, stats: WorkerStats, live_seconds: float) -> bool:
    """False if the worker's model has been replaced or removed since it started."""
    current = select(models.c.fingerprint).where(models.c.name == worker.model).with_for_update(read=True)
    with database.write() as connection:
        if connection.scalar(current) != worker.fingerprint:
            return False
        record(connection, worker, stats, live_seconds)
    return True


def record(connection: Connection, worker: Worker, stats: WorkerStats, live_seconds: float) -> None:
    """A heartbeat. The caller holds a lock on the model."""
    values = {"seen_at": NOW, "expires_at": NOW + live_seconds, "stats": asdict(stats)}
    values["max_length"] = worker.max_length
    if not connection.execute(update(workers).where(workers.c.id == worker.id).values(values)).rowcount:
        place = {"id": worker.id, "model": worker.model, "host": socket.gethostname(), "pid": os.getpid()}
        connection.execute(
            insert_new(connection, workers).values(**place, **values, on_demand=worker.on_demand)
        )


def leave(database: Database, leaving: Sequence[Worker]) -> None:
    with database.write() as connection:
        connection.execute(delete(workers).where(workers.c.id.in_([worker.id for worker in leaving])))
