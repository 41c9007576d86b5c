"""Gives the embedded database's free pages back to the file system. PostgreSQL has its own autovacuum.

Every step is one of SQLite's transactions, so a kill at any point loses nothing.
"""

import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import cast

from ..settings import MIB
from .database import Database

log = logging.getLogger(__name__)

STEP_PAGES = 512
QUICK_REWRITE_BYTES = 64 * MIB
_INCREMENTAL = 2  # a value of `PRAGMA auto_vacuum`


def make_shrinkable(database: Database, max_bytes: float = QUICK_REWRITE_BYTES) -> None:
    """A file must be rewritten once before it can shrink. Writers wait for that, hence the limit."""
    if not database.embedded:
        return
    with _own_connection(database) as connection:
        used_pages = _pragma(connection, "page_count") - _pragma(connection, "freelist_count")
        small = used_pages * _pragma(connection, "page_size") <= max_bytes
        if small and _pragma(connection, "auto_vacuum") != _INCREMENTAL:
            connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")


def give_back(database: Database) -> None:
    if not database.embedded:
        return
    make_shrinkable(database)
    with _own_connection(database) as connection:
        while _pragma(connection, "freelist_count") >= STEP_PAGES:
            if _pragma(connection, "auto_vacuum") != _INCREMENTAL:
                break
            started = time.monotonic()
            # As a script, since `execute` would stop after the first page.
            connection.executescript(f"PRAGMA incremental_vacuum({STEP_PAGES})")
            time.sleep(time.monotonic() - started)  # other writers poll for the lock, and must find it free
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()  # which is when the file is cut


@contextmanager
def _own_connection(database: Database) -> Iterator[sqlite3.Connection]:
    """Outside any transaction. What a busy database or a full disk prevents is left for the next time."""
    with closing(database.engine.raw_connection()) as pooled:
        try:
            yield cast(sqlite3.Connection, pooled.driver_connection)
        except sqlite3.OperationalError as error:
            log.warning("cannot shrink the database's file now", extra={"error": str(error)})


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    [(value,)] = connection.execute(f"PRAGMA {name}").fetchall()
    return int(value)
