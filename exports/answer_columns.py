"""The columns that hold a job's answers in a flat export, and their cells."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..formats.tables import EXTRAS, Added
from ..protocol.exports import OutputOptions
from ..stages.questions import short_name
from ..stages.typed_answers import typed_answer
from .columns import JobColumns

_SIDES = ("chosen", "rejected")


class AnswerColumns:
    def __init__(self, columns: JobColumns, options: OutputOptions) -> None:
        self._outputs, self._typed = columns.outputs, columns.typed
        self._answers = columns.answers if options.shape == "columns" else "one"
        self._decided = list(columns.decided)
        own = [name for name in columns.outputs if name not in EXTRAS]  # none in a job of decisions
        main = "logits" if "logits" in own else next(iter(own), None)
        named = {main: options.output_column} if options.output_column else {}
        added = [Added(named.get(name, name), name, gives_way=name in EXTRAS) for name in columns.outputs]
        decided = [
            Added(short_name(name) if columns.one_choice else name, None, gives_way=True, shape=shape)
            for name, shape in columns.decided.items()
        ]
        if main is None and options.output_column:
            decided[0] = decided[0]._replace(name=options.output_column, gives_way=False)
        added += decided
        if isinstance(self._typed, dict):
            added += [Added(name, None, gives_way=True, shape=shape) for name, shape in self._typed.items()]
        elif self._typed is not None:  # the answer has no fields, so its own column gets the type
            added[0] = added[0]._replace(holds=None, shape=self._typed)
        if self._answers == "pair":
            added = [
                each._replace(name=f"{side}_{each.name}", gives_way=True) for each in added for side in _SIDES
            ]
        self.added = [each._replace(listed=self._answers == "several") for each in added]

    def of_answer(self, answer: Mapping[str, Any]) -> list[Any]:
        cells = [*map(answer.get, self._outputs), *map(answer.get("decided", {}).get, self._decided)]
        if self._typed is None:
            return cells
        value = typed_answer(answer["output"], self._typed)
        return (
            [*cells, *map((value or {}).get, self._typed)]
            if isinstance(self._typed, dict)
            else [value, *cells[1:]]
        )

    def of_row(self, answers: Sequence[Mapping[str, Any]]) -> list[Any]:
        if self._answers == "one":
            return self.of_answer(answers[0])
        # A ranking's `top_n` leaves documents out, and the others keep their places.
        placed = {answer.get("choice", place): self.of_answer(answer) for place, answer in enumerate(answers)}
        blank = [None] * len(self.added)
        columns = zip(*(placed.get(place, blank) for place in range(max(placed) + 1)), strict=False)
        if self._answers == "pair":
            return [cell for column in columns for cell in column]
        return [
            [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in each] for each in columns
        ]
