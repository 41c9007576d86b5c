"""The broker that needs no server: kombu's SQLAlchemy transport, on a SQLite file of its own."""

import sqlite3
from functools import cached_property
from queue import Empty
from typing import Any

from kombu.transport import sqlalchemy as base
from sqlalchemy import Engine, create_engine, event

_PEEK = """
    SELECT 1 FROM kombu_message JOIN kombu_queue ON kombu_queue.id = queue_id WHERE visible = 1 AND name = ?
"""


class Channel(base.Channel):
    def _engine_from_config(self) -> Engine:
        engine = create_engine(self.connection.client.hostname, connect_args={"timeout": 30}, max_overflow=-1)
        event.listen(engine, "connect", _prepare)
        return engine

    @cached_property
    def _watcher(self) -> Any:
        """A connection of the channel's own. It goes back to the pool when the channel is collected."""
        return self.session.bind.raw_connection()

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        # kombu's own look takes the write lock and goes through the ORM: 4% of a core for each idle process.
        if not self._watcher.execute(_PEEK, (queue,)).fetchall():
            raise Empty
        message = super()._get(queue)
        self.session.query(self.message_cls).filter_by(visible=False).delete()  # kombu would keep them all
        self.session.commit()
        return message


class Transport(base.Transport):
    Channel = Channel


def _prepare(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
