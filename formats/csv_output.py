"""A table as CSV, which is safe to open in a spreadsheet unless it is for programs."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from ..protocol.exports import FORMULA_STARTS, CsvReader
from ..protocol.strict_json import json_text
from .streams import BLOCK_BYTES
from .tables import Table

_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?")


def csv_chunks(table: Table, csv_for: CsvReader | None = None) -> Iterator[bytes]:
    text = io.StringIO()
    if csv_for == "spreadsheets":
        text.write("\ufeff")  # without it, Excel reads UTF-8 as the machine's own code page
    writer, cell = csv.writer(text), _exact_cell if csv_for == "programs" else _guarded_cell
    writer.writerow(map(cell, table.header))
    for row in chain.from_iterable(table.batches):
        writer.writerow(map(cell, row))
        if text.tell() >= BLOCK_BYTES:
            yield text.getvalue().encode(errors="backslashreplace")
            text.seek(0)
            text.truncate()
    yield text.getvalue().encode(errors="backslashreplace")


def _guarded_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run it. The apostrophe is how spreadsheets themselves mark a cell as text.
        runs = value.startswith(FORMULA_STARTS) and not _NUMBER.fullmatch(value)
        return f"'{value}" if runs else value
    return _exact_cell(value)


def _exact_cell(value: Any) -> Any:
    if value is None or isinstance(value, str) or type(value) in (int, float):
        return value
    return json_text(value.tolist() if isinstance(value, np.ndarray) else value)
