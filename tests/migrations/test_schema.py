import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from batchyard.store import schema, tables
from batchyard.store.database import Database
from sqlalchemy import inspect


def test_migrations_run_up_from_empty_and_match_the_tables(database):
    with database.read() as connection:
        assert set(inspect(connection).get_table_names()) == {*tables.metadata.tables, "alembic_version"}
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_an_empty_database_is_refused_until_it_is_migrated(settings):
    database = Database(settings)
    with pytest.raises(schema.SchemaError, match="batchyard migrate"):
        schema.check(database)
    schema.migrate(database)
    schema.migrate(database)
    schema.check(database)
    database.close()


@pytest.mark.parametrize("step", [schema.check, schema.migrate])
def test_a_newer_schema_is_refused(database, step):
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(schema.SchemaError, match=r"9999.*upgrade batchyard"):
        step(database)
