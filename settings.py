"""Everything an operator can set. Each field is also the variable BATCHYARD_<NAME>."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, StringConstraints
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from .locations.roots import parse_root
from .locations.urls import LocationError

MIB = 1024**2
GIB = 1024**3

CommaSeparated = Annotated[
    tuple[str, ...],
    NoDecode,
    BeforeValidator(lambda value: value.replace(",", " ").split() if isinstance(value, str) else value),
]
LogLevel = Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(str.upper)]
SigningSecret = Annotated[
    str, StringConstraints(pattern=r"^whsec_([A-Za-z0-9+/]{4})+([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$")
]


def _check_roots(roots: tuple[str, ...]) -> tuple[str, ...]:
    try:
        for root in roots:
            parse_root(root)
    except LocationError as error:
        raise ValueError(error.message) from None
    return roots


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="BATCHYARD_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    # Where things live
    data_dir: Path = Field(default_factory=lambda: Path.home() / ".batchyard")
    database_url: str | None = Field(None, repr=False)  # unset: SQLite in data_dir
    broker_url: str | None = Field(None, repr=False)  # unset: the embedded broker in data_dir
    log_level: LogLevel = "INFO"
    log_format: Literal["text", "json"] = "text"
    alive_file: Path | None = None  # a coordinator or worker touches it while it works, for health checks

    # The API
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    allow_no_key: bool = False
    allowed_hosts: CommaSeparated = ()
    share_tokenizer: bool = True
    trust_remote_code: bool = False  # for a tokenizer's own code, in the API and in dry runs
    refused_rows_in_output: bool = False
    call_timeout_seconds: PositiveFloat = 600

    # Limits
    max_file_bytes: PositiveInt = 20 * GIB
    max_rows: PositiveInt = 10_000_000
    max_line_bytes: PositiveInt = 16 * MIB
    max_result_bytes: int = Field(256 * MIB, gt=0, le=512 * MIB)  # neither database takes a value of 1 GB
    max_json_depth: PositiveInt = 64
    max_n: PositiveInt = 256
    max_records: PositiveInt = 16_384
    max_inline_rows: PositiveInt = 50_000
    max_request_bytes: PositiveInt = 64 * MIB
    max_queued_rows: PositiveInt = 50_000_000
    max_calls_in_flight: PositiveInt = 512

    # Running jobs
    lease_seconds: PositiveFloat = 30
    hang_seconds: PositiveFloat = 600
    sweep_seconds: PositiveFloat = 1
    shard_rows: PositiveInt = 64
    held_bytes: PositiveInt = 48 * MIB  # of rows, in one worker
    retention_days: PositiveFloat | None = None  # unset: keep jobs and files until they are deleted

    # Models on demand
    turn_seconds: PositiveFloat | None = None  # unset: 300, or ten times the model's load
    unload_seconds: PositiveFloat = 300
    load_timeout_seconds: PositiveFloat = 3600

    # Buckets and shared folders
    storage_roots: Annotated[CommaSeparated, AfterValidator(_check_roots)] = ()
    part_bytes: int = Field(128 * MIB, gt=0, le=2 * GIB)  # S3 moves an object of up to 5 GB

    # Images
    max_images: PositiveInt = 32  # in one request
    max_image_pixels: int = Field(2**26, gt=0, le=2**27)  # Pillow refuses not many more
    held_image_bytes: PositiveInt = 256 * MIB  # of prepared images, in one worker's engine
    image_hosts: CommaSeparated = ()
    image_timeout_seconds: PositiveFloat = 10

    # Webhooks
    webhook_allow: CommaSeparated = ()
    webhook_secret: SigningSecret | None = Field(None, repr=False)
    webhook_timeout_seconds: PositiveFloat = 15
    webhook_retry_seconds: PositiveFloat = 5

    # Clients
    url: str = "http://127.0.0.1:8000"
    api_key: str | None = Field(None, repr=False)

    def sqlite_url(self, name: str) -> str:
        """The URL of one of the embedded stack's databases. Creates the data folder, for its user alone."""
        folder = self.data_dir.expanduser().resolve()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return f"sqlite:///{folder / name}"
