"""One leased row's way through a worker: from its stored line to engine requests, and on to its outcome."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from ..engine.requests import Request, Result
from ..processes import logs
from ..protocol import strict_json
from ..protocol.errors import RequestError
from ..rows import memos, results
from ..rows.lines import Row
from ..rows.parsing import ParsedRow, parse_row
from ..rows.result_lines import line_bytes
from ..settings import Settings
from ..stages.operations import OPERATIONS, seed_of
from ..stages.recipes import RECIPES
from ..stages.records import Records
from ..stages.typed_answers import check_answers
from ..store.job_records import Tally
from ..store.leases import Lease, Leased
from ..store.outcomes import Advance, Failed, Finished, Outcome
from ..translation import Order, Prepared, Translator, Usage
from . import capacity, result_sizes

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class RowWork:
    lease: Lease
    row: Row
    parsed: ParsedRow
    records: Records = ()
    prepared: Sequence[Prepared] = ()
    requests: Sequence[Request] = ()  # theirs, end to end, as far as this worker can hold them
    sequences: int = 0
    results: dict[int, Result | None] = field(default_factory=dict)  # by engine key, in the requests' order
    unanswered: int = 0
    result_bytes: int = 0  # of those that have come


@dataclass(frozen=True, slots=True)
class Workshop:
    """What is done to rows before and after the engine. Whatever goes wrong is one row's result."""

    settings: Settings
    translator: Translator
    max_length: int  # that this worker can hold
    encoder_decoder: bool = False

    def begin(self, taken: Sequence[tuple[Lease, Leased]]) -> list[RowWork | Outcome]:
        """A row has an outcome at once if it is refused, answered by a memo, or too long for this worker."""
        begun: list[RowWork | Outcome] = []
        asked: list[tuple[RowWork, int]] = []
        orders: list[Order] = []
        for lease, (row, stored) in taken:
            work = self.read(lease, row)
            try:
                if work.parsed.error:
                    raise work.parsed.error
                if stored and not lease.shard.stage:
                    begun.append(self._reuse(work, stored))
                    continue
                work.records = strict_json.load_own(stored) if stored else ()
                own = _orders(work)
            except Exception as error:
                begun.append(refuse(work, error))
            else:
                asked.append((work, len(own)))
                orders += own
        prepared = iter(self.translator.prepare_all(orders))
        return begun + [self._fit(work, list(islice(prepared, count))) for work, count in asked]

    def read(self, lease: Lease, row: Row) -> RowWork:
        return RowWork(lease, row, parse_row(row, lease.spec, self.settings))

    def finish(self, work: RowWork) -> Outcome:
        stage, limit = work.lease.shard.stage, self.settings.max_result_bytes
        usage = Tally()
        try:
            if work.result_bytes > limit:
                raise result_sizes.too_large(limit)
            answers = [result for result in work.results.values() if result]
            asked = [request for each in work.prepared for request in each.requests]
            if capacity.cut_short(asked, work.requests, answers):
                return _pass_on(work, self.max_length + 1)
            left = iter(answers)
            replies = [
                self.translator.reply(each, [*islice(left, len(each.requests))]) for each in work.prepared
            ]
            usage = Tally.of([usage, *(_tally(reply.usage) for reply in replies)])
            stages = work.lease.job.stages
            records, remarks = OPERATIONS[stages[stage].op].apply(work.parsed, work.records, replies)
            while (stage := stage + 1) < len(stages) and stages[stage].model is None:
                records, more = OPERATIONS[stages[stage].op].apply(work.parsed, records, ())
                remarks = (*remarks, *more)
            following, stage = stage, stage - 1
            fate = (
                self._finished(work, records)
                if following == len(stages)
                else self._advance(work, records, following)
            )
        except Exception as error:
            return replace(refuse(work, error, stage), usage=usage)
        return Outcome(work.lease, work.row.index, fate, len(work.row.data), usage, work.row.line, remarks)

    def _reuse(self, work: RowWork, line: bytes) -> Outcome:
        fate = self._finished(work, [memos.record_in(line)])
        fate.result.values()  # raises unless the vectors fit the reply
        return Outcome(work.lease, work.row.index, fate, len(work.row.data), reused=True)

    def _fit(self, work: RowWork, prepared: Sequence[Prepared | Exception]) -> RowWork | Outcome:
        work.prepared = [each for each in prepared if isinstance(each, Prepared)]
        if len(work.prepared) < len(prepared):
            return refuse(work, next(each for each in prepared if isinstance(each, Exception)))
        work.requests = requests = [request for each in work.prepared for request in each.requests]
        work.sequences = sum(request.sampling.n if request.sampling else 1 for request in requests)
        if _pinned_length(work.lease) > self.max_length:
            if (needed := capacity.least_length(requests, self.encoder_decoder)) > self.max_length:
                return _pass_on(work, needed)
            work.requests = capacity.within(requests, self.max_length, self.encoder_decoder)
        return work

    def _advance(self, work: RowWork, records: Records, stage: int) -> Advance:
        return Advance(stage, self._dump(records), max(work.sequences, len(records)))

    def _finished(self, work: RowWork, records: Records) -> Finished:
        [record], job = records, work.lease.job
        if job.spec.schema is not None:
            check_answers(record["reply"], job.spec.schema)
        reply, vectors = self._dump(record["reply"]), record.get("vectors")
        result = results.succeeded(work.parsed, reply, vectors)
        size = None if vectors else line_bytes(job.id, result, work.row, len(reply))
        views = (
            (name, view(work.parsed, record["reply"])) for name, view in RECIPES[job.spec.kind].views.items()
        )
        return Finished(result, size, {name: cells for name, cells in views if cells})

    def _dump(self, value: object) -> bytes:
        if len(data := strict_json.dumps(value)) > self.settings.max_result_bytes:
            raise result_sizes.too_large(self.settings.max_result_bytes)
        return data


def refuse(work: RowWork, error: Exception, stage: int | None = None) -> Outcome:
    lease, row = work.lease, work.row
    if not isinstance(error, RequestError):
        log.error("a row failed", extra={"job": lease.job.id, "row": row.index, "error": logs.origin(error)})
        message = f"the row could not be processed ({type(error).__name__}); the worker's log has more"
        error = RequestError(message, status_code=500, code="internal_error")
    result = results.refused(work.parsed, error, lease.source.name)
    size = line_bytes(lease.job.id, result, row, len(result.reply()))
    failed = Failed(result, size, lease.shard.stage if stage is None else stage)
    return Outcome(lease, row.index, failed, len(row.data))


def _orders(work: RowWork) -> list[Order]:
    job, stage, length = work.lease.job, work.lease.shard.stage, _pinned_length(work.lease)
    asks = OPERATIONS[job.stages[stage].op].ask(work.parsed, work.records)
    return [
        Order(
            endpoint,
            body,
            seed_of(job.seed, work.parsed.id or work.row.index, stage, place),
            job.owner,
            length,
        )
        for place, (endpoint, body) in enumerate(asks)
    ]


def _pinned_length(lease: Lease) -> int:
    job = lease.job
    return int(job.provenance[job.stages[lease.shard.stage].model or ""]["max_length"])


def _pass_on(work: RowWork, length: int) -> Outcome:
    again = Advance(work.lease.shard.stage, None, work.sequences, length)
    return Outcome(work.lease, work.row.index, again, len(work.row.data))


def _tally(usage: Usage) -> Tally:
    return Tally(
        0, 0, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.reasoning_tokens
    )
