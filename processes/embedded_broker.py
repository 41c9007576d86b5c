"""The broker that needs no server: kombu's SQLAlchemy transport, on a SQLite file of its own."""

import sqlite3
from queue import Empty
from typing import Any

from kombu.transport import sqlalchemy as base
from sqlalchemy import Engine, create_engine, event

_PEEK = """
    SELECT 1 FROM kombu_message JOIN kombu_queue ON kombu_queue.id = queue_id WHERE visible = 1 AND name = ?
"""


class Channel(base.Channel):
    def _engine_from_config(self) -> Engine:
        engine = create_engine(self.connection.client.hostname, connect_args={"timeout": 30})
        event.listen(engine, "connect", _prepare)
        return engine

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        # kombu's own look takes the write lock and goes through the ORM: 4% of a core for each idle process.
        connection = self.session.bind.raw_connection()
        try:
            if not connection.execute(_PEEK, (queue,)).fetchall():
                raise Empty
        finally:
            connection.close()
        message = super()._get(queue)
        self.session.query(self.message_cls).filter_by(visible=False).delete()  # kombu would keep them all
        self.session.commit()
        return message


class Transport(base.Transport):
    Channel = Channel
    polling_interval = 0.05


def _prepare(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
