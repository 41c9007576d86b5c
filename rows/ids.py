"""The ids that a user's own column gives to rows."""

import hashlib
import sqlite3
from collections.abc import Mapping
from typing import Any

from ..protocol.errors import RequestError, printable
from ..protocol.limits import Limits
from .lines import Row
from .values import Storage, read_object

_EXACT_FLOATS = 2**53
_SHOWN_COLUMNS = 10


def id_in(fields: Mapping[str, Any], column: str) -> str:
    """As text, so that 7 is one id in JSONL, Parquet and CSV, and as the 7.0 that pandas may make of it."""
    match value := fields.get(column):
        case bool() | list() | dict():
            problem = "is neither a text nor a number"
        case str() if value.strip():
            return value
        case int():
            return str(value)
        case float():
            return str(int(value)) if value.is_integer() and abs(value) < _EXACT_FLOATS else repr(value)
        case _ if column in fields:
            problem = "is empty"
        case _:
            problem = f"is missing; the row has {', '.join(map(repr, list(fields)[:_SHOWN_COLUMNS])):.300}"
    message = f"`id_column` needs an id in every row, but {column!r} {problem}"
    raise RequestError(message, code="invalid_id", param="id_column")


class IdCheck:
    """Remembers in a temporary file, so memory stays flat."""

    def __init__(self, column: str, limits: Limits) -> None:
        self._column = column
        self._limits = limits
        self._names: dict[str | None, int] = {}
        self._file = sqlite3.connect("")
        self._file.execute("CREATE TABLE ids (digest PRIMARY KEY, file, line) WITHOUT ROWID")

    def add(self, row: Row, storage: Mapping[str, Storage] | None = None, name: str | None = None) -> None:
        """Raises RequestError, naming the row's place, unless it has an id that no earlier row had."""
        try:
            own = id_in(read_object(row, storage, self._limits)[0], self._column)
        except RequestError as error:
            cause = "" if error.code == "invalid_id" else "its id cannot be read: "
            raise _refusal(f"{_place(name, row.line)}: {cause}{error.message}", "invalid_id") from None
        digest = hashlib.sha256(own.encode(errors="surrogatepass")).digest()[:16]
        number = self._names.setdefault(name, len(self._names))
        try:
            self._file.execute("INSERT INTO ids VALUES (?, ?, ?)", (digest, number, row.line))
        except sqlite3.IntegrityError:
            file, line = self._file.execute("SELECT file, line FROM ids WHERE digest=?", [digest]).fetchone()
            first, second = _place([*self._names][file], line), _place(name, row.line)
            message = f"{first} and {second} both have {own!r:.200} in {self._column!r}, but ids must differ"
            raise _refusal(message, "duplicate_id") from None

    def close(self) -> None:
        self._file.close()


def _place(name: str | None, line: int) -> str:
    return f"line {line} of {name}" if name else f"line {line}"


def _refusal(message: str, code: str) -> RequestError:
    return RequestError(printable(message), code=code, param="id_column")
