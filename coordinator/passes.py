"""What a planner does with each row: gets it ready to be queued, or in a dry run only checks it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..engine.model_info import ModelError
from ..formats.errors import FileError
from ..formats.surveys import Survey
from ..protocol.errors import LineError, RequestError
from ..protocol.strict_json import load_own
from ..protocol.warnings import Warnings
from ..rows.parsing import ParsedRow, parse_row
from ..rows.results import placed
from ..rows.sequences import sequences_in
from ..rows.spec import JobSpec, Stage
from ..rows.validation import MAX_LISTED_ERRORS, BatchCheck
from ..settings import Settings
from ..stages.cells import Cells
from ..stages.flows import Flow
from ..stages.inputs import InputCheck
from ..stages.passages import Passage
from ..store import models, shards
from ..store.database import Database
from ..store.job_records import Tally
from ..store.plans import Claim, Plan
from ..store.rows import Waiting
from ..store.shards import Piece
from ..translation import Translator
from .ordering import PrefixOrder


class InputRefused(Exception):
    def __init__(self, errors: list[LineError]) -> None:
        self.errors = errors


def input_check(claim: Claim) -> InputCheck | None:
    """Of a new job's first file. Rows of the others may have run by the time that those are read."""
    job = claim.job
    if (
        not job.spec.reads
        or claim.source.place
        or job.terms.retry_of
        or not (claim.source.file_id or claim.source.url)
    ):
        return None
    return InputCheck(Flow("stages", job.stages, {}))


def _finish(check: InputCheck | None) -> None:
    try:
        if check:
            check.finish()
    except RequestError as error:
        raise InputRefused([LineError(error.code, error.message, param=error.param)]) from None


class Ordering:
    """In a job a bad row runs like any other and gets its error as its result. It fails a batch."""

    def __init__(
        self,
        settings: Settings,
        spec: JobSpec,
        warnings: Warnings,
        survey: Survey,
        queued_until: int = 0,
        stages: Sequence[Stage] = (),
        check: InputCheck | None = None,
    ) -> None:
        self.order = PrefixOrder()
        self.survey = survey
        self._settings = settings
        self._spec = spec
        self._warnings = warnings
        self._queued_until = queued_until
        self._flow = Flow("stages", stages, {}) if spec.kind == "stages" else None
        self._inputs = check
        self._check = BatchCheck() if spec.batch else None

    def add(self, waiting: Waiting) -> None:
        row = waiting.row
        parsed = parse_row(row, self._spec, self._settings, checks_keys=True)
        self._warnings.add(row.line, *parsed.remarks)
        self.survey.add(load_own(row.data if parsed.columns is None else parsed.columns))
        if row.index >= self._queued_until:
            size = len(row.data) + waiting.record_bytes
            body = self._first_request(parsed)
            self.order.add(Piece(waiting.stage, row.index, sequences_in(body), size), body)
        if self._inputs:
            self._inputs.add(parsed.cells)
        if self._check:
            self._check.add(parsed)

    def check_columns(self) -> None:
        """Before any row is queued."""
        _finish(self._inputs)

    def _first_request(self, parsed: ParsedRow) -> dict[str, Any]:
        if self._flow and parsed.cells is not None:
            with suppress(RequestError):
                for ask in self._flow.operations[0].ask(Cells(parsed, parsed.cells, self._settings), [{}]):
                    return ask.body
            return {}
        return parsed.body

    def plan(self, span: int | None) -> Plan:
        self.check_columns()
        if self._check and (errors := self._check.errors()):
            raise InputRefused(errors)
        cuts = shards.cut(self.order.pieces(), self._settings.shard_rows)
        return Plan(span, cuts, self.survey, self._warnings)

    def close(self) -> None:
        self.order.close()


class Checking:
    """Takes each row as far as its first request's tokens, by the worker's own path."""

    def __init__(self, settings: Settings, database: Database, claim: Claim, warnings: Warnings) -> None:
        name = claim.job.spec.model
        info, files = models.require(database, name).info, models.tokenizer_files(database, name)
        try:
            self._translator = Translator(
                name,
                info,
                files,
                max_n=settings.max_n,
                trust_remote_code=settings.trust_remote_code,
                settings=settings,
            )
        except ModelError as error:
            raise FileError(str(error), "tokenizer_unavailable") from None
        self._settings = settings
        self._claim = claim
        self._spec = claim.source.spec_of(claim.job.spec)
        self._warnings = warnings
        self._flow = Flow.of(self._spec.kind, claim.job.stages, claim.job.provenance)
        self._inputs = input_check(claim)
        self._tally = Tally()
        self._findings: list[LineError] = []

    def add(self, waiting: Waiting) -> None:
        row, job = waiting.row, self._claim.job
        parsed = parse_row(row, self._spec, self._settings, checks_keys=True)
        self._warnings.add(row.line, *parsed.remarks)
        try:
            if parsed.error:
                raise parsed.error
            if self._inputs:
                self._inputs.add(parsed.cells)
            cells = Cells(parsed, self._flow.cells_of(parsed), self._settings, self._translator)
            passage = Passage(self._flow, cells, 0, None)
            passage.go_on(job.spec.model)
            asks = (
                () if passage.ended or job.stages[passage.stage].model != job.spec.model else passage.asks()
            )
            prepared = [self._translator.prepare(*ask, job.seed, job.owner) for ask in asks]
            self._warnings.add(
                row.line, *cells.remarks, *(remark for each in prepared for remark in each.remarks)
            )
            counted = Tally(completed=1, input_tokens=sum(each.prompt_tokens for each in prepared))
        except RequestError as error:
            counted = Tally(failed=1)
            if len(self._findings) < MAX_LISTED_ERRORS:
                message = placed(error.message, row.line, self._claim.source.name)
                self._findings.append(LineError(error.code, message, row.line, error.param))
        self._tally = Tally.of([self._tally, counted])

    def plan(self, span: int | None) -> Plan:
        _finish(self._inputs)
        return Plan(span, warnings=self._warnings, checked=self._tally, findings=self._findings)
