"""A job's results as one file, which starts at once however many there are."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from ..formats.jsonl_output import jsonl_chunks
from ..formats.writing import table_chunks
from ..protocol.errors import RequestError
from ..protocol.strict_json import dumps
from ..stages.recipes import RECIPES
from ..store.outputs import Fate
from .columns import columns_of_job
from .flat import table_of_answers, table_of_objects
from .lines import result_lines
from .reading import Results

ExportFormat = Literal["jsonl", "csv", "parquet"]


def export_chunks(results: Results, file_format: ExportFormat, view: str | None = None) -> Iterator[bytes]:
    """`view` names one of the recipe's, in place of the answers. Refusals come before the first chunk."""
    if view and view not in RECIPES[results.job.spec.kind].views:
        kinds = " or ".join(kind for kind, recipe in RECIPES.items() if view in recipe.views)
        raise RequestError(f"only a {kinds} job has {view}", param=view)
    if file_format == "jsonl":
        return jsonl_chunks(
            (dumps(cells) for cells, _ in _view(results, view)) if view else result_lines(results)
        )
    columns = columns_of_job(results)
    if view:
        return table_chunks(table_of_objects(_view(results, view), columns.views[view]), file_format)
    entries = ((entry.result, entry.row) for entry in results.in_order())
    return table_chunks(
        table_of_answers(entries, columns.inputs, columns.outputs, columns.column_types), file_format
    )


def _view(results: Results, name: str) -> Iterator[tuple[Mapping[str, Any], int]]:
    view = RECIPES[results.job.spec.kind].views[name]
    for entry in results.in_order({Fate.SUCCEEDED}, with_rows=True):
        if (cells := view(results.parsed(entry), entry.result.values())) is not None:
            yield cells, len(entry.row.data if entry.row else b"") + entry.result.size
