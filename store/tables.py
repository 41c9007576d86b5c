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
    _required("on_demand", Boolean, server_default=false()),  # it lets go of a model that is removed
)

# The models that are loaded on demand. An adapter is loaded with its base, and has its options.
listings = Table(
    "listings",
    metadata,
    Column("name", Escaped, _belongs_to("models.name"), primary_key=True),
    _required("base", Escaped),  # its own name, unless it is an adapter
    _required("options", Json),  # EngineOptions, without adapters
    Column("adapter", Escaped),  # its path
    _required("loaded", Boolean),  # by some worker, ever; until then its dtype and length are provisional
    _created_at(),
    _required("served_at", Double, default=0),  # when a worker last had it
    Column("error", Escaped),  # why its last load failed
    _required("retry_at", Double, default=0),  # when that worker may try again
)

# The workers that load on demand. While one has a model, it is in `workers` too.
standbys = Table(
    "standbys",
    metadata,
    Column("id", Escaped, primary_key=True),
    _required("host", Escaped),
    _required("pid", Integer),
    Column("loading", Escaped),  # the listing that it is loading, or is about to
    _counter("loads"),
    _required("expires_at", Double),
)

jobs = Table(
    "jobs",
    metadata,
    Column("number", Serial, primary_key=True),  # stands for the job in the large tables
    _required("id", Escaped, unique=True),
    _required("owner", Escaped),
    _required("status", Escaped),
    _required("spec", Escaped),  # a JobSpec
    _required("stages", Json, server_default="[]"),
    _required("model", Escaped),  # the first stage's
    _required("provenance", Json),  # model name -> its ModelInfo when the job was accepted
    _required("seed", BigInteger),
    # From here to the idempotency key: the job's Terms.
    _required("priority", Integer),
    _required("tier", Integer, server_default="0"),
    _required("hidden", Boolean),
    _required("dry_run", Boolean),
    Column("input_file_id", Escaped),
    Column("input_url", Escaped),
    Column("output_url", Escaped),
    Column("retry_of", Escaped),
    Column("webhook_url", Escaped),
    Column("completion_window", Escaped),
    Column("metadata", Json),
    Column("output_expires_seconds", BigInteger),
    Column("idempotency_key", Escaped),
    Column("request_hash", Escaped),
    Column("output_file_id", Escaped),
    Column("error_file_id", Escaped),
    Column("errors", Json),  # [{code, message, line, param}]: why it failed, or what a dry run found
    _required("warnings", Json, server_default="[]"),  # JobWarnings; written with the plan and the results
    _counter("total"),  # the rows read so far
    _counter("completed"),
    _counter("failed"),
    _required("last_seq", BigInteger, server_default="0"),  # of its results
    _required("tallies", Json, server_default="[]"),  # a Tally for each stage
    Column("output", Json),  # an Output; null if it has results from before those were recorded
    _created_at(),
    Column("planned_at", Double),
    Column("finalizing_at", Double),
    Column("cancelling_at", Double),
    Column("ended_at", Double),
    Column("expires_at", Double),
    _required("deleted", Boolean, default=False),  # hidden at once; the sweep then removes its rows
    UniqueConstraint("owner", "idempotency_key"),
    Index(None, "owner", "id"),
    Index(None, "status", "ended_at"),
    _partial_index("ix_jobs_deleted", "deleted", where="deleted"),
    _partial_index("ix_jobs_retries", "retry_of", where="retry_of IS NOT NULL"),
    sqlite_autoincrement=True,  # a deleted job's number is never used again
)

# A row has a *position* in its source. Its index in the job is that plus the source's start.
sources = Table(
    "sources",
    metadata,
    Column("number", Serial, primary_key=True),
    _required("job", BigInteger, _belongs_to("jobs.number")),
    _required("place", Integer),  # among its job's sources, from 0
    Column("name", Escaped),  # for messages, when the job has several
    Column("file_id", Escaped),
    Column("url", Escaped),  # of a file that the service reads by itself
    Column("size", BigInteger),  # this and the next: as that file was listed
    Column("version", Escaped),
    Column("copy_of", BigInteger),  # a retry's: the source whose unanswered rows it takes
    _required("file_format", Escaped),
    Column("column_storage", Json),
    Column("start", Integer),  # null until every source before it has been read
    Column("span", Integer),  # its number of positions; null until it has been read to its end
    _counter("rows"),  # stored so far; a retry's positions have gaps
    _counter("stored_until"),  # the rows before this position are stored
    _counter("queued_until"),  # and those before this one are in shards
    _required("pending", Boolean),  # it waits for a planner, or has one
    _counter("attempts"),  # claims since the last that got further
    # The most rows that a planner has read in this pass, and how many of the attempts came to those beyond.
    _required("reached", BigInteger, server_default="0"),
    _required("strikes", BigInteger, server_default="0"),
    Column("lease_token", Escaped),
    _required("lease_expires_at", Double, default=0),
    Column("column_types", Escaped),  # a Parquet or Arrow file's schema
    Column("survey", Json),  # a Survey of its rows' columns
    UniqueConstraint("job", "place"),
    _partial_index("ix_sources_pending", "place", "number", where="pending"),
    sqlite_autoincrement=True,
)

