"""Images, kept apart from the rows that have them."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("rows", sa.Column("gaps", sa.Text))
    op.add_column("rows", sa.Column("size", sa.Integer))
    op.create_table(
        "images",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "image_uses",
        sa.Column("source", sa.BigInteger, primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True, index=True),
    )
