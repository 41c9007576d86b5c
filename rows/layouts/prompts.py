"""Finds a row's prompt: where the job says, in a column that a layout has for it, or inside its answers."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ...protocol.bodies import ENDPOINT_KINDS
from ...protocol.errors import RequestError
from ..images import is_image
from ..spec import JobSpec
from ..templates import column, columns_in, list_columns, render, render_parts
from . import table, turns
from .cells import TURNS_AS_TEXT, Cells, is_blank
from .table import PromptLayout
from .turns import as_openai, is_conversation

_LAYOUTS = {layout.column: layout for layout in table.PROMPTS}
_PLAIN_COLUMNS = ("messages", "prompt", "input", "text")
_LAST_WORD = re.compile(r"\s\S*\Z")
_LABELS = re.compile(
    r"(?:\A|[\W_])(?:ids?|idx|index|uu?id|key|hash|url|date|source|dataset|split|subset|category|domain"
    r"|lang|language|model|label|score|rating|error|reason)_*\Z"
)
_NUMBER = re.compile(r"[\d\s.,eE+-]*")


@dataclass(frozen=True, slots=True)
class Prompt:
    value: Any  # a text or a conversation; for some routes, token ids or several texts
    layout: PromptLayout | None = None
    named: bool = False  # the user chose it, so no other column joins it


def find_prompt(cells: Cells, spec: JobSpec, max_length: int) -> Prompt | None:
    if spec.template is not None:
        cells.used.update(name.lower() for name in columns_in(spec.template, cells.columns))
        fill = render_parts if ENDPOINT_KINDS[spec.endpoint] == "generation" else render
        return Prompt(fill(spec.template, cells.columns, max_length, cells.remarks), named=True)
    if spec.input_column is not None:
        return None if names_no_prompt(cells, spec) else _named(cells, spec.input_column, spec)
    for layout in _in_order(cells, spec):
        if (value := layout.read(cells, layout.column)) is not None:
            return Prompt(value, layout)
    return None


def _in_order(cells: Cells, spec: JobSpec) -> list[PromptLayout]:
    """The table's order, but for two cases."""
    present = [layout for layout in table.PROMPTS if layout.column in cells.names]
    if len(present) < 2:
        return present
    # A spreadsheet's `Input` gives way to a `text`.
    if any(name in cells.columns for name in _PLAIN_COLUMNS):
        present.sort(
            key=lambda layout: layout.column in _PLAIN_COLUMNS and layout.column not in cells.columns
        )
    # Beside a prompt and its answers, `messages` is the whole exchange once more.
    sure = (layout.columns[0] for layout in table.ANSWERS if layout.claim is table.Claim.SURE)
    if spec.kind == "reward" and any(cells.raw(name) is not None for name in sure):
        present.sort(key=lambda layout: layout.column != "prompt" or "prompt" not in cells.columns)
    return present


def names_no_prompt(cells: Cells, spec: JobSpec) -> bool:
    return spec.input_column == "" and "" not in cells.columns


def _named(cells: Cells, name: str, spec: JobSpec) -> Prompt:
    value = column(cells.columns, name, "input_column")
    cells.used.add(name.lower())
    if is_image(value):
        message = f"the input column {name!r:.80} has images; name it as `image_column` (--image-column)"
        raise RequestError(message, code="wrong_type", param="input_column")
    if is_blank(value):
        cells.remark("blank_cell", f"the input column {name!r:.80} is blank")
    elif spec.kind != "embedding":
        value = cells.decoded(name, value)
        if isinstance(value, str) and TURNS_AS_TEXT.match(value):
            message = (
                f"the column {name!r:.80} is sent as one text; call it `messages` if it is a conversation"
            )
            cells.remark("messages_as_text", message)
    return Prompt(as_openai(value), _LAYOUTS.get(name.lower()), named=True)


def blank_prompt(cells: Cells) -> Prompt:
    """For a row in which `find_prompt` found none. It runs only if its input is an empty text."""
    present = [layout for layout in table.PROMPTS if layout.column in cells]
    for layout in present:
        value = cells.raw(layout.column)
        if isinstance(value, str) and is_blank(value):
            cells.remark("blank_cell", f"the input column {cells.quoted(layout.column)} is blank")
            return Prompt(value, layout)
    for layout in present:
        if cells.get(layout.column) is None:
            fault = "null" if cells.raw(layout.column) is None else "empty"
            message = f"the input column {cells.quoted(layout.column)} is {fault}"
            raise RequestError(message, code="missing_column")
    raise RequestError(
        f"no input in any of the columns {', '.join(table.PROMPT_COLUMNS[:-1])}; "
        f"the row has {list_columns(cells.columns)}. Name one with `input_column` (--input-column)",
        code="missing_column",
        param="input_column",
    )


def implied_prompt(cells: Cells, *, as_text: bool) -> Prompt:
    """For a row with no column for its prompt."""
    has_pair = all(cells.get(name) is not None for name in table.PAIR.columns)
    return _shared_prompt(cells, as_text=as_text) if has_pair else blank_prompt(cells)


def _shared_prompt(cells: Cells, *, as_text: bool) -> Prompt:
    """What `chosen` and `rejected` begin with, where they hold their prompt."""
    first, second = (as_openai(cells.take(name)) for name in table.PAIR.columns)
    if turns.is_transcript(first) and turns.is_transcript(second):
        if as_text:
            start = first[: _common_length(first, second)]
            return Prompt("".join(start.rpartition("\n\nAssistant:")[:2]))
        first, second = turns.turns_of_transcript(first), turns.turns_of_transcript(second)
    if is_conversation(first) and is_conversation(second):
        shared = first[: _common_length(first, second)]
        while turns.ends_with_answer(shared):
            shared.pop()
        if shared:
            return Prompt(shared)
    elif isinstance(first, str) and isinstance(second, str) and not possible_prompts(cells):
        start = first[: _common_length(first, second)]
        if (cut := _LAST_WORD.search(start)) and start[: cut.start()].strip():
            return Prompt(start[: cut.start()])
    raise RequestError(
        f"no prompt is known for {cells.quoted(*table.PAIR.columns)}; the row has "
        f"{list_columns(cells.columns)}. Name its column with `input_column` (--input-column)",
        code="missing_column",
        param="input_column",
    )


def _common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))


def possible_prompts(cells: Cells) -> list[str]:
    """The columns that are neither used, nor answers, nor an id, a label or a number."""
    return [
        name
        for name, value in cells.columns.items()
        if name.lower() not in cells.used
        and name.lower() not in table.ANSWER_COLUMNS
        and isinstance(value, str | list | dict)
        and not is_blank(value)
        and not (isinstance(value, str) and _NUMBER.fullmatch(value))
        and not _LABELS.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower())
    ]
