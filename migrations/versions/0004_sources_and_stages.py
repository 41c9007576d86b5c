"""Jobs get sources and stages, shards their weights, and results a typed table, which 0005 fills.

Each job that exists has one source, with the job's own number, so its rows stay where they are.
"""

import json
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
PAGE = 200
CALL_TIER = -(2**30)
TOKENS = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")

_HAS_LZ4 = "SELECT 'lz4' = ANY(enumvals) FROM pg_settings WHERE name = 'default_toast_compression'"


def upgrade() -> None:
    _set_aside()
    _create_tables()
    for name, kind, default in [
        ("stages", sa.Text, "[]"),
        ("tier", sa.Integer, "0"),
        ("last_seq", sa.BigInteger, "0"),
        ("tallies", sa.Text, "[]"),
    ]:
        op.add_column("jobs", sa.Column(name, kind, nullable=False, server_default=default))
    op.add_column("jobs", sa.Column("output", sa.Text))
    for job in _each("jobs", "number"):
        _convert(job)
    # In place. Rebuilding the table, as a batch operation would, cascades to whatever belongs to a job.
    op.execute("ALTER TABLE jobs RENAME COLUMN synchronous TO hidden")
    for name in (
        *TOKENS,
        "reward_model",
        "completed_bytes",
        "failed_bytes",
        "lease_token",
        "lease_expires_at",
    ):
        op.execute(f"ALTER TABLE jobs DROP COLUMN {name}")
    op.drop_table("candidates")
    op.drop_table("old_shards")
    if _on_postgresql():
        op.execute("SELECT setval('sources_number_seq', max(number)) FROM sources")
        for name in ("body", "vectors"):  # neither gets any smaller, and trying takes most of the time
            op.execute(f"ALTER TABLE results ALTER COLUMN {name} SET STORAGE EXTERNAL")
        if op.get_bind().exec_driver_sql(_HAS_LZ4).scalar():  # the default method is several times slower
            for name in ("file_chunks", "rows", "records"):
                op.execute(f"ALTER TABLE {name} ALTER COLUMN data SET COMPRESSION lz4")


def _on_postgresql() -> bool:
    return op.get_bind().dialect.name == "postgresql"


def _set_aside() -> None:
    op.execute("ALTER TABLE rows RENAME COLUMN job TO source")
    op.execute('ALTER TABLE rows RENAME COLUMN "index" TO position')
    for index in ("ix_results_failed", "ix_results_job_seq"):
        op.drop_index(index)
    for name in ("results", "shards"):
        op.rename_table(name, f"old_{name}")
        if _on_postgresql():
            op.execute(f"ALTER TABLE old_{name} RENAME CONSTRAINT pk_{name} TO pk_old_{name}")
    if _on_postgresql():
        op.execute("ALTER SEQUENCE shards_id_seq RENAME TO old_shards_id_seq")


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _partial_index(name: str, table: str, columns: list[str], where: str) -> None:
    op.create_index(name, table, columns, sqlite_where=sa.text(where), postgresql_where=sa.text(where))


