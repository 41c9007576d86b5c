"""Reads the memo that a job was given."""

import sqlite3
from collections.abc import Iterator

from pydantic import ValidationError

from ..formats.errors import FileError
from ..formats.reading import read_rows
from ..rows.memos import Heading, key_in, key_of
from ..rows.parsing import ParsedRow
from ..settings import Settings
from ..store import files
from ..store.database import Database


def heading_of(settings: Settings, database: Database, file_id: str) -> Heading:
    try:
        return Heading.model_validate_json(next(_lines(settings, database, file_id)))
    except ValidationError:
        raise _unreadable("its first line is not a memo's") from None


class Memo:
    """Its answers wait in a temporary file, so memory stays flat."""

    def __init__(self, settings: Settings, database: Database, file_id: str) -> None:
        self._file = sqlite3.connect("")
        self._file.execute("CREATE TABLE answers (key PRIMARY KEY, line)")
        keyed = ((key_in(line), line) for line in _lines(settings, database, file_id))
        try:
            self._file.executemany("INSERT OR IGNORE INTO answers VALUES (?, ?)", keyed)
        except BaseException:
            self.close()
            raise

    def answer_to(self, row: ParsedRow, seed: int) -> bytes | None:
        found = self._file.execute("SELECT line FROM answers WHERE key = ?", [key_of(row, seed)]).fetchone()
        return bytes(found[0]) if found else None

    def close(self) -> None:
        self._file.close()


def _lines(settings: Settings, database: Database, file_id: str) -> Iterator[bytes]:
    room = {"max_line_bytes": 2 * settings.max_result_bytes, "max_rows": settings.max_rows + 1}
    try:
        for row in read_rows(files.read_chunks(database, file_id), settings.model_copy(update=room)):
            yield row.data
    except FileError as error:
        raise _unreadable(error.message) from None


def _unreadable(cause: str) -> FileError:
    return FileError(f"the memo of the earlier answers cannot be read: {cause}", "invalid_memo")
