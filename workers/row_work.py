"""One leased row's way through a worker: from its stored line to engine requests, and on to its outcome."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from ..engine.pictures import Picture
from ..engine.requests import Request, Result
from ..processes import logs
from ..protocol import strict_json
from ..protocol.errors import RequestError
from ..rows import memos, results
from ..rows.images import urls_in
from ..rows.lines import Row
from ..rows.parsing import ParsedRow, parse_row
from ..rows.result_lines import line_bytes
from ..settings import Settings
from ..stages.answer_cells import answer_cells, cut_of, labels_in
from ..stages.cells import Cells, Record
from ..stages.flows import Flow
from ..stages.operations import seed_of
from ..stages.passages import Passage
from ..stages.recipes import RECIPES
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
    passage: Passage | None = None  # once it has begun
    prepared: Sequence[Prepared] = ()
    requests: Sequence[Request] = ()  # theirs, end to end, as far as this worker can hold them
    sequences: int = 0
    results: dict[int, Result | None] = field(default_factory=dict)  # by engine key, in the requests' order
    unanswered: int = 0
    result_bytes: int = 0  # of those that have come

    @property
    def pictures(self) -> set[Picture]:
        return {picture for request in self.requests for picture in request.images}


@dataclass(frozen=True, slots=True)
class Workshop:
    """What is done to rows before and after the engine. Whatever goes wrong is one row's result."""

    settings: Settings
    translator: Translator
    max_length: int  # that this worker can hold
    encoder_decoder: bool = False

    def begin(
        self, taken: Sequence[tuple[Lease, Leased]], most_images: int | None = None
    ) -> list[RowWork | Outcome]:
        """A row has an outcome at once if it is refused, needs no engine, or is too long for this worker.

        It stops at the row that brings the images to `most_images`, and has an entry for each row so far.
        """
        images: set[str] = set()
        begun: list[RowWork | Outcome] = []
        asked: list[tuple[RowWork, int]] = []
        orders: list[Order] = []
        flows: dict[int, Flow] = {}
        for lease, (row, stored) in taken:
            work, job, stage = self.read(lease, row), lease.job, lease.shard.stage
            try:
                if work.parsed.error:
                    raise work.parsed.error
                if stored and not stage:
                    begun.append(self._reuse(work, stored))
                    continue
                if job.number not in flows:
                    flows[job.number] = Flow.of(job.spec.kind, job.stages, job.provenance)
                flow = flows[job.number]
                cells = Cells(work.parsed, flow.cells_of(work.parsed), self.settings, self.translator)
                work.passage = passage = Passage(flow, cells, stage, stored, job.spec.is_trial)
                passage.go_on(model := job.queue_of(stage))
                if passage.ended or job.stages[passage.stage].model != model:
                    begun.append(self._outcome(work, passage))
                    continue
                own = _orders(work, passage)
            except Exception as error:
                begun.append(self._failed(work, error))
            else:
                asked.append((work, len(own)))
                orders += own
                if most_images:
                    images.update(url for order in own for url in urls_in(order.body))
                    if len(images) >= most_images:
                        break
        prepared = iter(self.translator.prepare_all(orders))
        return begun + [self._fit(work, list(islice(prepared, count))) for work, count in asked]

    def read(self, lease: Lease, row: Row) -> RowWork:
        return RowWork(lease, row, parse_row(row, lease.spec, self.settings))

    def finish(self, work: RowWork) -> Outcome:
        passage, limit, usage = work.passage, self.settings.max_result_bytes, Tally()
        assert passage
        stage = passage.stage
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
            passage.answer(replies)
            passage.go_on(work.lease.job.queue_of(stage))
            outcome = self._outcome(work, passage)
        except Exception as error:
            outcome = self._failed(work, error)
        outcome.usage, outcome.asked = usage, stage
        return outcome

    def _outcome(self, work: RowWork, passage: Passage) -> Outcome:
        fate: Advance | Finished
        try:
            if passage.ended:
                fate = self._finished(work, passage.result())
            else:
                fate = Advance(passage.stage, self._dump(passage.saved()), passage.sequences)
        except Exception as error:  # what the last stage made cannot be stored
            return refuse(work, error, passage.stage - 1)
        row = work.row
        return Outcome(
            work.lease,
            row.index,
            fate,
            len(row.data),
            line=row.line,
            remarks=passage.remarks,
            counts=passage.counts,
        )

    def _failed(self, work: RowWork, error: Exception) -> Outcome:
        """With the records that the stage got, so that a retry repeats none that went before."""
        outcome, passage = refuse(work, error), work.passage
        if passage and passage.stage > work.lease.shard.stage and isinstance(outcome.fate, Failed):
            with suppress(RequestError):
                outcome.fate.records = self._dump(passage.saved())
        return outcome

    def _reuse(self, work: RowWork, line: bytes) -> Outcome:
        fate = self._finished(work, memos.record_in(line))
        fate.result.values()  # raises unless the vectors fit the reply
        return Outcome(work.lease, work.row.index, fate, len(work.row.data), reused=True)

    def _fit(self, work: RowWork, prepared: Sequence[Prepared | Exception]) -> RowWork | Outcome:
        work.prepared = [each for each in prepared if isinstance(each, Prepared)]
        if len(work.prepared) < len(prepared):
            return self._failed(work, next(each for each in prepared if isinstance(each, Exception)))
        work.requests = requests = [request for each in work.prepared for request in each.requests]
        work.sequences = sum(request.sampling.n if request.sampling else 1 for request in requests)
        if _pinned_length(work.lease) > self.max_length:
            if (needed := capacity.least_length(requests, self.encoder_decoder)) > self.max_length:
                return _pass_on(work, needed)
            work.requests = capacity.within(requests, self.max_length, self.encoder_decoder)
        return work

    def _finished(self, work: RowWork, record: Record) -> Finished:
        job = work.lease.job
        if job.spec.schema is not None:
            check_answers(record["reply"], job.spec.schema)
        reply, vectors = self._dump(record["reply"]), record.get("vectors")
        result = results.succeeded(work.parsed, reply, vectors)
        as_stored = not vectors and job.spec.kind != "stages"
        size = line_bytes(job.id, result, work.row, len(reply)) if as_stored else None
        views = (
            (name, view(work.parsed, record["reply"])) for name, view in RECIPES[job.spec.kind].views.items()
        )
        answers = answer_cells(job.spec, record["reply"])
        cut = cut_of(answers, work.passage.told if work.passage else None)
        labels = [] if vectors else [*labels_in(job.spec, answers)]
        return Finished(result, size, {name: cells for name, cells in views if cells}, labels, cut)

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
    passage, first = work.passage, lease.shard.stage
    if stage is None:
        stage = passage.stage if passage else first
    has_stages = lease.spec.kind == "stages" and not work.parsed.error
    named = (stage, lease.job.stages[stage].op) if has_stages else None
    result = results.refused(work.parsed, error, lease.source.name, named)
    size = line_bytes(lease.job.id, result, row, len(result.reply()))
    counts = passage.counts_until(stage - first) if passage else ()
    return Outcome(lease, row.index, Failed(result, size, stage), len(row.data), counts=counts)


def _orders(work: RowWork, passage: Passage) -> list[Order]:
    job, stage, length = work.lease.job, passage.stage, _pinned_length(work.lease)
    seed = job.stages[stage].fields.get("params", {}).get("seed", job.seed)
    row = work.parsed.id or work.row.index
    return [
        Order(endpoint, body, seed_of(seed, row, stage, place), job.owner, length, job.times.created_at)
        for place, (endpoint, body) in enumerate(passage.asks())
    ]


def _pinned_length(lease: Lease) -> int:
    return int(lease.job.provenance[lease.job.queue_of(lease.shard.stage)]["max_length"])


def _pass_on(work: RowWork, length: int) -> Outcome:
    again = Advance(work.lease.shard.stage, None, work.sequences, length)
    return Outcome(work.lease, work.row.index, again, len(work.row.data))


def _tally(usage: Usage) -> Tally:
    return Tally(
        0, 0, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.reasoning_tokens
    )
