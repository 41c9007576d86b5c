"""The query of /v1/jobs/{id}/export. Each field is also a keyword in Python and a flag of the commands."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

ExportFormat = Literal["jsonl", "csv", "parquet"]


class ExportQuery(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: ExportFormat | None = Field(None, description="Unset: by the output's name, or else jsonl.")
    pairs: bool = Field(False, description="A best-of-n job as `prompt`, `chosen`, `rejected`.")
