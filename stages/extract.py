"""`extract`: adds a pattern's last match. RE2 never backtracks, so the time is linear in the text."""

from collections.abc import Sequence
from typing import Any

import re2

from ..protocol.errors import RequestError
from ..protocol.stages import ExtractStage
from ..translation import Reply
from .cells import Cells
from .columns import MATCH, TEXTS, Columns
from .records import Operation, Records

MAX_INSTRUCTIONS = 10_000  # the time for each character grows with these
MAX_GROUPS = 32


class Extract(Operation[ExtractStage]):
    def declare(self, columns: Columns) -> None:
        columns.read(self.stage.column, "column", TEXTS)
        columns.add(self.stage.output, MATCH)
        self._pattern = LastMatch(self.stage.pattern)

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        column, made = self.stage.column, []
        for record in records:
            text = None if row.value(record, column) is None else row.text(record, column, "column")
            made.append(record | {self.stage.output: None if text is None else self._pattern.in_text(text)})
        return made


class LastMatch:
    """One pass finds all the matches. A search for each could read the rest of the text every time."""

    def __init__(self, pattern: str) -> None:
        alone = _compiled(pattern)
        if alone.programsize > MAX_INSTRUCTIONS or alone.groups > MAX_GROUPS:
            message = f"`pattern` is too large: write at most {MAX_GROUPS} groups, and smaller counts"
            raise RequestError(message, param="pattern")
        self._group = 2 if alone.groups else 1
        self._repeated = _compiled(f"(?:(?s:.)*?({pattern}))+")

    def in_text(self, text: str) -> str | None:
        data = text.encode(errors="surrogatepass")
        if (found := self._repeated.match(data)) is None:
            return None
        start, end = found.span(self._group)
        if start < found.start(1):  # the group took no part in the last match
            return None
        return data[start:end].decode(errors="replace")


def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(errors="surrogatepass"), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        message = f"`pattern` is not valid ({cause}); it is RE2's syntax, with no lookaround or backreference"
        raise RequestError(message, param="pattern") from None
