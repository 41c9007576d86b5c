"""What a writer of a flat file is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from .column_names import side_by_side
from .shapes import Shape

# The columns that an export has only if its job made them.
EXTRAS = ("logprobs", "reasoning", "truncated_tokens", "tool_calls")


class Added(NamedTuple):
    """One of our columns."""

    name: str
    holds: str | None  # such as "score", which settles its type; None if `shape` does
    gives_way: bool = False  # to a column of the user's with the same name
    listed: bool = False  # a cell has an item for each of the row's answers
    shape: Shape = None


@dataclass(frozen=True, slots=True)
class Table:
    columns: dict[str, Shape]  # the user's, under their own names
    complete: set[str]  # those of them that every row has
    added: tuple[Added, ...]  # ours, which follow
    batches: Iterator[list[list[Any]]]  # of lines, each batch small enough to hold
    column_types: str | None = None  # a Parquet or Arrow input's schema
    numbered: bool = False  # see `side_by_side`

    @property
    def header(self) -> list[str]:
        ours = [(column.name, column.gives_way) for column in self.added]
        return side_by_side(list(self.columns), ours, numbered=self.numbered)
