"""How far a source's planners have read, and how many of them died beyond that."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    for name in ("reached", "strikes"):
        op.add_column("sources", sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))
