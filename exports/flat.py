"""Results flattened to a table: with a line for each answer or, in the shape `columns`, for each row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..formats.column_names import superseded
from ..formats.surveys import MAX_COLUMNS, Survey
from ..formats.tables import Added, Table
from ..protocol.errors import RequestError
from ..protocol.exports import OutputOptions
from ..protocol.strict_json import load_own
from ..rows.answers import answers_in
from ..rows.lines import Row
from ..rows.result_lines import columns_of
from ..rows.results import RowResult
from ..rows.templates import list_columns
from .answer_columns import AnswerColumns
from .columns import JobColumns

BATCH_LINES = 256
BATCH_BYTES = 2 << 20
PACKING = 8  # about how many times larger a reply is than what is stored of it


def table_of_answers(
    results: Iterable[tuple[RowResult, Row | None]], columns: JobColumns, options: OutputOptions
) -> Table:
    by_row, outputs = options.shape == "columns", AnswerColumns(columns, options)
    heads = ["index", *["custom_id"] * (columns.has_envelopes or not by_row), *["choice"] * (not by_row)]
    added = (*(Added(name, name) for name in [*heads, "error"]), *outputs.added)
    # With no option, an export is as it always was, which no later job's input has to be.
    chained = options.shape != "results" and options != OutputOptions()
    stale = superseded([*columns.inputs.columns], [each.name for each in added]) if chained else set()
    kept = kept_columns(columns.inputs, options.keep, stale)
    names, blank = [*kept.columns], [None] * len(outputs.added)

    def lines() -> Iterator[tuple[list[Any], int]]:
        for result, row in results:
            own, reply = columns_of(result, row) if names else b"{}", result.values()
            cells = [*map(load_own(own).get, names), result.index]
            if "custom_id" in heads:
                cells.append(result.custom_id and load_own(result.custom_id))
            if result.cause is not None:
                yield [*cells, *[None] * (not by_row), reply["error"]["message"], *blank], len(own)
                continue
            answers, size = answers_in(reply), PACKING * len(result.body) + len(result.vectors or b"")
            if by_row:
                yield [*cells, None, *outputs.of_row(answers)], len(own) + size
                continue
            for place, answer in enumerate(answers):
                line = [*cells, answer.get("choice", place), None, *outputs.of_answer(answer)]
                yield line, len(own) + size // len(answers)

    types = None if options.keep is not None and not names else columns.column_types
    return Table(kept.columns, kept.complete or set(), added, batches(lines()), types, chained)


def table_of_objects(objects: Iterable[tuple[Mapping[str, Any], int]], survey: Survey) -> Table:
    """Each object comes with about its bytes."""
    names = [*kept_columns(survey, None).columns]
    lines = (([*map(cells.get, names)], size) for cells, size in objects)
    return Table(survey.columns, survey.complete or set(), (), batches(lines))


def kept_columns(survey: Survey, keep: Sequence[str] | None, stale: Iterable[str] = ()) -> Survey:
    """In the input's order. An item of `keep` that is no column's name may be several, with commas."""
    if keep is None:
        if survey.too_wide:
            message = f"the rows have more than {MAX_COLUMNS:,} columns; export JSONL, or name some in `keep`"
            raise RequestError(message, param="format")
        wanted = survey.columns.keys() - stale
    else:
        items = ([item] if item in survey.columns else map(str.strip, item.split(",")) for item in keep)
        wanted = {name for names in items for name in names if name}
        if survey.complete is not None and (missing := sorted(wanted - survey.columns.keys())):
            message = f"`keep` names {missing[0]!r:.100}, but the input has {list_columns(survey.columns)}"
            raise RequestError(message, code="missing_column", param="keep")
    return Survey({name: shape for name, shape in survey.columns.items() if name in wanted}, survey.complete)


def batches(lines: Iterable[tuple[list[Any], int]]) -> Iterator[list[list[Any]]]:
    batch: list[list[Any]] = []
    total = 0
    for line, size in lines:
        batch.append(line)
        if (total := total + size) >= BATCH_BYTES or len(batch) == BATCH_LINES:
            yield batch
            batch, total = [], 0
    yield batch
