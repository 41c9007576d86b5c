"""The models that an operator has listed, and the workers that load them on demand."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("workers", sa.Column("on_demand", sa.Boolean, nullable=False, server_default=sa.false()))
    op.create_table(
        "listings",
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("base", sa.Text, nullable=False),
        sa.Column("options", sa.Text, nullable=False),
        sa.Column("adapter", sa.Text),
        sa.Column("loaded", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("served_at", sa.Double, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("retry_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("name", name="pk_listings"),
        sa.ForeignKeyConstraint(["name"], ["models.name"], name="fk_listings_name", ondelete="CASCADE"),
    )
    op.create_table(
        "standbys",
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("pid", sa.Integer, nullable=False),
        sa.Column("loading", sa.Text),
        sa.Column("loads", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_standbys"),
    )