def _create_tables() -> None:
    op.create_table(
        "sources",
        *_required(SERIAL, "number"),
        *_required(sa.BigInteger, "job"),
        *_required(sa.Integer, "place"),
        *_optional(sa.Text, "name", "file_id"),
        *_optional(sa.BigInteger, "copy_of"),
        *_required(sa.Text, "file_format"),
        *_optional(sa.Text, "column_storage"),
        *_optional(sa.Integer, "start", "span"),
        *_required(sa.BigInteger, "rows", "stored_until", "queued_until"),
        *_required(sa.Boolean, "pending"),
        *_required(sa.BigInteger, "attempts"),
        *_optional(sa.Text, "lease_token"),
        *_required(sa.Double, "lease_expires_at"),
        *_optional(sa.Text, "column_types", "survey"),
        sa.PrimaryKeyConstraint("number", name="pk_sources"),
        sa.ForeignKeyConstraint(["job"], ["jobs.number"], name="fk_sources_job", ondelete="CASCADE"),
        sa.UniqueConstraint("job", "place", name="uq_sources_job_place"),
        sqlite_autoincrement=True,
    )
    _partial_index("ix_sources_pending", "sources", ["place", "number"], "pending")
    op.create_table(
        "records",
        *_required(sa.BigInteger, "source"),
        *_required(sa.Integer, "position", "stage"),
        *_required(sa.LargeBinary, "data"),
        sa.PrimaryKeyConstraint("source", "position", name="pk_records"),
    )
    op.create_table(
        "results",
        *_required(sa.BigInteger, "job"),
        *_required(sa.Integer, "index", "seq", "size", "status_code"),
        *_required(sa.Double, "created_at"),
        *_optional(sa.Text, "cause"),
        *_optional(sa.LargeBinary, "custom_id", "columns"),
        *_required(sa.LargeBinary, "body"),
        *_optional(sa.LargeBinary, "vectors"),
        sa.PrimaryKeyConstraint("job", "index", name="pk_results"),
    )
    op.create_index("ix_results_job_seq", "results", ["job", "seq"])
    _partial_index("ix_results_failed", "results", ["job", "index"], "cause IS NOT NULL")
    op.create_table(
        "shards",
        *_required(SERIAL, "id"),
        *_required(sa.BigInteger, "job", "source"),
        *_required(sa.Integer, "stage"),
        *_optional(sa.Text, "model"),
        *_required(sa.Text, "owner"),
        *_required(sa.Integer, "tier", "rank"),
        *_required(sa.BigInteger, "turn"),
        *_required(sa.Integer, "size", "sequences"),
        *_required(sa.BigInteger, "bytes"),
        *_required(sa.Integer, "length", "attempts"),
        *_optional(sa.Text, "lease_token"),
        *_required(sa.Double, "lease_expires_at"),
        *_required(sa.Text, "positions"),
        sa.PrimaryKeyConstraint("id", name="pk_shards"),
        sa.ForeignKeyConstraint(["job"], ["jobs.number"], name="fk_shards_job", ondelete="CASCADE"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_shards_queue", "shards", ["model", "owner", "tier", "rank", "turn", "id"])
    op.create_index("ix_shards_job_stage_turn", "shards", ["job", "stage", "turn"])
    _partial_index("ix_shards_held", "shards", ["job", "source"], "model IS NULL")
    _partial_index("ix_shards_long", "shards", ["job", "length"], "length > 0")


def _sql(statement: str, **values: Any) -> Any:
    return op.get_bind().execute(sa.text(statement), values)


def _insert(table: str, **values: Any) -> None:
    names, places = ", ".join(f'"{name}"' for name in values), ", ".join(f":{name}" for name in values)
    _sql(f"INSERT INTO {table} ({names}) VALUES ({places})", **values)


def _each(table: str, key: str, where: str = "1 = 1", page: int = PAGE) -> Iterator[Any]:
    query, last = f'SELECT * FROM {table} WHERE {where} AND "{key}" > :last ORDER BY "{key}" LIMIT {page}', -1
    while found := _sql(query, last=last).mappings().all():
        yield from found
        last = found[-1][key]


def _plain(escaped: str) -> str:
    return escaped.encode().decode("unicode_escape")


def _escaped(text: str) -> str:
    return text.encode("unicode_escape").decode()


def _convert(job: Any) -> None:
    spec, number = json.loads(_plain(job["spec"])), job["number"]
    judge = spec.pop("reward_model", None)
    stages = [{"op": "request", "model": spec["model"], "kind": "generation" if judge else spec["kind"]}]
    tallies = [[job["completed"], job["failed"], *(job[name] for name in TOKENS)]]
    if judge:
        stages.append({"op": "score_choices", "model": judge, "kind": "reward", "param": "reward_model"})
        stages.append({"op": "rank_choices"})
        tallies += [[0 if job["dry_run"] else job["completed"], 0, 0, 0, 0, 0]] * 2
        tallies[0] = [*map(sum, zip(tallies[0], _convert_candidates(number), strict=True))]
    _add_source(job, spec)
    tier = CALL_TIER if job["synchronous"] else 0
    for shard in _each("old_shards", "id", f"job = {number}") if job["status"] == "in_progress" else ():
        _add_shards(job, shard, tier, spec["params"].get("n") or 1)
    unplanned = job["status"] in ("validating", "cancelling")
    _sql(
        "UPDATE jobs SET spec = :spec, stages = :stages, tallies = :tallies, tier = :tier, "
        "last_seq = :last_seq, output = :output WHERE number = :number",
        spec=_escaped(json.dumps(spec)),
        stages=json.dumps(stages),
        tallies=json.dumps(tallies),
        tier=tier,
        last_seq=0 if job["dry_run"] else job["completed"] + job["failed"],
        output='{"surveys":{},"completed_bytes":0,"failed_bytes":0}' if unplanned else None,
        number=number,
    )


def _add_source(job: Any, spec: dict[str, Any]) -> None:
    """Takes from `spec` what is now the source's. Rows that an unfinished plan stored count as read."""
    number, pending = job["number"], job["status"] in ("validating", "cancelling")
    count, last = _sql("SELECT count(*), max(position) FROM rows WHERE source = :job", job=number).one()
    until = last + 1 if count else 0
    unread = pending and job["input_file_id"] is not None and job["retry_of"] is None
    storage = spec.pop("column_storage", None)
    _insert(
        "sources",
        number=number,
        job=number,
        place=0,
        file_id=job["input_file_id"] if unread else None,
        file_format=spec.pop("file_format", "jsonl"),
        column_storage=storage and json.dumps(storage),
        column_types=spec.pop("column_types", None),
        start=0,
        span=None if unread else until,
        rows=count,
        stored_until=until,
        queued_until=0 if pending else until,
        pending=pending,
        attempts=0,
        lease_expires_at=0,
    )
    if pending:
        _sql("UPDATE jobs SET total = :count WHERE number = :job", count=count, job=number)


def _convert_candidates(number: int) -> list[int]:
    """Returns what they add to the first stage's tally. Their tokens used to be counted with the result."""
    tally = [0] * 6
    for candidates in _each("candidates", "index", f"job = {number}", page=8):
        stored = json.loads(bytes(candidates["data"]))
        data = json.dumps([{"reply": stored["body"]}], separators=(",", ":")).encode()
        _insert("records", source=number, position=candidates["index"], stage=1, data=data)
        tally = [*map(sum, zip(tally, [1, 0, *(stored["tokens"][name] for name in TOKENS)], strict=True))]
    return tally


def _add_shards(job: Any, shard: Any, tier: int, n: int) -> None:
    """Cut again, so that none has more than 64 sequences or a megabyte, unless it is one row."""
    positions = json.loads(shard["indices"])
    listed = ", ".join(map(str, positions))
    largest = _sql(
        f"SELECT max(length(data)) FROM rows WHERE source = :job AND position IN ({listed}) "
        "AND position BETWEEN :low AND :high",
        job=job["number"],
        low=min(positions),
        high=max(positions),
    ).scalar()
    step = max(min(64 // n, 2**20 // (largest or 1)), 1)
    for start in range(0, len(positions), step):
        part = positions[start : start + step]
        _insert(
            "shards",
            **{name: shard[name] for name in ("job", "model", "rank", "turn")},
            source=job["number"],
            stage=int(shard["scoring"]),
            owner=job["owner"],
            tier=tier,
            size=len(part),
            sequences=n * len(part),
            bytes=(largest or 0) * len(part),
            length=0,
            attempts=0,
            lease_expires_at=0,
            positions=json.dumps(part),
        )
