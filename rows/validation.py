"""Finds what fails a batch before it starts: malformed lines, and a `custom_id` used twice."""

import sqlite3
from collections.abc import Iterable
from contextlib import closing

from ..protocol.errors import LineError
from ..protocol.strict_json import dumps
from .parsing import ParsedRow

MAX_LISTED_ERRORS = 1000


class BatchCheck:
    """Give it every row in order, then read `errors()`. Ids go to a temporary file, so memory stays flat."""

    def __init__(self) -> None:
        self._ids = sqlite3.connect("")
        self._ids.execute("CREATE TABLE ids (custom_id BLOB, line INTEGER)")
        self._errors: list[LineError] = []
        self._count = 0

    def add(self, row: ParsedRow) -> None:
        if row.error is not None:
            self._note(
                LineError(row.error.code, f"line {row.line}: {row.error.message}", row.line, row.error.param)
            )
        if row.custom_id is not None:
            self._ids.execute("INSERT INTO ids VALUES (?, ?)", (dumps(row.custom_id), row.line))

    def errors(self) -> list[LineError]:
        with closing(self._ids):
            self._note_repeats(self._ids.execute("SELECT * FROM ids ORDER BY custom_id, line"))
        errors = sorted(self._errors, key=lambda error: error.line or 0)
        if unlisted := self._count - len(errors):
            errors.append(LineError("too_many_errors", f"{unlisted:,} more errors are not listed"))
        return errors

    def _note_repeats(self, ids: Iterable[tuple[bytes, int]]) -> None:
        previous, first_line = None, 0
        for custom_id, line in ids:
            if custom_id == previous:
                message = (
                    f"line {line}: the custom_id {custom_id.decode():.200} is already on line {first_line}"
                )
                self._note(LineError("duplicate_custom_id", message, line, "custom_id"))
            else:
                previous, first_line = custom_id, line

    def _note(self, error: LineError) -> None:
        self._count += 1
        if self._count <= MAX_LISTED_ERRORS:
            self._errors.append(error)
