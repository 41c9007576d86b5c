"""Result lines flattened to a table with one line for each answer."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..protocol.errors import RequestError
from ..protocol.strict_json import load_own
from ..rows.answers import answers_in
from ..rows.spec import JobSpec
from .shapes import Shape, merge

MAX_COLUMNS = 2000

Lines = Callable[[], Iterable[bytes]]  # a table reads them twice: for its columns, then for its cells

_COLUMNS_KEY = ',"columns":'
_decode_at = json.JSONDecoder().raw_decode


# The columns that an export has only if its job made them, and what a line has in it if it may fill one.
_EXTRAS = {
    "logprobs": (b'"logprobs":{', b'"logprobs":[{'),
    "reasoning": (b'"reasoning_content"', b'"reasoning_text"'),
    "truncated_tokens": (b'"truncated_tokens"',),
    "tool_calls": (b'"tool_calls":', b'"function_call"'),
}


@dataclass(frozen=True, slots=True)
class Table:
    columns: dict[str, Shape]  # the user's, under their own names
    complete: set[str]  # those of them that every row has
    added: tuple[str, ...]  # ours, which follow
    rows: Iterator[list[Any]]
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
            *(renamed(name, "input.") if name in clashes - _EXTRAS.keys() else name for name in self.columns),
            *(renamed(name, "output.") if name in clashes & _EXTRAS.keys() else name for name in self.added),
        ]


def table_of_results(lines: Lines, spec: JobSpec, labels: int) -> Table:
    made: set[str] = set()

    def surveyed() -> Iterator[dict[str, Any]]:
        for line in lines():
            made.update(_extras_in(line, _EXTRAS.keys() - made))
            yield _columns_of(line)

    columns, complete = _find_columns(surveyed())
    outputs = {
        "generation": ("output", "finish_reason"),
        "best_of_n": ("output", "finish_reason", "score"),
        "embedding": ("embedding",),
        "reward": ("score", "logits") if labels > 1 else ("score",),
    }[spec.kind] + tuple(name for name in _EXTRAS if name in made)

    def rows() -> Iterator[list[Any]]:
        for line in lines():
            result = load_own(line)
            cells = [*map(result["columns"].get, columns), result["index"], result["custom_id"]]
            if error := _error_of(result):
                yield [*cells, None, error["message"], *[None] * len(outputs)]
                continue
            for place, answer in enumerate(answers_in(result["response"]["body"])):
                yield [*cells, answer.get("choice", place), None, *map(answer.get, outputs)]

    added = ("index", "custom_id", "choice", "error", *outputs)
    return Table(columns, complete, added, rows(), spec.column_types)


def table_of_objects(lines: Lines) -> Table:
    columns, complete = _find_columns(map(load_own, lines()))
    return Table(columns, complete, (), ([*map(load_own(line).get, columns)] for line in lines()))


def _error_of(result: dict[str, Any]) -> Any:
    return result["error"] or result["response"]["body"].get("error")


def _extras_in(line: bytes, names: Iterable[str]) -> list[str]:
    """Most lines have none of the marks, and are not parsed."""
    likely = [name for name in names for mark in _EXTRAS[name] if mark in line]
    if not likely or _error_of(result := load_own(line)):
        return []
    answers = answers_in(result["response"]["body"])
    return [name for name in likely if any(answer.get(name) is not None for answer in answers)]


def _columns_of(line: bytes) -> Any:
    """Reads no further than the columns. Only strings come before them, and a string has no bare quote."""
    text = line.decode()
    return _decode_at(text, text.index(_COLUMNS_KEY) + len(_COLUMNS_KEY))[0]


def _find_columns(rows: Iterable[dict[str, Any]]) -> tuple[dict[str, Shape], set[str]]:
    columns: dict[str, Shape] = {}
    complete: set[str] | None = None
    for row in rows:
        for name, value in row.items():
            columns[name] = merge(columns.get(name), value)
        complete = set(row) if complete is None else complete.intersection(row)
        if len(columns) > MAX_COLUMNS:
            raise RequestError(
                f"the rows have more than {MAX_COLUMNS:,} columns; export JSONL", param="format"
            )
    return columns, complete or set()
