"""A reply as named cells, whatever kind of job made it, and what is noted of them as the result is stored."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from ..protocol.strict_json import json_text
from ..rows.answers import answers_in
from ..rows.records import unpack_vector
from ..rows.spec import JobSpec
from .questions import short_name
from .typed_answers import shape_of, typed_answer

Cut = Literal["answer", "input"]
Answer = dict[str, Any]

MAX_LABEL_LENGTH = 100
WINNER = "\0winner"  # a pair's label is counted under this, in place of a column's name
_NAMES = ("reasoning", "output", "tool_calls", "score", "embedding", "finish_reason", "truncated_tokens")
_NO_LABELS = ("reasoning", "finish_reason", "chunk")


def answer_cells(spec: JobSpec, reply: dict[str, Any]) -> list[Answer]:
    """Of each answer or record, under the names that exports give them."""
    if spec.kind == "stages":
        vectors = reply["vectors"]
        return [
            {name: unpack_vector(cell) if name in vectors else cell for name, cell in record.items()}
            for record in reply["added"]
        ]
    return [_cells(spec, answer) for answer in answers_in(reply)]


def _cells(spec: JobSpec, answer: Mapping[str, Any]) -> Answer:
    cells = {name: answer[name] for name in _NAMES if answer.get(name) is not None}
    if "choice" in answer:  # of a ranking, which may leave documents out
        cells = {"choice": answer["choice"]} | cells
    if len(answer.get("logits") or ()) > 1 and "decided" not in answer:
        cells["logits"] = answer["logits"]
    one_choice = spec.labels or spec.kind == "reward"
    cells |= {
        short_name(name) if one_choice else name: cell for name, cell in answer.get("decided", {}).items()
    }
    if spec.schema is not None and isinstance(shape := shape_of(spec.schema), dict):
        fields = typed_answer(answer["output"], shape) or {}
        cells |= {f"output.{name}" if name in cells else name: cell for name, cell in fields.items()}
    return cells


def labels_in(spec: JobSpec, answers: list[Answer]) -> Iterator[tuple[str, str | None]]:
    """Each cell that may be one of a few values, with its column. None is a text too long for that."""
    for answer in answers:
        for name, cell in answer.items():
            if isinstance(cell, str) and not name.endswith(_NO_LABELS):
                yield name, cell if len(cell) <= MAX_LABEL_LENGTH else None
            elif isinstance(cell, bool):
                yield name, json_text(cell)
    if (winner := winner_of(spec, answers)) is not None:
        yield WINNER, winner


def winner_of(spec: JobSpec, answers: list[Answer]) -> Literal["first", "second", "tie"] | None:
    """Which of a row's two answers a reward model prefers."""
    match spec.kind, spec.endpoint, answers:
        case "reward", "/v1/rewards", [{"score": first}, {"score": second}]:
            return "tie" if first == second else "first" if first > second else "second"
    return None


def cut_of(answers: list[Answer], codes: Collection[str] | None) -> Cut | None:
    """By the codes of the row's remarks. A row that a memo answered has None, and only its cells can tell."""
    if codes is None:
        answer = any(each.get("finish_reason") == "length" for each in answers)
        text = any(each.get("truncated_tokens") for each in answers)
    else:
        answer, text = "answer_cut" in codes, any(code.endswith("input_truncated") for code in codes)
    return "answer" if answer else "input" if text else None
