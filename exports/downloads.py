"""A job's results as one file, which starts at once however many there are."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..formats.jsonl_output import jsonl_chunks
from ..formats.tables import Table
from ..formats.writing import table_chunks
from ..protocol.bodies.decisions import DECISIONS
from ..protocol.errors import RequestError
from ..protocol.exports import ExportFormat, ExportQuery, OutputOptions
from ..protocol.strict_json import dumps
from ..stages.questions import check_decision_output
from ..stages.recipes import RECIPES, check_output, kinds_with
from ..store.outputs import Fate
from .columns import columns_of_job
from .conversations import conversation_lines, table_of_conversations
from .flat import table_of_answers, table_of_objects
from .lines import result_lines
from .reading import Results
from .records import table_of_records


def export_chunks(
    results: Results, file_format: ExportFormat, query: ExportQuery | None = None
) -> Iterator[bytes]:
    """Refusals come before the first chunk."""
    query = query or ExportQuery()
    if file_format != "csv":
        _refuse_given(query, ["csv_for"], f"the format {file_format}")
    if file_format != "jsonl":
        return table_chunks(table_of(results, query), file_format, query.csv_for)
    options = _options(results, query)
    if query.pairs:
        return jsonl_chunks(dumps(cells) for cells, _ in _view(results, "pairs"))
    if options.shape == "messages":
        return jsonl_chunks(conversation_lines(results, options))
    if options.shape == "results":
        _refuse_given(query, ["output_column", "keep"], "JSONL in the shape `results`, which has no columns")
    if options.shape == "results" or options == OutputOptions():
        return jsonl_chunks(result_lines(results))
    return table_chunks(table_of(results, query.model_copy(update={"shape": "columns"})), "jsonl")


def table_of(results: Results, query: ExportQuery) -> Table:
    """What the query leaves unset is as the job has it."""
    options, columns = _options(results, query), columns_of_job(results)
    if query.pairs:
        return table_of_objects(_view(results, "pairs"), columns.views["pairs"])
    if options.shape == "messages":
        return table_of_conversations(results, columns, options)
    if results.job.spec.kind == "stages":
        return table_of_records(results, columns, options)
    return table_of_answers(((entry.result, entry.row) for entry in results.in_order()), columns, options)


def _options(results: Results, query: ExportQuery) -> OutputOptions:
    spec = results.job.spec
    if query.pairs:
        if spec.kind not in (kinds := kinds_with("pairs")):
            raise RequestError(f"only a {' or '.join(kinds)} job has preference pairs", param="pairs")
        _refuse_given(query, list(OutputOptions.model_fields), "`pairs`, which have their own columns")
    given = query.model_dump(include={*OutputOptions.model_fields}, exclude_none=True)
    options = OutputOptions(**{name: getattr(spec, name) for name in OutputOptions.model_fields} | given)
    check_output(spec.kind, options)
    if spec.kind == "stages":
        results.flow().check_output(options)
    elif spec.endpoint == DECISIONS:
        check_decision_output(spec.params, options)
    return options


def _refuse_given(query: ExportQuery, names: list[str], other: str) -> None:
    for name in names:
        if getattr(query, name) is not None:
            raise RequestError(f"`{name}` does not go with {other}", param=name)


def _view(results: Results, name: str) -> Iterator[tuple[Mapping[str, Any], int]]:
    view = RECIPES[results.job.spec.kind].views[name]
    for entry in results.in_order({Fate.SUCCEEDED}, with_rows=True):
        if (cells := view(results.parsed(entry), entry.result.values())) is not None:
            yield cells, entry.size
