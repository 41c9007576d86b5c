"""A page of a job's table. Its cells are shortened here, so a page is small whatever its rows hold."""

from collections.abc import Mapping, Sequence
from itertools import filterfalse, islice
from typing import Any

from ...exports.reading import Results
from ...rows.spec import JobSpec
from ...store import browsing
from ...store.browsing import Narrowing, Sized
from .readings import Reading, marked_readings
from .values import cell_of
from .whole_rows import PROMPT_FIELDS

MAX_COLUMNS = 30  # of the user's, and as many of ours
MAX_ANSWERS = 4
_UNSHOWN = ("finish_reason", "reasoning", "logprobs", "truncated_tokens")  # the whole row has them


def page_of(results: Results, only: Narrowing, start: int, limit: int, back: bool) -> dict[str, Any]:
    """`limit` rows from `start` on, or up to it. Past the last row comes the last page."""
    sizes, earlier, later = _window(results, only, start, limit, back)
    rows: list[dict[str, Any]] = []
    for reading, marks in marked_readings(results, sizes):
        answers = [
            {"title": title, "won": won, "cells": _answer_cells(results.job.spec, answer)}
            for answer, (title, won) in _shown(list(zip(reading.answers, reading.titles(), strict=True)))
        ]
        rows.append(reading.heading(marks) | {"cells": _own_cells(results, reading), "answers": answers})
    every = [answer for row in rows for answer in row["answers"]]
    (columns, more_columns), (outputs, more_outputs) = _aligned(rows), _aligned(every)
    return {
        "columns": columns,
        "outputs": outputs,
        "more_columns": more_columns or more_outputs,
        "rows": rows,
        "earlier": earlier,
        "later": later,
    }


def _window(
    results: Results, only: Narrowing, start: int, limit: int, back: bool
) -> tuple[list[Sized], bool, bool]:
    """The page, and whether there are rows before it and after it."""

    def walk(start: int, count: int, back: bool) -> list[Sized]:
        return browsing.walk(results.database, results.job, only, start, count, back) if start >= 0 else []

    if not back and (ahead := walk(start, limit + 1, False)):
        return ahead[:limit], bool(walk(start - 1, 1, True)), len(ahead) > limit
    if len(behind := walk(start, limit + 1, True)) > limit:
        return behind[:limit][::-1], True, back and bool(walk(behind[0][0] + 1, 1, False))
    first = walk(0, limit + 1, False)
    return first[:limit], False, len(first) > limit


def _shown(answers: list[Any]) -> list[Any]:
    """Of many, the first ones and the last, which in a ranking is the worst."""
    return answers if len(answers) <= MAX_ANSWERS else [*answers[: MAX_ANSWERS - 1], answers[-1]]


def _own_cells(results: Results, reading: Reading) -> dict[str, str | None]:
    """An envelope's prompt is in no column, so it gets one."""
    columns, entry = reading.columns, reading.entry
    if entry.result.columns is not None and entry.job.spec.kind != "stages":
        body = results.parsed(entry).body
        if not columns.keys() & PROMPT_FIELDS and b'"body"' in (entry.row.data if entry.row else b""):
            columns = columns | {name: body[name] for name in PROMPT_FIELDS if name in body}
    return {name: cell_of(value) for name, value in islice(columns.items(), MAX_COLUMNS + 1)}


def _answer_cells(spec: JobSpec, answer: Mapping[str, Any]) -> dict[str, str | float | None]:
    """A field or a stage's output that is only called like one of `_UNSHOWN` stays."""

    def is_unshown(name: str) -> bool:
        if spec.kind == "stages":
            return any(
                name != (rest := name.removesuffix(f"_{each}")) and rest in answer for each in _UNSHOWN
            )
        return name in _UNSHOWN and name not in (spec.schema or {}).get("properties", ())

    shown = islice(filterfalse(is_unshown, answer), MAX_COLUMNS + 1)
    return {name: answer[name] if type(answer[name]) is float else cell_of(answer[name]) for name in shown}


def _aligned(holders: Sequence[dict[str, Any]]) -> tuple[list[str], bool]:
    """Makes each one's `cells` a list. Returns their names, and whether some were left out."""
    names = [*dict.fromkeys(name for holder in holders for name in holder["cells"])]
    for holder in holders:
        holder["cells"] = [*map(holder["cells"].get, names[:MAX_COLUMNS])]
    return names[:MAX_COLUMNS], len(names) > MAX_COLUMNS
