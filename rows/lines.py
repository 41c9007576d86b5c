"""A row as it is stored: one line of JSON, whatever file it came from. `rows.py` says what it means."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Row:
    index: int  # place among the rows, from 0
    line: int  # place in the file, from 1; blank lines count
    data: bytes  # one line that should be a JSON object
