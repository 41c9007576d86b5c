"""How often each of a column's few values has come, counted as results are stored."""

from collections.abc import Iterable, Mapping

MAX_COLUMNS = 64
MAX_VALUES = 64

# By column and value. A column has None once it has shown a long text, or too many values.
LabelCounts = Mapping[str, Mapping[str, int] | None]


def with_labels(before: LabelCounts, labels: Iterable[tuple[str, str | None]]) -> LabelCounts:
    """A column that finds no room never will, so each count that is kept is of every row."""
    columns = {name: None if counts is None else dict(counts) for name, counts in before.items()}
    for name, label in labels:
        if name not in columns and len(columns) < MAX_COLUMNS:
            columns[name] = {}
        if (counts := columns.get(name)) is None:
            continue
        if label is None or (label not in counts and len(counts) == MAX_VALUES):
            columns[name] = None
        else:
            counts[label] = counts.get(label, 0) + 1
    return columns
