"""The requests of /v1/jobs and /v1/batches. A job and a batch are one thing, made in two ways."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from .bodies import Endpoint, full_path
from .bodies.decisions import MAX_OPTIONS, Questions
from .bodies.fields import Fields, Name, Params
from .exports import OutputOptions
from .files import MAX_LIFETIME_SECONDS, ExpiresAfter
from .stages import Overlap, Stages, Tokens
from .states import Status

JobKind = Literal["generation", "embedding", "reward", "best_of_n", "stages"]

FILE_OPTIONS = ("column_names", "skip_lines", "sheet")
MAX_FILES = 10_000
MAX_PRIORITY = 1_000_000
MAX_SKIPPED_LINES = 1_000_000
MAX_TRIAL_ROWS = 100_000
_WINDOW = "^([0-9]{1,9})([smhd])$"
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def window_seconds(window: str) -> int:
    match = re.fullmatch(_WINDOW, window)
    seconds = int(match[1]) * _UNIT_SECONDS[match[2]] if match else 0
    if not 0 < seconds <= MAX_LIFETIME_SECONDS:
        raise ValueError("write a number and a unit, such as 90s, 30m, 24h or 7d, up to ten years")
    return seconds


def _check_window(window: str) -> str:
    window_seconds(window)
    return window


def _check_distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("each column needs a name of its own")
    return names


ColumnNames = Annotated[list[Name], Field(min_length=1, max_length=2000), AfterValidator(_check_distinct)]
Labels = Annotated[list[Name], Field(min_length=2, max_length=MAX_OPTIONS), AfterValidator(_check_distinct)]
TrialRows = Annotated[int, Field(ge=1, le=MAX_TRIAL_ROWS)]
Window = Annotated[str, AfterValidator(_check_window), Field(json_schema_extra={"pattern": _WINDOW})]
AnyPath = Annotated[Endpoint, BeforeValidator(lambda url: full_path(url) if isinstance(url, str) else url)]
Title = Annotated[str, Field(min_length=1, max_length=512)]
Url = Annotated[str, Field(min_length=1, max_length=2000)]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]


class Submission(Fields):
    """What both ways of making a job take."""

    webhook_url: Url | None = Field(None, description="Gets a signed event when the job ends.")
    priority: int = Field(
        0, ge=-MAX_PRIORITY, le=MAX_PRIORITY, description="Higher runs before your other jobs."
    )
    completion_window: Window | None = Field(None, description="The job expires this long after it is made.")
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class BatchRequest(Submission):
    input_file_id: str
    endpoint: AnyPath


_INPUT = ("input_column", "template")
_OF_A_STAGE = ("template", "system", "system_template", "schema", "questions")
# Any other option describes one request, which a job of stages does not have.
_WITH_STAGES = frozenset(
    {"stages", "params", "name", "id_column", "memo_file_id", "limit", "sample", "dry_run", "output_url"}
    | {"image_column"}
    | {"inputs", "input_file_id", "input_file_ids", "input_url", *FILE_OPTIONS}
    | {*Submission.model_fields, *OutputOptions.model_fields}
)


class JobRequest(OutputOptions, Submission):
    kind: JobKind | None = Field(None, description="Unset: the model's kind.")
    model: str | None = Field(None, description="The model that answers the rows.")
    stages: Stages | None = Field(None, description="In place of `model`: what each row goes through.")
    chunk: Tokens | None = Field(None, description="Embed each text in chunks of at most so many tokens.")
    overlap: Overlap | None = Field(None, description="The tokens that a chunk shares with the one before.")
    pool: bool | None = Field(None, description="Give one vector for each text: the mean of its chunks'.")
    name: Title | None = Field(None, description="The job's title, which is kept as `metadata.name`.")
    inputs: list[Any] | None = Field(None, min_length=1, description="Envelopes or bare data set rows.")
    input_file_id: str | None = None
    input_file_ids: list[str] | None = Field(
        None, min_length=1, max_length=MAX_FILES, description="Several files as one input, in this order."
    )
    input_url: Url | None = Field(
        None, description="A file, folder or glob that the service reads by itself."
    )
    output_url: Url | None = Field(None, description="A folder that the service writes Parquet parts to.")
    params: Params = Field({}, description="The endpoint's own fields, for every row.")
    endpoint: AnyPath | None = Field(None, description="The rows' route. /v1/completions sends raw prompts.")
    input_column: str | None = Field(None, description="The one column to read. Unset: by the row's layout.")
    template: str | None = Field(None, description="A prompt over columns, such as `Translate: {text}`.")
    image_column: Name | None = Field(
        None, description="The column of each row's images: bytes, URLs, or paths that the client reads."
    )
    system: str | None = Field(None, description="A system message for rows that have none.")
    system_template: str | None = Field(None, description="The same, with columns filled in.")
    schema: Params | None = Field(  # type: ignore[assignment]
        None, description="A JSON schema that answers are held to. Each of its fields gets a typed column."
    )
    questions: Questions | None = Field(
        None, description="Typed questions to ask of every row. Each gets a column, with probabilities."
    )
    labels: Labels | None = Field(
        None, description="Options to choose among for every row. Gives `label`, and `p_NAME` for each."
    )
    response_columns: list[str] | None = Field(
        None, max_length=1000, description="The answers that a reward job scores. Empty: the input alone."
    )
    drop_last_answer: bool | None = Field(
        None, description="Whether a conversation that ends with an answer loses it. Unset: by its layout."
    )
    column_names: ColumnNames | None = Field(None, description="For a CSV or xlsx file that has no header.")
    skip_lines: int | None = Field(
        None, ge=0, le=MAX_SKIPPED_LINES, description="Of a CSV or xlsx file, such as a title."
    )
    sheet: Name | None = Field(None, description="Of an xlsx file. Unset: the first that shows anything.")
    id_column: Name | None = Field(
        None, description="A column of ids, which must differ. A row's seed then comes from its id."
    )
    memo_file_id: str | None = Field(
        None, description="An earlier job's memo, uploaded. The rows that it answers do not run again."
    )
    limit: TrialRows | None = Field(None, description="A trial on the first N rows, with an estimate.")
    sample: TrialRows | None = Field(None, description="A trial on N random rows, with a better estimate.")
    dry_run: bool = Field(False, description="Check the rows and count their tokens, but run nothing.")

    @model_validator(mode="before")
    @classmethod
    def _keep_name(cls, fields: Any) -> Any:
        match fields:
            case {"name": str(name)} if isinstance(metadata := fields.get("metadata") or {}, dict):
                return fields | {"metadata": metadata | {"name": name}}
        return fields

    @model_validator(mode="after")
    def _says_what_runs(self) -> Self:
        if (self.model is None) == (self.stages is None):
            raise ValueError("give either `model` or `stages`")
        if self.chunk is None and (self.overlap is not None or self.pool):
            raise ValueError("`overlap` and `pool` need `chunk`")
        if self.chunk is not None and self.image_column is not None:
            raise ValueError("`image_column` does not go with `chunk`")
        if self.chunk is not None and (self.overlap or 0) >= self.chunk:
            raise ValueError("`overlap` must be less than `chunk`")
        if not (self.stages or self.chunk):
            if self.kind == "stages":
                raise ValueError("a job of the kind stages needs `stages`")
            return self
        own = "stages" if self.stages else "chunk"
        taken = _WITH_STAGES | ({"model", "chunk", "overlap", "pool", *_INPUT} if not self.stages else set())
        for name, value in self:
            fits = name == "kind" and value in ("stages", "stages" if self.stages else "embedding")
            if name not in taken and not fits and value != type(self).model_fields[name].default:
                raise ValueError(
                    f"`{name}` does not go with `{own}`" + ": give it to a stage" * (name in _OF_A_STAGE)
                )
        return self

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if [self.inputs, self.input_file_id, self.input_file_ids, self.input_url].count(None) != 3:
            raise ValueError(
                'give either "inputs" or "input_file_id", or else "input_file_ids" or "input_url"'
            )
        if self.input_file_ids and len(set(self.input_file_ids)) < len(self.input_file_ids):
            raise ValueError('"input_file_ids" names a file twice')
        if self.input_column is not None and self.template is not None:
            raise ValueError('give "input_column" or "template", not both')
        if self.system is not None and self.system_template is not None:
            raise ValueError('give "system" or "system_template", not both')
        if self.questions and self.labels:
            raise ValueError("give `questions` or `labels`, not both")
        if self.limit and self.sample:
            raise ValueError("give `limit` or `sample`, not both")
        if self.memo_file_id is not None and (self.id_column is None or self.limit or self.sample):
            raise ValueError("`memo_file_id` needs `id_column`, and is not for a trial")
        if self.inputs and (
            used := [name for name in (*FILE_OPTIONS, "memo_file_id") if getattr(self, name)]
        ):
            raise ValueError(f'"{used[0]}" is for a file, and not for "inputs"')
        return self


class RetryRequest(Fields):
    """What a retry does otherwise than its job."""

    params: Params = Field(default={}, description="Over the job's own. A null unsets one.")
    input_column: str | None = Field(default=None, description="In place of the job's column or template.")
    template: str | None = Field(default=None, description="In place of the job's template or column.")
    stages: Stages | None = Field(default=None, description="In place of the job's, with the same columns.")

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if self.input_column is not None and self.template is not None:
            raise ValueError('give "input_column" or "template", not both')
        return self


class JobFilter(BaseModel):
    search: str | None = Field(
        None, description="A part of the job's id, name or other metadata, in any case."
    )
    status: Status | None = Field(None, description="Only jobs that have this status, such as completed.")
    model: str | None = Field(None, description="Only this model's jobs.")
