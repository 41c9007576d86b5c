"""The operation of a plain job: send the row's own request, and keep the reply."""

from collections.abc import Sequence

from ..rows.parsing import ParsedRow
from ..translation import Reply
from .records import Applied, Ask, Operation, Records


def _ask(row: ParsedRow, records: Records) -> list[Ask]:
    return [Ask(row.endpoint, row.body)]


def _keep(row: ParsedRow, records: Records, replies: Sequence[Reply]) -> Applied:
    [reply] = replies
    return Applied([{"reply": reply.body, "vectors": reply.vectors}], reply.remarks)


REQUEST = Operation(_keep, _ask)
