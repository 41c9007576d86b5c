"""The cells that the answers to questions, or a classifier's labels, fill."""

from collections.abc import Mapping
from typing import Any

from ..protocol.bodies.decisions import LABEL, probability_column


def cells_of(answers: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """The `answers` of a decision, under the names that `columns_for` gives."""
    cells = {}
    for name, answer in answers.items():
        cells[name] = answer[answer["type"]]
        for option, probability in answer.get("probabilities", {}).items():
            cells[probability_column(name, option)] = probability
    return cells


def label_cells(item: Mapping[str, Any]) -> dict[str, Any]:
    """A classifier's answer, as if it were to one choice."""
    return cells_of({LABEL: {"type": "label", **item}})
