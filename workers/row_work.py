"""One leased row's way through a worker: from its stored line to engine requests, and on to its outcome."""

import hashlib
import json
import logging
from dataclasses import dataclass, field
from typing import Any, Self

from ..engine.requests import Request, Result
from ..processes import logs
from ..protocol import strict_json
from ..protocol.errors import RequestError
from ..protocol.limits import past_limit
from ..rows import results
from ..rows.lines import Row
from ..rows.parsing import ParsedRow, parse_row
from ..settings import Settings
from ..stages import best_of_n
from ..store.results import Outcome, Tokens
from ..store.shards import Lease
from ..translation import Prepared, Translator

log = logging.getLogger(__name__)


def row_seed(job_seed: int, index: int) -> int:
    """Copies of a prompt get different answers, and a rerun or a retry gets the same ones."""
    return int.from_bytes(hashlib.sha256(f"{job_seed}:{index}".encode()).digest()[:8]) >> 1


@dataclass(frozen=True, slots=True)
class Candidates:
    """The reply of best-of-n's first stage."""

    body: dict[str, Any]
    tokens: Tokens

    def dump(self) -> bytes:
        return strict_json.dumps({"body": self.body, "tokens": self.tokens._asdict()})

    @classmethod
    def load(cls, data: bytes) -> Self:
        stored = json.loads(data)
        return cls(stored["body"], Tokens(**stored["tokens"]))


@dataclass(slots=True, eq=False)
class RowWork:
    lease: Lease
    parsed: ParsedRow
    prepared: Prepared
    candidates: Candidates | None  # only in best-of-n's second stage
    results: dict[int, Result | None] = field(default_factory=dict)  # by engine key, in the requests' order
    unanswered: int = 0
    lone_crashes: int = 0

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.prepared.requests

    @property
    def sequences(self) -> int:
        return sum(request.sampling.n if request.sampling else 1 for request in self.requests)


def begin(
    settings: Settings, translator: Translator, lease: Lease, row: Row, stored: bytes | None
) -> RowWork | Outcome:
    """An outcome at once if the row is refused."""
    job = lease.job
    parsed = parse_row(row, job.spec, settings)
    if parsed.error:
        return refuse(lease, parsed, parsed.error)
    try:
        candidates = Candidates.load(stored) if stored else None
        if candidates:
            prepared = translator.prepare(
                "/v1/rewards", best_of_n.scoring_body(parsed.body, candidates.body), 0, job.owner
            )
        else:
            prepared = translator.prepare(
                parsed.endpoint, parsed.body, row_seed(job.seed, row.index), job.owner
            )
    except Exception as error:
        return refuse(lease, parsed, error)
    return RowWork(lease, parsed, prepared, candidates)


def finish(settings: Settings, translator: Translator, work: RowWork) -> Outcome:
    outcome, limit = _answer(translator, work), settings.max_result_bytes
    if outcome.size <= limit:
        return outcome
    message = past_limit(
        "the result has too many bytes, so ask for less in one row", "max_result_bytes", limit
    )
    return refuse(work.lease, work.parsed, RequestError(message, code="result_too_large"))


def _answer(translator: Translator, work: RowWork) -> Outcome:
    job, parsed = work.lease.job, work.parsed
    try:
        reply = translator.reply(work.prepared, [result for result in work.results.values() if result])
        body, usage, remarks = reply.body, reply.usage, reply.remarks
        tokens = Tokens(
            usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, usage.reasoning_tokens
        )
        if work.candidates:  # the job counts what its results show: the first stage's tokens
            body, tokens = best_of_n.ranked(work.candidates.body, body), work.candidates.tokens
            remarks = best_of_n.scoring_remarks(body, remarks)
        elif job.reward_model:
            return Outcome(
                work.lease, parsed.index, Candidates(body, tokens).dump(), Tokens(), parsed.line, remarks
            )
        return Outcome(
            work.lease, parsed.index, results.succeeded(job.id, parsed, body), tokens, parsed.line, remarks
        )
    except Exception as error:
        return refuse(work.lease, parsed, error)


def refuse(lease: Lease, parsed: ParsedRow, error: Exception) -> Outcome:
    """Whatever went wrong, it is this row's result and no other's."""
    job = lease.job
    if not isinstance(error, RequestError):
        log.error("a row failed", extra={"job": job.id, "row": parsed.index, "error": logs.origin(error)})
        message = f"the row could not be processed ({type(error).__name__}); the worker's log has more"
        error = RequestError(message, status_code=500, code="internal_error")
    return Outcome(lease, parsed.index, results.refused(job.id, parsed, error, name_line=not job.synchronous))
