"""`generate`: a record for each answer to each record's prompt."""

from collections.abc import Sequence
from typing import Any

from ..protocol.bodies import check_params, with_params
from ..protocol.errors import RequestError
from ..protocol.stages import GenerateStage
from ..protocol.warnings import Remark
from ..rows.answers import answers_in
from ..rows.layouts.turns import as_messages, turn
from ..rows.parsing import with_schema
from ..rows.templates import as_text, columns_in
from ..translation import Reply
from ..translation.images import no_images
from .cells import Cells, Record
from .columns import TEXT, Column, Columns
from .records import Ask, Operation, Records, extras
from .typed_answers import check_answers, check_schema, shape_of, typed_answer

_EXTRAS = {"reasoning": "text", "logprobs": "structure", "truncated_tokens": "number"}
_REFUSED = ("messages", "prompt", "tools", "echo", "continue_final_message")


class Generate(Operation[GenerateStage]):
    kinds = ("generation",)

    def declare(self, columns: Columns) -> None:
        stage, n = self.stage, self.stage.params.get("n", 1)
        self._chats = self.model is None or self.model.template_hash is not None
        self.endpoint = "/v1/chat/completions" if self._chats else "/v1/completions"
        if type(n) is not int or n < 1:
            raise RequestError("`params.n` must be a whole number, from 1", param="params.n")
        self.sequences = n
        self._earlier = None
        if stage.continues is not None:
            what = "`output` of an earlier generate stage"
            found = columns.read_added(stage.continues, "continues", lambda each: each.conversation, what)
            self._earlier = found.conversation
        varies = stage.continues is not None or stage.image_column is not None
        columns.read_template(stage.template, "template", may_be_constant=varies)
        columns.read_images(stage.image_column)
        if stage.system_template is not None:
            columns.read_template(stage.system_template, "system_template", may_be_constant=True)
        self._before, self._read_later = set(columns.added), columns.read_later

        columns.multiply(n)
        self._shape = shape = None if stage.schema is None else shape_of(stage.schema)
        own = TEXT if shape is None or isinstance(shape, dict) else Column.of(shape)
        columns.add(stage.output, own._replace(conversation=self.conversation), main=True)
        for name, of_field in shape.items() if isinstance(shape, dict) else ():
            columns.add(name, Column.of(of_field))
        for name, kind in (_EXTRAS | {"finish_reason": "text"}).items():
            columns.add(f"{stage.output}_{name}", Column(kind, holds=name, optional=True))  # type: ignore[arg-type]

    def check(self, max_n: int) -> None:
        stage = self.stage
        assert self.endpoint
        if stage.image_column and self.model and not self.model.image_placeholder:
            raise no_images(stage.model)
        for name in _REFUSED:
            if stage.params.get(name):
                message = f"`params.{name}` has no place in a stage, which makes a text of `template`"
                raise RequestError(message, param=f"params.{name}")
        for name in () if self._chats else ("system", "system_template", "continues", "image_column"):
            if getattr(stage, name) is not None:
                message = f"`{name}` needs a conversation, but {stage.model} has no chat template"
                raise RequestError(message, param=name)
        try:
            check_params(self.endpoint, stage.params, max_n)
        except RequestError as refusal:
            if self.model:
                raise
            try:  # the model may turn out to have no chat template
                check_params("/v1/completions", stage.params, max_n)
            except RequestError:
                raise refusal from None
        if stage.schema is not None:
            check_schema(stage.schema, stage.params)

    def ask(self, row: Cells, records: Records) -> list[Ask]:
        stage, endpoint = self.stage, self.endpoint
        assert endpoint
        row.check_records(len(records) * self.sequences)
        if stage.system and (named := columns_in(stage.system, {**dict.fromkeys(row.inputs), **records[0]})):
            message = f"`system` is sent as it is, so {{{named[0]}}} is not filled in; use `system_template`"
            row.remarks.append(Remark("literal_system", message))
        asks = []
        for record in records:
            body: dict[str, Any] = (
                {"messages": self._prompt(row, record)}
                if self._chats
                else {"prompt": row.fill(record, stage.template, "template")}
            )
            body = with_params(body, stage.params)
            asks.append(Ask(endpoint, with_schema(endpoint, body, stage.schema) if stage.schema else body))
        return asks

    def apply(self, row: Cells, records: Records, replies: Sequence[Reply]) -> Records:
        for reply in replies if self.stage.schema else ():
            check_answers(reply.body, self.stage.schema or {})
        pairs = zip(records, replies, strict=True)
        return [record | self._cells(answer) for record, reply in pairs for answer in answers_in(reply.body)]

    def conversation(self, row: Cells, record: Record) -> list[dict[str, Any]]:
        """Up to this stage's answer. It is made again, so that no record has to carry its prompt."""
        answer = turn("assistant", as_text(record[self.stage.output]))
        if reasoning := record.get(f"{self.stage.output}_reasoning"):
            answer["reasoning_content"] = reasoning
        return [*self._prompt(row, {name: record[name] for name in record.keys() & self._before}), answer]

    def _prompt(self, row: Cells, record: Record) -> list[dict[str, Any]]:
        stage = self.stage
        turns = as_messages(row.speech(record, stage.template, "template", stage.image_column))
        if self._earlier:
            return [*self._earlier(row, record), *turns]
        system = stage.system
        if stage.system_template is not None:
            system = row.fill(record, stage.system_template, "system_template")
        has_own = turns[0].get("role") in ("system", "developer")
        return turns if system is None or has_own else [turn("system", system), *turns]

    def _cells(self, answer: dict[str, Any]) -> Record:
        output, shape = self.stage.output, self._shape
        cells = {output: answer["output"]}
        if isinstance(shape, dict):
            cells |= dict.fromkeys(shape) | (typed_answer(answer["output"], shape) or {})
        elif shape is not None:
            cells[output] = typed_answer(answer["output"], shape)
        on_demand = ["finish_reason"] * (f"{output}_finish_reason" in self._read_later)
        return cells | extras(output, answer, [*_EXTRAS, *on_demand])
