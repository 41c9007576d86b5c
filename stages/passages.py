"""A row's way through as many of its job's stages as one worker can take it."""

from collections.abc import Sequence
from typing import Any

from ..protocol.stages import stage_name
from ..protocol.strict_json import load_own
from ..protocol.warnings import Remark
from ..rows import records as stored_records
from ..store.job_records import Tally
from ..translation import Reply
from .cells import Cells, Record
from .flows import Flow
from .records import Ask, Records


class Passage:
    """If a stage raises, `stage` and `records` are still those that it began with."""

    __slots__ = ("_trace", "counts", "flow", "records", "remarks", "row", "stage", "told")

    def __init__(self, flow: Flow, row: Cells, stage: int, saved: bytes | None, traced: bool = False) -> None:
        state: dict[str, Any] = load_own(saved) if saved else {}
        self.flow, self.row, self.stage = flow, row, stage
        self.records: Records = state.get("records", [{}])
        self.counts: list[Tally] = []  # of the stages that it has passed here
        self.remarks: list[Remark] = []
        self.told: list[str] = state.get("told", [])  # codes: a job's warnings count each row once
        self._trace: list[Any] | None = state.get("trace", []) if traced and flow.is_users else None

    @property
    def ended(self) -> bool:
        return self.stage == len(self.flow.operations)

    @property
    def sequences(self) -> int:
        """That the stage will run."""
        return len(self.records) * self.flow.operations[self.stage].sequences

    def go_on(self, model: str) -> None:
        """Passes the stages that need no engine, and no other tokenizer than this model's."""
        while not self.ended:
            operation, own = self.flow.operations[self.stage], self.flow.stages[self.stage].model
            if self.records and (operation.endpoint or own not in (None, model)):
                return
            self.answer(())

    def asks(self) -> Sequence[Ask]:
        return self.flow.operations[self.stage].ask(self.row, self.records)

    def answer(self, replies: Sequence[Reply]) -> None:
        """Passes the stage, given a reply to each of its asks."""
        flow, row, given = self.flow, self.row, self.records
        operation = flow.operations[self.stage]
        made = operation.apply(row, given, replies) if given else given
        if flow.is_users:
            row.check_records(len(made))
            row.check_size([made, *(stage["records"] for stage in self._trace or ())])
            dropped = (len(given) - len(made)) * operation.drops
            self.counts.append(Tally(records_in=len(given), records_out=len(made), dropped=dropped))
        elif not self.stage:
            made = flow.recipe.spread(made)
        if self._trace is not None:
            self._trace.append({"op": flow.stages[self.stage].op, "records": made})
        for remark in (*row.remarks, *(remark for reply in replies for remark in reply.remarks)):
            self._tell(remark)
        row.remarks, row.characters = [], 0
        self.records, self.stage = made, self.stage + 1

    def counts_until(self, passed: int) -> list[Tally]:
        """For a row that failed after so many stages here. The next one got its records, and gave none."""
        if not self.flow.is_users:
            return []
        got = self.counts[passed].records_in if passed < len(self.counts) else len(self.records)
        return [*self.counts[:passed], Tally(records_in=got)]

    def saved(self) -> dict[str, Any]:
        """For the worker that goes on with it."""
        return {"records": self.records, "told": self.told, "trace": self._trace}

    def result(self) -> Record:
        """With the `reply` that is stored, and perhaps its `vectors`."""
        if self.flow.is_users:
            return {"reply": stored_records.stored(self.records, self.flow.columns.vectors, self._trace)}
        record = self.flow.recipe.gather(self.row, self.records)
        self.remarks += self.row.remarks
        return record

    def _tell(self, remark: Remark) -> None:
        stage = self.flow.stages[self.stage]
        if self.flow.is_users:
            remark = Remark(remark.code, f"{stage_name(self.stage, stage.op)}: {remark.message}")
        elif stage.param:
            remark = Remark(f"scoring_{remark.code}", f"for the reward model, {remark.message}")
        if remark.code not in self.told:
            self.told.append(remark.code)
            self.remarks.append(remark)
