"""The heartbeats of the workers that load models on demand, and which model each is loading."""

import os
import socket
from dataclasses import dataclass

from sqlalchemy import delete, exists, func, select, update

from .columns import NOW
from .database import Database, insert_new
from .tables import listings, standbys

_LIVE = standbys.c.expires_at > NOW
_SILENT_SECONDS = 3600
ANY_STANDBY = exists().where(_LIVE)
# A column for a query on `listings`.
LOADING = select(func.count()).where(_LIVE, standbys.c.loading == listings.c.base).label("loading_workers")


@dataclass(frozen=True, slots=True)
class Standby:
    id: str
    host: str
    pid: int
    loading: str | None
    loads: int  # that succeeded


def beat(database: Database, standby_id: str, loading: str | None, loads: int, live_seconds: float) -> None:
    values = {"loading": loading, "loads": loads, "expires_at": NOW + live_seconds}
    with database.write() as connection:
        if not connection.execute(
            update(standbys).where(standbys.c.id == standby_id).values(values)
        ).rowcount:
            connection.execute(delete(standbys).where(standbys.c.expires_at < NOW - _SILENT_SECONDS))
            place = {"id": standby_id, "host": socket.gethostname(), "pid": os.getpid()}
            connection.execute(insert_new(connection, standbys).values(place | values))


def reserve(database: Database, standby_id: str, name: str, others: int) -> bool:
    """Say that this worker will load the listing, unless more than `others` have said so meanwhile."""
    with database.write() as connection:
        listed = select(listings.c.name).where(listings.c.name == name).with_for_update()
        rivals = select(func.count()).where(_LIVE, standbys.c.loading == name, standbys.c.id != standby_id)
        if connection.scalar(listed) is None or connection.execute(rivals).scalar_one() > others:
            return False
        connection.execute(update(standbys).where(standbys.c.id == standby_id).values(loading=name))
    return True


def leave(database: Database, standby_id: str) -> None:
    with database.write() as connection:
        connection.execute(delete(standbys).where(standbys.c.id == standby_id))


def list_live(database: Database) -> list[Standby]:
    query = select(*standbys.c["id", "host", "pid", "loading", "loads"]).where(_LIVE).order_by(standbys.c.id)
    with database.read() as connection:
        return [Standby(*row) for row in connection.execute(query)]
