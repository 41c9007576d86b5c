"""The one door for jobs, batches, retries and single requests."""

import hashlib
import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from sqlalchemy import Connection

from ..coordinator.passes import Ordering
from ..coordinator.planning import lack_of_room
from ..formats.surveys import Survey
from ..processes.tickets import PLAN_QUEUE, Tickets, model_queue
from ..protocol.errors import RequestError
from ..protocol.jobs import RetryRequest
from ..protocol.states import Status
from ..protocol.warnings import Warnings
from ..rows.lines import Row
from ..rows.spec import JobSpec, Stage
from ..settings import MIB, Settings
from ..store import jobs, models, plans, sources
from ..store.database import Database
from ..store.job_records import Job
from ..store.jobs import NewJob
from ..store.plans import Plan
from ..store.rows import Waiting
from .retries import changed, check_retry
from .staging import restaged
from .unserved import unserved
from .urls import check_unreserved

log = logging.getLogger(__name__)

# Up to here a job is planned as it is accepted, so it never waits for the coordinator.
SMALL_JOB_ROWS = 1000
SMALL_JOB_BYTES = 4 * MIB


class Intake:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.settings = settings
        self.database = database
        self._tickets = Tickets(settings)

    def submit(self, new: NewJob, inline_rows: Sequence[bytes] = ()) -> Job:
        """Commit the job with its rows, or with none if they are in files, and then tell whoever is next."""
        live_workers = self.require_models(new.stages)
        chosen = new.spec.chosen(len(inline_rows))
        given = [Waiting(Row(index, index + 1, inline_rows[index])) for index in chosen]
        small = 0 < len(given) <= SMALL_JOB_ROWS and sum(map(len, inline_rows)) <= SMALL_JOB_BYTES
        with ExitStack() as cleanup:
            plan = self._plan(new, given, cleanup) if small and not new.terms.dry_run else None
            with self.database.write() as connection:
                if earlier := jobs.repeated(connection, new.owner, new.idempotency_key, new.request_hash):
                    return earlier
                self._check_room(connection, new.owner, len(given) or 1)
                if new.terms.output_url:
                    check_unreserved(connection, new.terms.output_url)
                job = self._create(connection, new, given, plan, len(inline_rows))
        self._announce(job, max(live_workers[:1], default=1))
        log.info("job accepted", extra={"job": job.id, "owner": job.owner, "model": job.spec.model})
        return job

    def call(self, new: NewJob, row: bytes) -> Job:
        """A single request. It is on no line of a file, and waits for neither a planner nor a worker."""
        if not (model := self._require(new.stages[0])).ready:
            raise unserved(model)
        given = [Waiting(Row(0, 0, row))]
        with ExitStack() as cleanup:
            plan = self._plan(new, given, cleanup)
            with self.database.write() as connection:
                job = self._create(connection, new, given, plan)
        self._announce(job, model.live_workers)
        return job

    def retry(
        self,
        owner: str,
        job_id: str,
        outranks: bool = False,
        key: str | None = None,
        changes: RetryRequest | None = None,
    ) -> Job:
        """A new job of the rows that failed or never ran, with their indices and seeds."""
        changes = changes or RetryRequest()
        asked = json.dumps(
            ["retry", job_id, changes.model_dump(exclude=None if changes.stages else {"stages"})],
            sort_keys=True,
        )
        digest = hashlib.sha256(asked.encode()).hexdigest() if key else None
        spec, stages = self.revised(jobs.get(self.database, owner, job_id), changes)
        with self.database.write() as connection:
            old = jobs.find(connection, owner, job_id, lock=True)
            if earlier := jobs.repeated(connection, owner, key, digest):
                return earlier
            check_retry(old)
            self._check_room(connection, owner, old.total - old.completed)
            terms = replace(
                old.terms, retry_of=old.id, output_url=None, tier=tier_of(old.terms.priority, outranks)
            )
            window_seconds = old.times.expires_at and old.times.expires_at - old.times.created_at
            copies = sources.for_retry(connection, old.number)
            new = NewJob(owner, spec, stages, terms, copies, window_seconds, key, digest, seed=old.seed)
            job = self._create(connection, new, [], None)
        self._announce(job)
        log.info("job accepted", extra={"job": job.id, "owner": job.owner, "model": job.spec.model})
        return job

    def revised(self, old: Job, changes: RetryRequest) -> tuple[JobSpec, Sequence[Stage]]:
        """What a retry of `old` runs."""
        if old.spec.kind == "stages":
            spec, stages = restaged(self.settings, self.database, old, changes)
        else:
            spec, stages = changed(old, changes, self.settings.max_n)
        self.require_models([stage for stage in stages if stage.param in changes.params])
        return spec, stages

    def require_models(self, stages: Sequence[Stage]) -> list[int]:
        return [self._require(stage).live_workers for stage in stages if stage.model]

    def close(self) -> None:
        self._tickets.close()

    def _plan(self, new: NewJob, given: Sequence[Waiting], cleanup: ExitStack) -> Plan:
        ordering = cleanup.enter_context(
            closing(Ordering(self.settings, new.spec, Warnings(), Survey(), stages=new.stages))
        )
        for waiting in given:
            ordering.add(waiting)
        return ordering.plan(len(given))

    def _create(
        self, connection: Connection, new: NewJob, given: Sequence[Waiting], plan: Plan | None, span: int = 1
    ) -> Job:
        job = jobs.create(connection, new)
        if job is None:  # its twin was quicker
            twin = jobs.repeated(connection, new.owner, new.idempotency_key, new.request_hash)
            assert twin is not None
            return twin
        if given:
            return plans.add_inline(connection, job, [waiting.row for waiting in given], plan, span)
        sources.add(connection, job.number, new.sources, new.spec.needs_first_pass)
        return job

    def _require(self, stage: Stage) -> models.Model:
        model = models.require(self.database, stage.model or "")
        if stage.kind not in (None, model.kind):
            message = f"{model.name} is a model for {model.kind}, and this needs one for {stage.kind}"
            param = f"params.{stage.param}" if stage.param else "model"
            raise RequestError(message, code="wrong_model_kind", param=param)
        return model

    def _check_room(self, connection: Connection, owner: str, new_rows: int) -> None:
        if message := lack_of_room(self.settings, connection, owner, new_rows):
            raise RequestError(
                message, status_code=429, code="too_many_queued_rows", headers={"Retry-After": "30"}
            )

    def _announce(self, job: Job, live_workers: int = 1) -> None:
        if job.status is Status.IN_PROGRESS:
            self._tickets.offer(model_queue(job.spec.model), live_workers)
        else:
            self._tickets.offer(PLAN_QUEUE)


def tier_of(priority: int, outranks: bool) -> int:
    """Only the priorities of a key that outranks others count beyond its owner's own jobs."""
    return -priority if outranks else 0
