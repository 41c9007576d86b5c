"""A row as it is stored: one line of JSON, whatever file it came from. `parsing.py` says what it means."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Row:
    index: int  # place among the rows, from 0: of its source while that is planned, and then of its job
    line: int  # place in the file, from 1; blank lines count. 0 for a single request
    data: bytes  # one line that should be a JSON object
