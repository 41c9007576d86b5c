"""`score`: adds a reward model's opinion of each record's response."""

from collections.abc import Sequence

from ..protocol.bodies import check_params, with_params
from ..protocol.errors import RequestError
from ..protocol.stages import ScoreStage
from ..translation import Reply
from .cells import Cells
from .columns import INTEGER, NUMBER, Columns
from .records import Ask, Operation, Records, extras

_INPUTS = ("messages", "prompt", "responses", "input")


class Score(Operation[ScoreStage]):
    kinds = ("reward",)
    endpoint = "/v1/rewards"

    def declare(self, columns: Columns) -> None:
        columns.read_template(self.stage.prompt, "prompt", may_be_constant=True)
        columns.read_template(self.stage.response, "response")
        columns.add(self.stage.output, NUMBER, main=True)
        columns.add(f"{self.stage.output}_truncated_tokens", INTEGER._replace(optional=True))

    def check(self, max_n: int) -> None:
        self._check_labels()
        if given := [name for name in _INPUTS if name in self.stage.params]:
            message = f"`params.{given[0]}` has no place beside the stage's `prompt` and `response`"
            raise RequestError(message, param=f"params.{given[0]}")
        check_params("/v1/rewards", with_params({"prompt": "", "responses": [""]}, self.stage.params), max_n)

    def ask(self, row: Cells, records: Records) -> list[Ask]:
        self._check_labels()
        stage = self.stage
        bodies = (
            {
                "prompt": row.speech(record, stage.prompt, "prompt"),
                "responses": [row.speech(record, stage.response, "response")],
                "truncate": row.parsed.body.get("truncate"),  # of a row that is a request itself
            }
            for record in records
        )
        return [Ask("/v1/rewards", with_params(body, stage.params)) for body in bodies]

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        output, rewards = self.stage.output, (reply.body["data"][0] for reply in replies)
        return [
            record | {output: reward["score"]} | extras(output, reward, ["truncated_tokens"])
            for record, reward in zip(records, rewards, strict=True)
        ]

    def _check_labels(self) -> None:
        if self.model and self.model.output_size != 1:
            message = f'a score needs a reward model with one label, and "{self.stage.model}" has several'
            raise RequestError(message, param="model")
