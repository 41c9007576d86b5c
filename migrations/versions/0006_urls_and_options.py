"""Inputs that the service reads by itself, and the parts that it writes."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("input_url", sa.Text))
    op.add_column("jobs", sa.Column("output_url", sa.Text))
    op.add_column("jobs", sa.Column("finalizing_at", sa.Double))
    op.add_column("sources", sa.Column("url", sa.Text))
    op.add_column("sources", sa.Column("size", sa.BigInteger))
    op.add_column("sources", sa.Column("version", sa.Text))
    op.create_table(
        "parts",
        sa.Column("job", sa.BigInteger, sa.ForeignKey("jobs.number", ondelete="CASCADE"), primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("total", sa.Integer),
        sa.Column("start", sa.BigInteger, nullable=False),
        sa.Column("stop", sa.BigInteger, nullable=False),
        sa.Column("claim", sa.Text, nullable=False),
        sa.Column("attempts", sa.BigInteger, nullable=False),
        sa.Column("lease_token", sa.Text),
        sa.Column("lease_expires_at", sa.Double, nullable=False),
        sa.Column("error", sa.Text),
    )
