"""`decide`: adds a chat model's answers to typed questions about each record, with their probabilities."""

from collections.abc import Sequence

from ..protocol.bodies import check_params, with_params
from ..protocol.bodies.decisions import DECISIONS, columns_for
from ..protocol.errors import RequestError
from ..protocol.stages import DecideStage
from ..rows.decisions import cells_of
from ..translation import Reply
from ..translation.decision_prompts import check_model
from ..translation.images import no_images
from .cells import Cells
from .columns import INTEGER, Column, Columns
from .records import Ask, Operation, Records, extras


class Decide(Operation[DecideStage]):
    kinds = ("generation",)
    endpoint = DECISIONS

    def declare(self, columns: Columns) -> None:
        questions = self.stage.questions
        self._questions = self.stage.model_dump(include={"questions"})["questions"]
        self._first = next(iter(questions))
        self.sequences = len(questions)
        columns.read_template(self.stage.state, "state", may_be_constant=self.stage.image_column is not None)
        columns.read_images(self.stage.image_column)
        for name, shape in columns_for(questions).items():
            columns.add(name, Column.of(shape), main=name in questions)
        columns.add(f"{self._first}_truncated_tokens", INTEGER._replace(optional=True))

    def check(self, max_n: int) -> None:
        if given := [name for name in ("state", "questions") if name in self.stage.params]:
            message = f"`params.{given[0]}` has no place beside the stage's own"
            raise RequestError(message, param=f"params.{given[0]}")
        check_params(DECISIONS, self.stage.params, max_n)
        if self.model:
            check_model(self.stage.model, self.model)
            if self.stage.image_column and not self.model.image_placeholder:
                raise no_images(self.stage.model)

    def ask(self, row: Cells, records: Records) -> list[Ask]:
        stage, asks = self.stage, []
        for record in records:
            body = row.state(record, stage.state, stage.image_column)
            row.count_text(len(body["state"]) * (self.sequences - 1))  # each question has a copy
            asks.append(Ask(DECISIONS, with_params(body | {"questions": self._questions}, stage.params)))
        return asks

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        return [
            record | cells_of(reply.body["answers"]) | extras(self._first, reply.body, ["truncated_tokens"])
            for record, reply in zip(records, replies, strict=True)
        ]
