"""Connections and transactions, with each database's locking set up for many processes."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from sqlalchemy import Connection, Table, create_engine, event, make_url
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import InternalError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from ..settings import MIB, Settings

# The database is down, busy or out of disk, or it ended a frozen session. The same call may work later.
UNAVAILABLE = (OperationalError, InternalError, PoolTimeout)
BUSY_SECONDS = 60
# A queue fills faster than PostgreSQL's statistics. Taking it for empty, it would sort all of it for a claim.
_IN_INDEX_ORDER = "-c enable_bitmapscan=off"


class Database:
    def __init__(self, settings: Settings) -> None:
        url = make_url(settings.database_url or settings.sqlite_url("batchyard.db"))
        self.embedded = url.get_backend_name() == "sqlite"
        # SQLite's own wait for the write lock sleeps and retries, so threads take turns here first.
        self._turn: AbstractContextManager[object] = threading.Lock() if self.embedded else nullcontext()
        if self.embedded:
            self.engine = create_engine(
                url,
                connect_args={"timeout": BUSY_SECONDS, "isolation_level": None},
                max_overflow=-1,
                hide_parameters=True,  # an error's text would otherwise carry prompts into the logs
            )
            event.listen(self.engine, "connect", _prepare_sqlite)
        else:
            # A frozen process must lose its row locks before it loses its leases.
            idle_ms = round(settings.lease_seconds * 800)
            self.engine = create_engine(
                url.set(drivername="postgresql+psycopg"),
                connect_args={
                    "connect_timeout": 5,
                    "options": f"-c idle_in_transaction_session_timeout={idle_ms} {_IN_INDEX_ORDER}",
                },
                pool_pre_ping=True,
                hide_parameters=True,
            )

    def read(self) -> Connection:
        """A connection for queries. Leave its `with` block before doing anything slow."""
        return self.engine.connect()

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that commits when the block ends. Never open one inside another."""
        with self._turn, self.engine.begin() as connection:
            if self.embedded:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        self.engine.dispose()


def insert_new(connection: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    """An INSERT that passes over rows whose key is taken."""
    if connection.dialect.name == "sqlite":
        return sqlite.insert(table).on_conflict_do_nothing()
    return postgresql.insert(table).on_conflict_do_nothing()


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute(f"PRAGMA journal_size_limit = {64 * MIB}")
    connection.execute("PRAGMA foreign_keys = ON")
