"""What an operation is. A row is a list of *records*, and each stage maps that list to a new one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..protocol.bodies import Endpoint
from ..protocol.warnings import Remark
from ..rows.parsing import ParsedRow
from ..translation import Reply

Records = Sequence[dict[str, Any]]  # JSON, wherever a stage with a model follows


class Ask(NamedTuple):
    """A request to the stage's model."""

    endpoint: Endpoint
    body: dict[str, Any]


class Applied(NamedTuple):
    records: Records
    remarks: Sequence[Remark] = ()


@dataclass(frozen=True, slots=True)
class Operation:
    """Either function raises RequestError for a row that must fail."""

    apply: Callable[[ParsedRow, Records, Sequence[Reply]], Applied]  # given a reply to each Ask
    ask: Callable[[ParsedRow, Records], Sequence[Ask]] = lambda row, records: ()
