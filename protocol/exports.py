"""The query of /v1/jobs/{id}/export. Each field is also a keyword in Python and a flag of the commands."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from .bodies.fields import Name

ExportFormat = Literal["jsonl", "csv", "parquet"]
ExportShape = Literal["results", "columns", "messages"]
CsvReader = Literal["spreadsheets", "programs"]
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # a CSV export puts an apostrophe before such a cell


class OutputOptions(BaseModel):
    """A job has them, and an export's own come first."""

    shape: ExportShape | None = Field(
        default=None,
        description="columns: a flat line for each row. messages: conversations, for fine-tuning.",
    )
    output_column: Name | None = Field(default=None, description="The name of the answer's column.")
    keep: list[str] | None = Field(
        default=None, max_length=2000, description="Which of the input's columns come back. Unset: all."
    )


class ExportQuery(OutputOptions):
    model_config = ConfigDict(frozen=True)

    format: ExportFormat | None = Field(
        default=None, description="Unset: by the output's name, or else jsonl."
    )
    csv_for: CsvReader | None = Field(
        default=None,
        description="spreadsheets: CSV with a byte order mark for Excel. programs: with no formula guarded.",
    )
    pairs: bool = Field(default=False, description="A best-of-n job as `prompt`, `chosen`, `rejected`.")
    merged: bool = Field(default=False, description="With the results of the job's retries, and of theirs.")
