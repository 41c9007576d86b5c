"""What a job does with each of its rows. Fixed before its first row runs."""

import json
import random
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any, Literal, Self

from ..engine.model_info import Kind
from ..protocol.bodies import Endpoint
from ..protocol.exports import ExportShape
from ..protocol.jobs import JobKind
from .values import Storage

FileFormat = Literal["jsonl", "csv", "tsv", "xlsx", "parquet", "arrow"]
WITH_HEADER: tuple[FileFormat, ...] = ("csv", "tsv", "xlsx")

ENDPOINTS: dict[JobKind, tuple[Endpoint, ...]] = {
    "generation": ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/systemone"),
    "embedding": ("/v1/embeddings",),
    "reward": ("/v1/rewards", "/v1/rerank", "/v1/score"),
    "best_of_n": ("/v1/chat/completions", "/v1/completions"),
}


@dataclass(frozen=True, slots=True)
class FileOptions:
    """How to read a file."""

    file_format: FileFormat = "jsonl"  # by its name; the first bytes of a binary file outrank it
    column_names: list[str] | None = None  # it has no header
    skip_lines: int = 0
    sheet: str | None = None


@dataclass(frozen=True, slots=True)
class Stage:
    """One operation on a row's records."""

    op: str
    model: str | None = None  # None: it runs in the worker of the stage before
    kind: Kind | None = None  # of that model
    param: str | None = None  # the name under which the job's `params` gave the model
    fields: dict[str, Any] = field(default_factory=dict)  # the operation's own, but for `op` and `model`


@dataclass(frozen=True, slots=True)
class JobSpec:
    kind: JobKind
    model: str  # empty for a batch whose file names none, which then fails validation
    endpoint: Endpoint  # where a row goes unless it says otherwise
    endpoint_fixed: bool = False  # the user chose it, so no row may go elsewhere
    params: dict[str, Any] = field(default_factory=dict)  # without those that name a stage's model
    input_column: str | None = None
    template: str | None = None
    system: str | None = None
    system_template: str | None = None
    image_column: str | None = None
    takes_images: bool = False  # its model does, so a data set's usual columns of them are sent unasked
    schema: dict[str, Any] | None = None
    labels: list[str] | None = None  # their question is in `params`
    response_columns: Sequence[str] | None = None
    drop_last_answer: bool | None = None
    other_models: Sequence[str] = ()  # served beside `model` when the job was made: a row for one means it
    batch: bool = False  # made through /v1/batches: a malformed line fails the whole job
    refused_rows_in_output: bool = False  # the setting as it was, so that an output file never changes
    refused_rows_as_empty: bool = False  # for a client that pairs answers with prompts by counting lines
    column_names: list[str] | None = None
    skip_lines: int = 0
    sheet: str | None = None
    shape: ExportShape | None = None  # these three are the exports' defaults
    output_column: str | None = None
    keep: list[str] | None = None
    id_column: str | None = None
    memo_file_id: str | None = None
    limit: int | None = None
    sample: int | None = None
    # The input's columns, or parts of them, that its stages read. None: the layout finds a text to split.
    reads: Sequence[str] | None = None
    # Each source sets these two for its own rows.
    file_format: FileFormat = "jsonl"
    column_storage: dict[str, Storage] | None = None  # of a Parquet or Arrow file

    @property
    def file_options(self) -> FileOptions:
        return FileOptions(self.file_format, self.column_names, self.skip_lines, self.sheet)

    @property
    def is_trial(self) -> bool:
        return bool(self.limit or self.sample)

    @property
    def needs_first_pass(self) -> bool:
        return self.is_trial or self.id_column is not None

    def chosen(self, rows: int) -> Sequence[int]:
        """The indices that run, in order, of an input of so many rows. Trials of two prompts get the same."""
        if self.sample and self.sample < rows:
            # One from each stretch, so that a sorted or joined input is sampled in its true proportions.
            draw = random.Random(self.params.get("seed", 0))
            bounds = (rows * part // self.sample for part in range(self.sample + 1))
            return [draw.randrange(*stretch) for stretch in pairwise(bounds)]
        return range(min(self.limit or rows, rows))

    def dump(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def load(cls, text: str | bytes) -> Self:
        return cls(**json.loads(text))


def format_of(filename: str) -> FileFormat:
    """Clients name JSONL files anything, so it is what every other name means."""
    formats: dict[str, FileFormat] = {"csv": "csv", "tsv": "tsv", "parquet": "parquet"}
    return formats.get(re.sub(r"\.(gz|gzip|zst|zstd)$", "", filename.lower()).rpartition(".")[2], "jsonl")
