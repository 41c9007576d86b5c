"""Bring a database's schema up to this version's, or check that it is."""

from contextlib import suppress
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from . import space
from .database import Database

MIGRATIONS = Path(__file__).parent.parent / "migrations"


class SchemaError(Exception):
    """The database's schema is not this version's. The message is one line that names the remedy."""


class MoreToDo(Exception):
    """A migration has done a part of its work, and is to be run again once that is committed."""


def migrate(database: Database) -> None:
    """Run the missing migrations. Several processes may try at once, and a killed one loses little."""
    done = False
    while not done:
        with database.write() as connection, suppress(MoreToDo):
            if not database.embedded:
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
                connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('batchyard.migrate'))")
            if not _is_current(connection):
                command.upgrade(alembic_config(connection), "head")
            done = True
    space.make_shrinkable(database)


def check(database: Database) -> None:
    with database.read() as connection:
        if not _is_current(connection):
            raise SchemaError("the database's schema is missing or out of date; run `batchyard migrate`")


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    return config


def _is_current(connection: Connection) -> bool:
    found = MigrationContext.configure(connection).get_current_revision()
    known = [script.revision for script in ScriptDirectory(MIGRATIONS).walk_revisions()]  # newest first
    if found is not None and found not in known:
        raise SchemaError(
            f"the database has schema {found}, newer than this version's {known[0]}; upgrade batchyard"
        )
    return found == known[0]
