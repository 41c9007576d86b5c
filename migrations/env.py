"""Alembic's entry point. `store.schema` supplies the connection and owns its transaction."""

from alembic import context
from batchyard.store.tables import metadata  # Alembic loads this file by path, outside the package

context.configure(
    connection=context.config.attributes["connection"], target_metadata=metadata, render_as_batch=True
)
context.run_migrations()
