"""A job and its results, as /v1/jobs and /v1/batches show them."""

from typing import Any, Literal

from pydantic import Field

from .bodies import Endpoint
from .errors import LineError
from .exports import ExportShape
from .jobs import JobKind
from .resources import ApiObject, Page, Resource, WholeList
from .states import Status
from .warnings import JobWarning


class RequestCounts(ApiObject):
    total: int
    completed: int
    failed: int


class InputTokensDetails(ApiObject):
    cached_tokens: int


class OutputTokensDetails(ApiObject):
    reasoning_tokens: int


class JobUsage(ApiObject):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class JobErrors(ApiObject):
    object: Literal["list"] = "list"
    data: list[LineError]


class Progress(ApiObject):
    rows_per_second: float | None
    seconds_left: float | None
    notice: str | None = Field(description="Why the job is not moving, such as a model with no live worker.")


class Provenance(ApiObject):
    model: str
    revision: str
    dtype: str
    quantize: str | None = Field(None, description="What the weights were rounded to while loading.")
    backend: str
    template_hash: str | None
    max_length: int
    defaults: dict[str, float] = Field(description="The model's own values for sampling fields left unset.")


class StageObject(ApiObject):
    op: str
    model: str | None
    fields: dict[str, Any] = Field({}, description="The stage as it runs, if the job has `stages`.")
    completed: int = Field(description="Rows that have passed this stage.")
    failed: int = Field(description="Rows that failed here.")
    records_in: int | None = Field(None, description="Of those rows. Null unless the job has `stages`.")
    records_out: int | None = None
    dropped: int | None = Field(None, description="Records that `keep`, `best` or `vote` left out.")
    usage: JobUsage
    provenance: Provenance | None = None


class Estimate(ApiObject):
    """The whole job, as a trial on some of its rows foretells it."""

    rows: int
    input_tokens: int
    output_tokens: int
    seconds: float | None = Field(description="On one worker of each model, once loaded. Null if no row ran.")
    cut_off: float = Field(description="The share of rows whose answer ended at the limit on its length.")
    failed: float = Field(description="The share of rows that failed.")


class JobObject(Resource):
    object: Literal["batch"] = "batch"
    kind: JobKind
    model: str | None
    endpoint: Endpoint
    status: Status
    request_counts: RequestCounts
    progress: Progress
    usage: JobUsage
    stages: list[StageObject] = Field([], description="What each row goes through. `usage` is their sum.")
    errors: JobErrors | None
    warnings: list[JobWarning] = Field([], description="What ran, but may not be what was meant.")
    input_file_id: str = Field(description="Empty unless the rows came from one uploaded file.")
    input_url: str | None = None
    output_url: str | None = None
    output_file_id: str | None
    error_file_id: str | None
    params: dict[str, Any]
    input_column: str | None
    template: str | None
    system: str | None
    system_template: str | None = None
    image_column: str | None = None
    schema: dict[str, Any] | None = None  # type: ignore[assignment]
    labels: list[str] | None = Field(None, description="The question that they stand for is in `params`.")
    response_columns: list[str] | None = None
    drop_last_answer: bool | None = None
    column_names: list[str] | None = None
    skip_lines: int = 0
    sheet: str | None = None
    shape: ExportShape | None = None
    output_column: str | None = None
    keep: list[str] | None = None
    id_column: str | None = None
    limit: int | None = None
    sample: int | None = None
    estimate: Estimate | None = Field(None, description="Of a trial that has completed.")
    reused: int = Field(0, description="The completed rows whose answers came from a memo.")
    seed: int
    priority: int
    dry_run: bool
    retry_of: str | None
    webhook_url: str | None
    metadata: dict[str, str] | None
    provenance: Provenance | None
    reward_provenance: Provenance | None
    completion_window: str = Field(description="`none` when the job never expires.")
    created_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    cancelling_at: int | None
    completed_at: int | None
    failed_at: int | None
    cancelled_at: int | None
    expired_at: int | None
    expires_at: int | None

    @property
    def refused(self) -> bool:
        """Its input was. A job that failed only at writing its parts has all its results."""
        return self.status is Status.FAILED and self.finalizing_at is None


class PartRange(ApiObject):
    """The indices from `start` up to, and not with, `stop`."""

    start: int
    stop: int


class DeletedJob(Resource):
    object: Literal["batch.deleted"] = "batch.deleted"
    deleted: bool = True


class RowResponse(ApiObject):
    status_code: int
    request_id: str
    body: dict[str, Any]


class ResultObject(Resource):
    """Describes the lines that `rows/result_lines.py` writes."""

    index: int
    custom_id: str | int | None
    columns: dict[str, Any]
    response: RowResponse | None
    error: dict[str, str] | None


ResultPage = Page[ResultObject]


class ErrorGroup(ApiObject):
    """Failed rows whose messages differ only in their numbers. The rest describes the first of them."""

    count: int
    index: int
    code: str | None
    message: str


class ErrorGroups(WholeList[ErrorGroup]):
    other_causes: int = Field(description="How many more there are, past the commonest that are listed.")


class ThroughputPoint(ApiObject):
    time: float
    rows: int = Field(description="How many rows had a result by then.")
