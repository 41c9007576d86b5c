"""The longest sequence that each worker can hold, the keys that outrank others, and webhooks' leases.

Until now, all of a model's workers held the same length. No key that exists outranks.
"""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.execute("DELETE FROM workers")  # heartbeats of processes that were stopped for the upgrade
    op.add_column("workers", sa.Column("max_length", sa.Integer, nullable=False, server_default="0"))
    op.add_column("keys", sa.Column("outranks", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("deliveries", sa.Column("lease_expires_at", sa.Double))
    op.create_index("ix_deliveries_lease_expires_at", "deliveries", ["lease_expires_at"])
