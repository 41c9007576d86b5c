"""A table's columns, gathered while its rows pass by, so that a writer need not read them first."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from .shapes import Shape, join, merge

MAX_COLUMNS = 2000


@dataclass(slots=True)
class Survey:
    columns: dict[str, Shape] = field(default_factory=dict)  # in the order of their first rows
    complete: set[str] | None = None  # those that every row has; None before the first row

    @property
    def too_wide(self) -> bool:
        return len(self.columns) > MAX_COLUMNS

    def add(self, row: Mapping[str, Any]) -> None:
        columns = self.columns
        for name, value in row.items():
            if name in columns or not self.too_wide:
                columns[name] = merge(columns.get(name), value)
        if self.complete is None:
            self.complete = columns.keys() & row.keys()
        elif not row.keys() >= self.complete:
            self.complete &= row.keys()

    def extend(self, later: Self) -> None:
        for name, shape in later.columns.items():
            if name in self.columns or not self.too_wide:
                self.columns[name] = join(self.columns.get(name), shape)
        if later.complete is not None:
            self.complete = later.complete & (later.complete if self.complete is None else self.complete)

    def dump(self) -> dict[str, Any]:
        return {"columns": self.columns, "complete": None if self.complete is None else sorted(self.complete)}

    @classmethod
    def load(cls, stored: Mapping[str, Any] | None) -> Self:
        if stored is None:
            return cls()
        return cls(stored["columns"], None if stored["complete"] is None else set(stored["complete"]))
