"""Results flattened to a table with one line for each answer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..formats.surveys import MAX_COLUMNS, Survey
from ..formats.tables import Table
from ..protocol.errors import RequestError
from ..protocol.strict_json import load_own
from ..rows.answers import answers_in
from ..rows.lines import Row
from ..rows.result_lines import columns_of
from ..rows.results import RowResult

BATCH_LINES = 256
BATCH_BYTES = 2 << 20
_PACKING = 8  # about how many times larger a reply is than what is stored of it


def table_of_answers(
    results: Iterable[tuple[RowResult, Row | None]],
    survey: Survey,
    outputs: Sequence[str],
    column_types: str | None = None,
) -> Table:
    """`survey` is of the rows' own columns, and `outputs` are the answers' that follow them."""
    names = [*_checked(survey).columns]

    def lines() -> Iterator[tuple[list[Any], int]]:
        for result, row in results:
            own, reply = columns_of(result, row), result.values()
            custom_id = result.custom_id and load_own(result.custom_id)
            cells = [*map(load_own(own).get, names), result.index, custom_id]
            if result.cause is not None:
                yield [*cells, None, reply["error"]["message"], *[None] * len(outputs)], len(own)
                continue
            answers = answers_in(reply)
            size = len(own) + (_PACKING * len(result.body) + len(result.vectors or b"")) // (
                len(answers) or 1
            )
            for place, answer in enumerate(answers):
                yield [*cells, answer.get("choice", place), None, *map(answer.get, outputs)], size

    added = ("index", "custom_id", "choice", "error", *outputs)
    return Table(survey.columns, survey.complete or set(), added, _batches(lines()), column_types)


def table_of_objects(objects: Iterable[tuple[Mapping[str, Any], int]], survey: Survey) -> Table:
    """Each object comes with about its bytes."""
    names = [*_checked(survey).columns]
    lines = (([*map(cells.get, names)], size) for cells, size in objects)
    return Table(survey.columns, survey.complete or set(), (), _batches(lines))


def _checked(survey: Survey) -> Survey:
    if survey.too_wide:
        raise RequestError(f"the rows have more than {MAX_COLUMNS:,} columns; export JSONL", param="format")
    return survey


def _batches(lines: Iterable[tuple[list[Any], int]]) -> Iterator[list[list[Any]]]:
    batch: list[list[Any]] = []
    total = 0
    for line, size in lines:
        batch.append(line)
        if (total := total + size) >= BATCH_BYTES or len(batch) == BATCH_LINES:
            yield batch
            batch, total = [], 0
    yield batch
