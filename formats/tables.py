"""What a writer of a flat file is given."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .shapes import Shape

# The columns that an export has only if its job made them.
EXTRAS = ("logprobs", "reasoning", "truncated_tokens", "tool_calls")


@dataclass(frozen=True, slots=True)
class Table:
    columns: dict[str, Shape]  # the user's, under their own names
    complete: set[str]  # those of them that every row has
    added: tuple[str, ...]  # ours, which follow
    batches: Iterator[list[list[Any]]]  # of lines, each batch small enough to hold
    column_types: str | None = None  # a Parquet or Arrow input's schema

    @property
    def header(self) -> list[str]:
        """A column that every export has keeps its name. One that only some have gives way to the user's."""
        taken = {*self.columns, *self.added}

        def renamed(name: str, prefix: str) -> str:
            while name in taken:
                name = prefix + name
            return name

        clashes = self.columns.keys() & self.added
        return [
            *(renamed(name, "input.") if name in clashes - {*EXTRAS} else name for name in self.columns),
            *(renamed(name, "output.") if name in clashes & {*EXTRAS} else name for name in self.added),
        ]
