"""What a planner does with each row: gets it ready to be queued, or in a dry run only checks it."""

from ..engine.model_info import ModelError
from ..formats.errors import FileError
from ..formats.surveys import Survey
from ..protocol.errors import LineError, RequestError
from ..protocol.strict_json import load_own
from ..protocol.warnings import Warnings
from ..rows.parsing import parse_row
from ..rows.results import placed
from ..rows.sequences import sequences_in
from ..rows.spec import JobSpec
from ..rows.validation import MAX_LISTED_ERRORS, BatchCheck
from ..settings import Settings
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


class Ordering:
    """In a job a bad row runs like any other and gets its error as its result. It fails a batch."""

    def __init__(
        self, settings: Settings, spec: JobSpec, warnings: Warnings, survey: Survey, queued_until: int = 0
    ) -> None:
        self.order = PrefixOrder()
        self.survey = survey
        self._settings = settings
        self._spec = spec
        self._warnings = warnings
        self._queued_until = queued_until
        self._check = BatchCheck() if spec.batch else None

    def add(self, waiting: Waiting) -> None:
        row = waiting.row
        parsed = parse_row(row, self._spec, self._settings)
        self._warnings.add(row.line, *parsed.remarks)
        self.survey.add(load_own(row.data if parsed.columns is None else parsed.columns))
        if row.index >= self._queued_until:
            size = len(row.data) + waiting.record_bytes
            self.order.add(Piece(waiting.stage, row.index, sequences_in(parsed.body), size), parsed.body)
        if self._check:
            self._check.add(parsed)

    def plan(self, span: int | None) -> Plan:
        if self._check and (errors := self._check.errors()):
            raise InputRefused(errors)
        cuts = shards.cut(self.order.pieces(), self._settings.shard_rows)
        return Plan(span, cuts, self.survey, self._warnings)

    def close(self) -> None:
        self.order.close()


class Checking:
    """Takes each row as far as its tokens, by the worker's own path."""

    def __init__(self, settings: Settings, database: Database, claim: Claim, warnings: Warnings) -> None:
        name = claim.job.spec.model
        info, files = models.require(database, name).info, models.tokenizer_files(database, name)
        try:
            self._translator = Translator(
                name, info, files, max_n=settings.max_n, trust_remote_code=settings.trust_remote_code
            )
        except ModelError as error:
            raise FileError(str(error), "tokenizer_unavailable") from None
        self._settings = settings
        self._claim = claim
        self._spec = claim.source.spec_of(claim.job.spec)
        self._warnings = warnings
        self._tally = Tally()
        self._findings: list[LineError] = []

    def add(self, waiting: Waiting) -> None:
        row, job = waiting.row, self._claim.job
        parsed = parse_row(row, self._spec, self._settings)
        self._warnings.add(row.line, *parsed.remarks)
        try:
            if parsed.error:
                raise parsed.error
            prepared = self._translator.prepare(parsed.endpoint, parsed.body, job.seed, job.owner)
            self._warnings.add(row.line, *prepared.remarks)
            counted = Tally(completed=1, input_tokens=prepared.prompt_tokens)
        except RequestError as error:
            counted = Tally(failed=1)
            if len(self._findings) < MAX_LISTED_ERRORS:
                message = placed(error.message, row.line, self._claim.source.name)
                self._findings.append(LineError(error.code, message, row.line, error.param))
        self._tally = Tally.of([self._tally, counted])

    def plan(self, span: int | None) -> Plan:
        return Plan(span, warnings=self._warnings, checked=self._tally, findings=self._findings)
