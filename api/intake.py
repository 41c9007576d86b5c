"""The one door for jobs, batches, retries and synchronous calls. It runs in the API's process."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext

from sqlalchemy import Connection

from ..coordinator.planning import lack_of_room, make_plan
from ..processes.tickets import PLAN_QUEUE, Tickets, model_queue
from ..protocol.errors import RequestError
from ..protocol.states import Status
from ..protocol.warnings import Warnings
from ..rows.lines import Row
from ..rows.spec import JobSpec
from ..settings import MIB, Settings
from ..store import jobs, models, plans, rows
from ..store.database import Database
from ..store.jobs import Job, NewJob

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
        """Commit the job with its rows, or with none if they are in a file, and then tell whoever is next."""
        live_workers = self._check_models(new.spec)
        if new.synchronous and not live_workers:
            message = f"no worker for {new.spec.model} is running; start one, or submit a job, which waits"
            raise RequestError(message, status_code=503, code="no_worker", headers={"Retry-After": "10"})
        given = [Row(index, index + 1, data) for index, data in enumerate(inline_rows)]
        small = 0 < len(given) <= SMALL_JOB_ROWS and sum(map(len, inline_rows)) <= SMALL_JOB_BYTES
        plan_here = new.synchronous or (small and not new.dry_run)
        with (
            make_plan(self.settings, new.spec, given, Warnings()) if plan_here else nullcontext() as plan,
            self.database.write() as connection,
        ):
            job = jobs.repeated(connection, new.owner, new.idempotency_key, new.request_hash)
            if job:
                return job
            if not new.synchronous:
                self._check_room(connection, new.owner, len(given) or 1)
            job = jobs.create(connection, new)
            if job is None:  # its twin was quicker
                job = jobs.repeated(connection, new.owner, new.idempotency_key, new.request_hash)
                assert job is not None
                return job
            rows.add(connection, job, given)
            if plan:
                job = plans.finish(connection, job, plan)
        self._announce(job, live_workers)
        return job

    def retry(self, owner: str, job_id: str) -> Job:
        """A new job of the rows that failed or never ran, with their indices and seeds."""
        with self.database.write() as connection:
            old = jobs.find(connection, owner, job_id, lock=True)
            if obstacle := _obstacle_to_retry(old):
                raise RequestError(f"{old.id} {obstacle}", code="nothing_to_retry")
            self._check_room(connection, owner, old.total - old.completed)
            new = NewJob(
                owner,
                old.spec,
                input_file_id=old.input_file_id,
                priority=old.priority,
                webhook_url=old.webhook_url,
                completion_window=old.completion_window,
                window_seconds=old.expires_at and old.expires_at - old.created_at,
                metadata=old.metadata,
                output_expires_seconds=old.output_expires_seconds,
                retry_of=old.id,
                seed=old.seed,
            )
            job = jobs.create(connection, new)
            assert job is not None
            rows.copy_unanswered(connection, old, job)
        self._announce(job)
        return job

    def close(self) -> None:
        self._tickets.close()

    def _check_models(self, spec: JobSpec) -> int:
        """Return how many live workers the job's first stage has."""
        if spec.reward_model:
            self._require(spec.reward_model, "reward", "params.reward_model")
        if spec.batch and not spec.model:  # validation will fail it, naming the lines
            return 0
        return self._require(spec.model, "generation" if spec.kind == "best_of_n" else spec.kind, "model")

    def _require(self, name: str, kind: str, param: str) -> int:
        model = models.require(self.database, name)
        if model.kind != kind:
            message = f"{name} is a model for {model.kind}, and this needs one for {kind}"
            raise RequestError(message, code="wrong_model_kind", param=param)
        return model.live_workers

    def _check_room(self, connection: Connection, owner: str, new_rows: int) -> None:
        if message := lack_of_room(self.settings, connection, owner, new_rows):
            raise RequestError(
                message, status_code=429, code="too_many_queued_rows", headers={"Retry-After": "30"}
            )

    def _announce(self, job: Job, live_workers: int = 1) -> None:
        if job.status is Status.IN_PROGRESS:
            self._tickets.offer(model_queue(job.model), live_workers)
        else:
            self._tickets.offer(PLAN_QUEUE)
        if not job.synchronous:
            log.info("job accepted", extra={"job": job.id, "owner": job.owner, "model": job.model})


def _obstacle_to_retry(job: Job) -> str | None:
    if not job.status.ended:
        return f"is {job.status}; wait for its end, or cancel it"
    if job.dry_run:
        return "was a dry run; submit it again without dry_run"
    if job.status is Status.FAILED:
        return "failed before any row ran; mend its input and submit it again"
    return "has no failed or unfinished row" if job.completed == job.total else None
