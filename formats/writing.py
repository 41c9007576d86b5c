"""Chooses a table's writer."""

from collections.abc import Iterator

from ..protocol.exports import CsvReader, ExportFormat
from .csv_output import csv_chunks
from .jsonl_output import jsonl_chunks, table_lines
from .tables import Table


def table_chunks(
    table: Table, file_format: ExportFormat, csv_for: CsvReader | None = None
) -> Iterator[bytes]:
    if file_format == "jsonl":
        return jsonl_chunks(table_lines(table))
    if file_format == "csv":
        return csv_chunks(table, csv_for)
    from .parquet_output import parquet_chunks  # pyarrow loads only when somebody wants it

    return parquet_chunks(table)
