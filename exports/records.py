"""The results of a job of stages as a table: a line for each record, and one for a failed row."""

from collections.abc import Iterator
from typing import Any

from ..formats.column_names import superseded
from ..formats.tables import Added, Table
from ..protocol.exports import OutputOptions
from ..protocol.strict_json import load_own
from ..rows.records import unpack_vector
from ..rows.result_lines import columns_of
from .columns import JobColumns
from .flat import PACKING, batches, kept_columns
from .reading import Results


def table_of_records(results: Results, columns: JobColumns, options: OutputOptions) -> Table:
    made, seen = results.flow().columns, columns.views["records"].columns
    ours = {name: column for name, column in made.added.items() if name in seen or not column.optional}
    renamed = {made.main: options.output_column or made.main}
    added = (
        *(Added(name, name) for name in ("index", "error")),
        *(
            Added(renamed.get(name) or name, column.holds, shape=column.shape)
            for name, column in ours.items()
        ),
    )
    stale = superseded([*columns.inputs.columns], ["index", "error"])
    kept = kept_columns(columns.inputs, options.keep, stale)
    names, vectors = [*kept.columns], set(made.vectors)

    def lines() -> Iterator[tuple[list[Any], int]]:
        for entry in results.in_order():
            result = entry.result
            own, reply = columns_of(result, entry.row) if names else b"{}", result.values()
            cells = [*map(load_own(own).get, names), result.index]
            if result.cause is not None:
                yield [*cells, reply["error"]["message"], *[None] * len(ours)], len(own)
                continue
            for record in reply["added"]:
                line = [unpack_vector(record[name]) if name in vectors else record.get(name) for name in ours]
                yield [*cells, None, *line], len(own) + PACKING * len(result.body) // len(reply["added"])

    types = None if options.keep is not None and not names else columns.column_types
    return Table(kept.columns, kept.complete or set(), added, batches(lines()), types, numbered=True)
