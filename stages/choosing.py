"""`keep`, `best` and `vote`: the operations that choose among a row's records."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..protocol.stages import BestStage, KeepStage, VoteStage
from ..translation import Reply
from .cells import Cells, Record, as_boolean, as_number, is_null
from .columns import NUMBER, NUMBERS, PRINTABLE, TEXTS, Columns, ColumnType
from .records import Operation, Records

_COMPARABLE: dict[type, tuple[ColumnType, ...]] = {
    str: TEXTS,
    int: NUMBERS,
    float: NUMBERS,
    bool: ("boolean", "match"),
}


class Keep(Operation[KeepStage]):
    drops = True

    def declare(self, columns: Columns) -> None:
        stage = self.stage
        self._bounded = stage.at_least is not None or stage.at_most is not None
        columns.read(stage.column, "column", NUMBERS if self._bounded else PRINTABLE)
        self._choices = []
        for field, values in (("equals", [stage.equals]), ("one_of", stage.one_of)):
            if values and (field, values) != ("equals", [None]):
                self._choices.append({(type(value) is bool, value) for value in values})
                kinds = [_COMPARABLE[type(value)] for value in values if value is not None]
                columns.read(stage.column, field, tuple(dict.fromkeys(sum(kinds, ()))) or PRINTABLE)

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        return [record for record in records if self._passes(row, record)]

    def _passes(self, row: Cells, record: Record) -> bool:
        stage = self.stage
        value = row.value(record, stage.column)
        if stage.is_null not in (None, is_null(value)):
            return False
        if any(choices.isdisjoint(_readings(value)) for choices in self._choices):
            return False
        if not self._bounded:
            return True
        if (number := row.number(record, stage.column, "column")) is None:
            return False
        low, high = stage.at_least, stage.at_most
        return (low is None or number >= low) and (high is None or number <= high)


def _readings(value: Any) -> list[tuple[bool, Any]]:
    """What a cell can equal, each with whether it is a boolean, since Python takes True for 1."""
    if isinstance(value, list | dict):
        return []
    spelled = [as_number(value), as_boolean(value)] if isinstance(value, str) else []
    readings = [value, *(each for each in spelled if each is not None), *[None] * is_null(value)]
    return [(type(each) is bool, each) for each in readings]


class Best(Operation[BestStage]):
    drops = True

    def declare(self, columns: Columns) -> None:
        columns.read(self.stage.by, "by", NUMBERS)
        columns.narrow(self.stage.count)

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        """Equals keep their order, and nulls come last."""

        def rank(record: Record) -> tuple[bool, float]:
            number = row.number(record, self.stage.by, "by")
            return number is None, -(number or 0)

        return sorted(records, key=rank)[: self.stage.count]


class Vote(Operation[VoteStage]):
    drops = True

    def declare(self, columns: Columns) -> None:
        columns.read(self.stage.column, "column")
        columns.narrow(1)
        columns.add(self.stage.output, NUMBER)

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        """A null casts no vote, but counts among all. Of equals, the value that came first wins."""
        values = (row.value(record, self.stage.column) for record in records)
        votes = [_ballot(value) for value in values]
        commonest = Counter(filter(None, votes)).most_common(1)
        winner, count = commonest[0] if commonest else (None, 0)
        return [records[votes.index(winner)] | {self.stage.output: count / len(records)}]


def _ballot(value: Any) -> tuple[type, Any] | None:
    if value is None:
        return None
    return type(value), json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value
