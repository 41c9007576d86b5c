"""The operation of a row that is a request itself."""

from collections.abc import Sequence

from ..translation import Reply
from .cells import Cells
from .records import Ask, Operation, Records


class Request(Operation[None]):
    """Sends it, and keeps the reply."""

    endpoint = "/v1/chat/completions"  # or whichever the row has

    def ask(self, row: Cells, records: Records) -> list[Ask]:
        return [Ask(row.parsed.endpoint, row.parsed.body)]

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        [reply] = replies
        return [{"reply": reply.body, "vectors": reply.vectors}]
