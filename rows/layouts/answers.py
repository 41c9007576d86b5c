"""Finds the answers that a reward job is to score."""

import re
from typing import Any

from ...protocol.errors import RequestError
from ..spec import JobSpec
from ..templates import as_text, column
from . import own_results, table, turns
from .cells import Cells, ambiguous, is_blank
from .prompts import Prompt
from .table import AnswerLayout, Claim

_MARKS = re.compile(r"<[^<>]*>")  # such as </s>, which a rendered text ends with
_NAME_THEM = "`response_columns` (--response-columns)"


def find_answers(cells: Cells, prompt: Prompt | None, spec: JobSpec) -> list[Any]:
    """Texts or conversations. The list is empty if the prompt is all there is to score."""
    if spec.response_columns is not None:
        return [answer for name in spec.response_columns for answer in _read(cells, name)]
    present = _present(cells)
    filled = [layout for layout in present if _is_filled(cells, layout)]
    finished = prompt is not None and _may_hold_answer(prompt) and not own_results.is_export(cells.columns)
    if not filled and prompt and not turns.is_conversation(prompt.value):  # an empty answer is an answer
        filled = [each for each in present if each.claim is Claim.SURE and cells.raw(each.columns[0]) == ""]
    if not filled and (finished or not present):
        return []
    first, *others = filled or present
    for other in others:
        if other.claim is Claim.LIKELY and cells.get(other.columns[0]) not in map(cells.get, first.columns):
            raise ambiguous(
                f"{cells.quoted(*first.columns)} could be the answer to score, and so could "
                f"{cells.quoted(*other.columns)}; choose with {_NAME_THEM}",
                "response_columns",
            )
    if not (prompt and finished) or first.claim is Claim.SURE or spec.drop_last_answer:
        return _answers(cells, first)
    if first.claim is Claim.REFERENCE or _ends_with(prompt.value, _answers(cells, first)):
        return []
    raise ambiguous(
        f"the input may have its answer already, or {cells.quoted(*first.columns)} may be that answer; "
        f"name the column in {_NAME_THEM}, or leave that option empty to score the input alone",
        "response_columns",
    )


def _present(cells: Cells) -> list[AnswerLayout]:
    present = [layout for layout in table.ANSWERS if not cells.names.keys().isdisjoint(layout.columns)]
    unused = [layout for layout in present if cells.used.isdisjoint(layout.columns)]
    # Where the user made the input of an answer, that is most likely the whole of what is to be scored.
    return unused if len(unused) == len(present) else [each for each in unused if each.claim is Claim.SURE]


def _is_filled(cells: Cells, layout: AnswerLayout) -> bool:
    if layout.columns == ("output",) and own_results.is_export(cells.columns):
        return True  # a failed row's must not give way to another column
    return any(cells.get(name) is not None for name in layout.columns)


def _ends_with(value: Any, answers: list[Any]) -> bool:
    if turns.is_conversation(value):
        return answers in ([value[-1:]], [value[-1].get("content")])
    if not isinstance(value, str):
        return False
    texts = [text.strip() for text in turns.texts_in(answers)]
    _, found, rest = value.rpartition(texts[-1]) if texts and texts[-1] else ("", "", "")
    return bool(found) and not _MARKS.sub("", rest).strip()


def _may_hold_answer(prompt: Prompt) -> bool:
    if prompt.layout and prompt.layout.column == "prompt":
        return False
    return turns.ends_with_answer(prompt.value) or bool(prompt.layout and prompt.layout.whole)


def _answers(cells: Cells, layout: AnswerLayout) -> list[Any]:
    for name in layout.columns:
        if cells.raw(name) is None:
            fault = "null" if name in cells else "missing"
            raise RequestError(
                f"the answer's column {cells.quoted(name)} is {fault}; {_NAME_THEM} names the ones to score",
                code="missing_column",
                param="response_columns",
            )
    answers = [answer for name in layout.columns for answer in _read(cells, cells.names[name])]
    if layout.steps_beside is None or len(answers) == 1:
        return answers
    if isinstance(cells.get(layout.steps_beside), list) and all(isinstance(step, str) for step in answers):
        return ["\n".join(answers)]
    raise ambiguous(
        f"{cells.quoted(*layout.columns)} could be several answers, or the steps of one; {_NAME_THEM} scores "
        f"each apart, and a column {layout.steps_beside!r} marks them as steps",
        "response_columns",
    )


def _read(cells: Cells, name: str) -> list[Any]:
    value = cells.decoded(name, column(cells.columns, name, "response_columns"))
    cells.used.add(name.lower())
    several = isinstance(value, list) and not turns.is_conversation(value)
    answers = [
        as_text(answer)
        if isinstance(answer, int | float) and not is_blank(answer)
        else turns.as_openai(answer)
        for answer in (value if several else [value])
    ]
    if not answers or not all(isinstance(answer, str) or turns.is_conversation(answer) for answer in answers):
        raise RequestError(
            f"the column {name!r:.80} holds neither texts nor messages; {_NAME_THEM} names the ones to score",
            code="invalid_input",
            param="response_columns",
        )
    if any(map(is_blank, answers)):
        cells.remark("blank_cell", f"the answer in the column {name!r:.80} is blank")
    return answers
