"""The shape `messages`: a line for each answer, with the conversation that led to it."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..formats.column_names import side_by_side
from ..formats.shapes import join
from ..formats.tables import Added, Table
from ..protocol.exports import OutputOptions
from ..protocol.strict_json import dumps, load_own
from ..rows.result_lines import columns_of
from ..stages.conversations import PROMPT_FIELDS, conversations_of
from ..store.outputs import Fate
from .columns import JobColumns, columns_of_job
from .flat import batches, kept_columns
from .reading import Results


def table_of_conversations(results: Results, columns: JobColumns, options: OutputOptions) -> Table:
    """A column of the input comes back only if it is asked for: OpenAI refuses what it does not know."""
    kept, seen = kept_columns(columns.inputs, options.keep or []), columns.views["conversations"].columns
    turns = join([{"role": "str", "content": "str"}], seen.get("messages"))
    fields = [name for name in PROMPT_FIELDS if name in seen]
    added = (
        Added(options.output_column or "messages", None, shape=turns),
        # As JSON, because a struct would give every tool the parameters of all.
        *(Added(name, None, shape="mixed") for name in fields),
    )
    lines = (
        ([*own, *map(conversation.get, ["messages", *fields])], size)
        for own, conversation, size in _conversations(results, list(kept.columns))
    )
    types = columns.column_types if kept.columns else None
    return Table(kept.columns, kept.complete or set(), added, batches(lines), types, numbered=True)


def conversation_lines(results: Results, options: OutputOptions) -> Iterator[bytes]:
    """Unlike a table's line, one without tools has no key for them."""
    names = list(kept_columns(columns_of_job(results).inputs, options.keep).columns) if options.keep else []
    ours = {"messages": options.output_column or "messages"} | {name: name for name in PROMPT_FIELDS}
    header = side_by_side(names, [(name, False) for name in ours.values()], numbered=True)
    return (
        dumps(dict(zip(header, own, strict=False)) | {ours[key]: cell for key, cell in conversation.items()})
        for own, conversation, _ in _conversations(results, names)
    )


def _conversations(results: Results, kept: Sequence[str]) -> Iterator[tuple[list[Any], dict[str, Any], int]]:
    for entry in results.in_order({Fate.SUCCEEDED}, with_rows=True):
        own = [*map(load_own(columns_of(entry.result, entry.row)).get, kept)] if kept else []
        for conversation in conversations_of(results.parsed(entry), entry.result.values()):
            yield own, conversation, entry.size
