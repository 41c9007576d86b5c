"""A table as CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from ..protocol.strict_json import json_text
from .streams import BLOCK_BYTES
from .tables import Table

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?")


def csv_chunks(table: Table) -> Iterator[bytes]:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, table.header))
    for row in chain.from_iterable(table.batches):
        writer.writerow(map(_csv_cell, row))
        if text.tell() >= BLOCK_BYTES:
            yield text.getvalue().encode(errors="backslashreplace")
            text.seek(0)
            text.truncate()
    yield text.getvalue().encode(errors="backslashreplace")


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run it. The apostrophe is how spreadsheets themselves mark a cell as text.
        runs = value.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(value)
        return f"'{value}" if runs else value
    if value is None or type(value) in (int, float):
        return value
    return json_text(value.tolist() if isinstance(value, np.ndarray) else value)
