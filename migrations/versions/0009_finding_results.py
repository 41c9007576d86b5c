"""Which results were cut, and indexes that find those, the rows of one cause, and a job's retries."""

import re
import zlib

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

PAGE_ROWS = 200
RESULTS = sa.table("results", *map(sa.column, ("job", "index", "cause", "body", "cut")))
JOBS = sa.table("jobs", sa.column("number"))
# Within a text a quote is escaped, so these match only a reply's own fields.
SIGNS = {
    "answer": re.compile(rb'"finish_reason": ?"length"|"status": ?"incomplete"'),
    "input": re.compile(rb'truncated_tokens": ?[1-9]'),
}


def upgrade() -> None:
    op.add_column("results", sa.Column("cut", sa.Text))
    connection = op.get_bind()
    for job in connection.scalars(sa.select(JOBS.c.number)).all():
        _mark_cut(connection, job)
    for name, table, columns, where in (
        ("ix_results_causes", "results", ["job", "cause", "index"], "status_code <> 200"),
        ("ix_results_cut", "results", ["job", "index"], "cut IS NOT NULL"),
        ("ix_jobs_retries", "jobs", ["retry_of"], "retry_of IS NOT NULL"),
    ):
        op.create_index(name, table, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def _mark_cut(connection: sa.Connection, job: int) -> None:
    common = op.get_context().script.get_revision("0005").module.COMMON  # type: ignore[union-attr]
    last = connection.scalar(sa.select(sa.func.max(RESULTS.c.index)).where(RESULTS.c.job == job))
    for low in range(0, 0 if last is None else last + 1, PAGE_ROWS):
        near = (RESULTS.c.job == job, RESULTS.c.index.between(low, low + PAGE_ROWS - 1))
        found: dict[str, list[int]] = {cut: [] for cut in SIGNS}
        query = sa.select(RESULTS.c.index, RESULTS.c.body).where(*near, RESULTS.c.cause.is_(None))
        for index, body in connection.execute(query).all():
            reply = zlib.decompressobj(-13, zdict=common).decompress(body)
            if cut := next((cut for cut, sign in SIGNS.items() if sign.search(reply)), None):
                found[cut].append(index)
        for cut, indices in found.items():
            if indices:
                connection.execute(
                    sa.update(RESULTS).where(*near, RESULTS.c.index.in_(indices)).values(cut=cut)
                )
