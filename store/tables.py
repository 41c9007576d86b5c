"""Every table. Times are Unix seconds by the database's clock."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    UniqueConstraint,
    false,
    text,
)

from .columns import NOW, Escaped, Json, Serial

metadata = MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(column_0_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)


def _required(name: str, *arguments: Any, **options: Any) -> Column[Any]:
    return Column(name, *arguments, nullable=False, **options)


def _counter(name: str) -> Column[int]:
    return _required(name, BigInteger, default=0)


def _created_at() -> Column[float]:
    return _required("created_at", Double, default=NOW)


def _belongs_to(target: str) -> ForeignKey:
    return ForeignKey(target, ondelete="CASCADE")


def _partial_index(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


models = Table(
    "models",
    metadata,
    Column("name", Escaped, primary_key=True),
    _required("kind", Escaped),
    _required("fingerprint", Escaped),
    _required("info", Json),  # a ModelInfo
    _created_at(),
)

tokenizer_files = Table(
    "tokenizer_files",
    metadata,
    Column("model", Escaped, _belongs_to("models.name"), primary_key=True),
    Column("name", Escaped, primary_key=True),
    _required("data", LargeBinary),
)

workers = Table(
    "workers",
    metadata,
    Column("id", Escaped, primary_key=True),
    _required("model", Escaped, _belongs_to("models.name")),
    _required("host", Escaped),
    _required("pid", Integer),
    _created_at(),
    _required("seen_at", Double, default=NOW),
    _required("expires_at", Double),  # the worker counts as live until then
    _required("stats", Json),  # a store.workers.WorkerStats
    _required("max_length", Integer, server_default="0"),  # what this worker can hold
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", Serial, primary_key=True),  # stands for the job in the large tables
    _required("id", Escaped, unique=True),
    _required("owner", Escaped),
    _required("status", Escaped),
    _required("spec", Escaped),  # a JobSpec
    _required("model", Escaped),
    Column("reward_model", Escaped),  # best-of-n's second stage
    _required("provenance", Json),  # model name -> its ModelInfo when the job was accepted
    _required("seed", BigInteger),
    _required("priority", Integer),
    _required("synchronous", Boolean),
    _required("dry_run", Boolean),
    Column("input_file_id", Escaped),
    Column("retry_of", Escaped),
    Column("webhook_url", Escaped),
    Column("completion_window", Escaped),
    Column("metadata", Json),
    Column("idempotency_key", Escaped),
    Column("request_hash", Escaped),
    Column("output_file_id", Escaped),
    Column("error_file_id", Escaped),
    Column("output_expires_seconds", BigInteger),
    Column("errors", Json),  # [{code, message, line, param}]: why it failed, or what a dry run found
    _required("warnings", Json, server_default="[]"),  # JobWarnings; written with the plan and the results
    _counter("total"),
    _counter("completed"),
    _counter("failed"),
    _counter("input_tokens"),
    _counter("cached_tokens"),
    _counter("output_tokens"),
    _counter("reasoning_tokens"),
    _counter("completed_bytes"),  # of those rows' result lines, newlines included
    _counter("failed_bytes"),
    _created_at(),
    Column("planned_at", Double),
    Column("cancelling_at", Double),
    Column("ended_at", Double),
    Column("expires_at", Double),
    _required("deleted", Boolean, default=False),  # hidden at once; the sweep then removes its rows
    Column("lease_token", Escaped),  # the planner's
    _required("lease_expires_at", Double, default=0),
    UniqueConstraint("owner", "idempotency_key"),
    Index(None, "owner", "id"),
    Index(None, "status", "ended_at"),
    _partial_index("ix_jobs_deleted", "deleted", where="deleted"),
    sqlite_autoincrement=True,  # a deleted job's number is never used again
)

# The next three grow by millions, so they have no foreign key to check on each insert.
rows = Table(
    "rows",
    metadata,
    Column("job", BigInteger, primary_key=True),
    Column("index", Integer, primary_key=True),
    _required("line", BigInteger),
    _required("data", LargeBinary),  # the line as it came
)

candidates = Table(
    "candidates",
    metadata,
    Column("job", BigInteger, primary_key=True),
    Column("index", Integer, primary_key=True),
    _required("data", LargeBinary),  # best-of-n's first stage, until its row has a result
)

results = Table(
    "results",
    metadata,
    Column("job", BigInteger, primary_key=True),
    Column("index", Integer, primary_key=True),
    _required("seq", Integer),  # 1, 2, 3, ... in order of commit: the live cursor
    _required("line", LargeBinary),  # the finished result line
    Column("cause", Escaped),  # null when the row succeeded
    _created_at(),
    Index(None, "job", "seq"),
    _partial_index("ix_results_failed", "job", "index", where="cause IS NOT NULL"),
)

shards = Table(
    "shards",
    metadata,
    Column("id", Serial, primary_key=True),
    _required("job", BigInteger, _belongs_to("jobs.number")),
    _required("model", Escaped),
    _required("scoring", Boolean),  # best-of-n's second stage
    _required("indices", Json),  # its rows that are still to do; the shard goes with the last
    _required("size", Integer),  # how many those are
    _required("rank", Integer),  # minus the job's priority
    _required("turn", BigInteger),  # its place among the shards of equal rank
    Column("lease_token", Escaped),
    _required("lease_expires_at", Double, default=0),
    Index(None, "model", "rank", "turn", "id"),
    Index(None, "job", "scoring", "turn"),
    sqlite_autoincrement=True,
)

files = Table(
    "files",
    metadata,
    Column("id", Escaped, primary_key=True),
    _required("owner", Escaped),
    _required("filename", Escaped),
    _required("purpose", Escaped),
    Column("size", BigInteger),
    _created_at(),
    Column("expires_at", Double, index=True),
    _required("ready", Boolean, default=False),  # false while it is being uploaded
    _required("deleted", Boolean, default=False),  # its bytes stay while a job has yet to read them
    Column("job_id", Escaped, _belongs_to("jobs.id"), index=True),  # a view of this job's results
    Column("parts", Json),  # the part ids of a multipart upload, in order
    Index(None, "owner", "id"),
)

file_chunks = Table(
    "file_chunks",
    metadata,
    Column("file_id", Escaped, _belongs_to("files.id"), primary_key=True),
    Column("part", Escaped, primary_key=True),
    Column("position", Integer, primary_key=True),
    _required("data", LargeBinary),
)

uploads = Table(
    "uploads",
    metadata,
    Column("id", Escaped, primary_key=True),
    _required("owner", Escaped),
    _required("file_id", Escaped, _belongs_to("files.id"), index=True),
    _required("status", Escaped),
    _required("size", BigInteger),
    _created_at(),
    _required("expires_at", Double),
)

keys = Table(
    "keys",
    metadata,
    Column("id", Escaped, primary_key=True),
    _required("name", Escaped),  # the owner of whatever is made with it
    _required("digest", Escaped, unique=True),
    _required("hint", Escaped),
    _created_at(),
    Column("revoked_at", Double),
    _required("outranks", Boolean, server_default=false()),  # its priorities count against other owners
)

endpoints = Table(
    "endpoints",
    metadata,
    Column("id", Escaped, primary_key=True),
    _required("owner", Escaped, index=True),
    _required("name", Escaped),
    _required("url", Escaped),
    _required("event_types", Json),
    _required("secret", Escaped),
    Column("old_secret", Escaped),
    Column("old_secret_expires_at", Double),
    _created_at(),
    _required("updated_at", Double, default=NOW),
)

webhook_secrets = Table(
    "webhook_secrets",
    metadata,
    Column("owner", Escaped, primary_key=True),
    _required("secret", Escaped),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("id", Escaped, primary_key=True),
    _required("owner", Escaped),
    _required("job_id", Escaped, _belongs_to("jobs.id"), index=True),
    Column("endpoint_id", Escaped, _belongs_to("endpoints.id"), index=True),  # null: the job's webhook_url
    _required("url", Escaped),
    _required("event", Json),  # what is sent
    _required("state", Escaped),
    _counter("attempts"),
    _created_at(),
    Column("next_attempt_at", Double, index=True),  # null unless pending
    Column("lease_expires_at", Double, index=True),  # null unless it is being sent
)

delivery_attempts = Table(
    "delivery_attempts",
    metadata,
    Column("id", Serial, primary_key=True),
    _required("delivery_id", Escaped, _belongs_to("deliveries.id"), index=True),
    Column("status_code", Integer),  # null when no answer came
    Column("error", Escaped),  # null when it was delivered
    _created_at(),
)
