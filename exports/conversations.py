"""The shape `messages`: a line for each answer, with the conversation that led to it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ..formats.column_names import side_by_side
from ..formats.shapes import join
from ..formats.tables import Added, Table
from ..protocol.exports import OutputOptions
from ..protocol.strict_json import dumps, load_own
from ..rows.parsing import ParsedRow
from ..rows.result_lines import columns_of
from ..settings import Settings
from ..stages.cells import Cells
from ..stages.conversations import PROMPT_FIELDS, conversations_of
from ..store.outputs import Fate
from .columns import JobColumns, columns_of_job
from .flat import batches, kept_columns
from .reading import Entry, Results

_UNLIMITED = Settings.model_construct(max_line_bytes=sys.maxsize, max_request_bytes=sys.maxsize)


def unlimited_cells(row: ParsedRow) -> Cells:
    """For making a row's prompts again, whose texts were within the limits when they ran."""
    assert row.cells is not None
    return Cells(row, row.cells, _UNLIMITED)


def table_of_conversations(results: Results, columns: JobColumns, options: OutputOptions) -> Table:
    """A column of the input comes back only if it is asked for: OpenAI refuses what it does not know."""
    kept, seen = kept_columns(columns.inputs, options.keep or []), columns.views["conversations"].columns
    turns = join([{"role": "str", "content": "str"}], seen.get("messages"))
    fields = [name for name in PROMPT_FIELDS if name in seen]
    added = (
        Added(_name(results, options), None, shape=turns),
        # As JSON, because a struct would give every tool the parameters of all.
        *(Added(name, None, shape="mixed") for name in fields),
    )
    lines = (
        ([*own, *map(conversation.get, ["messages", *fields])], size)
        for own, conversation, size in _conversations(results, list(kept.columns), options)
    )
    types = columns.column_types if kept.columns else None
    return Table(kept.columns, kept.complete or set(), added, batches(lines), types, numbered=True)


def conversation_lines(results: Results, options: OutputOptions) -> Iterator[bytes]:
    """Unlike a table's line, one without tools has no key for them."""
    names = list(kept_columns(columns_of_job(results).inputs, options.keep).columns) if options.keep else []
    ours = {"messages": _name(results, options)} | {name: name for name in PROMPT_FIELDS}
    header = side_by_side(names, [(name, False) for name in ours.values()], numbered=True)
    return (
        dumps(dict(zip(header, own, strict=False)) | {ours[key]: cell for key, cell in conversation.items()})
        for own, conversation, _ in _conversations(results, names, options)
    )


def _name(results: Results, options: OutputOptions) -> str:
    """The name of a generate stage's `output` only chooses that conversation."""
    added = results.flow().columns.added if results.job.spec.kind == "stages" else {}
    chooses = any(name == options.output_column and column.conversation for name, column in added.items())
    return "messages" if chooses else options.output_column or "messages"


def _of_records(results: Results, options: OutputOptions) -> Callable[[Entry], Iterable[dict[str, Any]]]:
    """Each of a job's retries may have templates of its own."""
    answers = {job.number: results.flow(job).answer_of(options) for job in (results.job, *results.retries)}

    def conversations(entry: Entry) -> Iterator[dict[str, Any]]:
        row, conversation = results.parsed(entry), answers[entry.job.number].conversation
        assert conversation
        for record in entry.result.values()["added"]:
            yield {"messages": conversation(unlimited_cells(row), record)}

    return conversations


def _conversations(
    results: Results, kept: Sequence[str], options: OutputOptions
) -> Iterator[tuple[list[Any], dict[str, Any], int]]:
    def of_reply(entry: Entry) -> Iterable[dict[str, Any]]:
        return conversations_of(results.parsed(entry), entry.result.values())

    conversations = _of_records(results, options) if results.job.spec.kind == "stages" else of_reply
    for entry in results.in_order({Fate.SUCCEEDED}, with_rows=True):
        own = [*map(load_own(columns_of(entry.result, entry.row)).get, kept)] if kept else []
        for conversation in conversations(entry):
            yield own, conversation, entry.size