# The next three grow by millions, so they have no foreign key to check on each insert.
rows = Table(
    "rows",
    metadata,
    Column("source", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    _required("line", BigInteger),
    _required("data", LargeBinary),  # the line as it came, less its images
    Column("gaps", Json),  # where those were; null if it has none
    Column("size", Integer),  # of the line with them; null if that is the length of `data`
)

# A row's records between two stages. They stay until it succeeds, so that a retry can start there.
records = Table(
    "records",
    metadata,
    Column("source", BigInteger, primary_key=True),
    Column("position", Integer, primary_key=True),
    _required("stage", Integer),  # that takes them
    _required("data", LargeBinary),
)

# A RowResult. The long values come last, so that SQLite reads the others without them.
results = Table(
    "results",
    metadata,
    Column("job", BigInteger, primary_key=True),
    Column("index", Integer, primary_key=True),
    _required("seq", Integer),  # 1, 2, 3, ... in order of commit: the live cursor
    _required("size", Integer),  # the bytes that reading it takes, with its row
    _required("status_code", Integer),
    _created_at(),
    Column("cause", Escaped),  # null when the row succeeded
    Column("custom_id", LargeBinary),
    Column("columns", LargeBinary),
    _required("body", LargeBinary),
    Column("vectors", LargeBinary),
    Column("cut", Escaped),  # "answer" or "input", if a limit on length shortened one
    Index(None, "job", "seq"),
    _partial_index("ix_results_failed", "job", "index", where="cause IS NOT NULL"),
    # For the same rows. Its condition is worded otherwise, so that no query takes it for the one above.
    _partial_index("ix_results_causes", "job", "cause", "index", where="status_code <> 200"),
    _partial_index("ix_results_cut", "job", "index", where="cut IS NOT NULL"),
)

images = Table(
    "images",
    metadata,
    Column("digest", Escaped, primary_key=True),  # of its owner and its bytes
    _required("data", LargeBinary),
)

image_uses = Table(
    "image_uses",
    metadata,
    Column("source", BigInteger, primary_key=True),
    Column("digest", Escaped, primary_key=True, index=True),
)

shards = Table(
    "shards",
    metadata,
    Column("id", Serial, primary_key=True),
    _required("job", BigInteger, _belongs_to("jobs.number")),
    _required("source", BigInteger),
    _required("stage", Integer),
    Column("model", Escaped),  # whose queue it is in; null while it is held back
    _required("owner", Escaped),
    _required("tier", Integer),  # its job's
    _required("rank", Integer),  # minus the job's priority
    _required("turn", BigInteger),  # its place among the owner's shards of equal rank
    _required("size", Integer),  # how many rows are still to do; the shard goes with the last
    _required("sequences", Integer),  # about how many those rows make
    _required("bytes", BigInteger),  # and about how much they take to hold
    _required("length", Integer),  # the tokens that a worker must be able to hold; 0 until one could not
    _required("attempts", Integer),  # claims that were not handed back
    Column("lease_token", Escaped),
    _required("lease_expires_at", Double, default=0),
    _required("positions", Json),  # of those rows
    Index("ix_shards_queue", "model", "owner", "tier", "rank", "turn", "id"),
    Index(None, "job", "stage", "turn"),
    _partial_index("ix_shards_held", "job", "source", where="model IS NULL"),
    _partial_index("ix_shards_long", "job", "length", where="length > 0"),
    sqlite_autoincrement=True,
)

# The tasks that a finalizing job has yet to do.
parts = Table(
    "parts",
    metadata,
    Column("job", BigInteger, _belongs_to("jobs.number"), primary_key=True),
    Column("number", Integer, primary_key=True),  # of the part; `total` for the task that closes the folder
    Column("total", Integer),  # how many parts the job has; null for the task that cuts them
    _counter("start"),  # this and the next bound the part's indices
    _counter("stop"),
    _required("claim", Escaped, default=""),  # by which the folder is known as the job's
    _counter("attempts"),
    Column("lease_token", Escaped),
    _required("lease_expires_at", Double, default=0),  # after an error, when it is tried again
    Column("error", Escaped),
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
