"""The store and the planner in one process, with the test playing the workers."""

import functools
import json
from dataclasses import replace

from batchyard.api.intake import Intake
from batchyard.coordinator.planning import plan_next
from batchyard.rows.results import Result
from batchyard.rows.spec import JobSpec
from batchyard.store import jobs, models, results, shards, tables
from batchyard.store.jobs import NewJob
from batchyard.store.results import Outcome, Tokens
from batchyard.store.workers import Worker
from batchyard.translation import Translator
from batchyard.workers import row_work
from sqlalchemy import func, select, update
from support.stand_in import StandIn, tokenizer_files

OWNER = "owner"
SPEC = JobSpec("generation", "writer", "/v1/completions")
WRITER = Worker("worker_1", "writer", StandIn().info.fingerprint, 4096)
JUDGE = Worker("worker_2", "judge", StandIn("reward").info.fingerprint, 4096)


class Yard:
    def __init__(self, settings, database, **changes):
        self.settings = settings.model_copy(update={"shard_rows": 4, **changes})
        self.database = database
        self.intake = Intake(self.settings, database)
        models.register(database, "writer", StandIn().info, tokenizer_files())
        models.register(database, "judge", StandIn("reward").info, tokenizer_files())

    def submit(self, rows, spec=SPEC, **options):
        """`rows` is a list, or how many to make up."""
        rows = [{"prompt": f"row {index}"} for index in range(rows)] if isinstance(rows, int) else rows
        return self.intake.submit(NewJob(OWNER, spec, **options), [json.dumps(row).encode() for row in rows])

    def best_of_n(self, rows):
        return self.submit(rows, replace(SPEC, kind="best_of_n", params={"n": 2}, reward_model="judge"))

    def job(self, job):
        return jobs.get(self.database, OWNER, job.id)

    def claim(self, room=1, worker=WRITER, held=None):
        return shards.claim(self.database, worker, held or {}, room, 60)

    def answer(self, *leases, failing=()):
        return results.commit(self.database, [each for lease in leases for each in outcomes(lease, failing)])

    def work(self, *leases):
        return work_on(self.settings, leases)

    def run(self, job):
        """The job, once every model has run all that is queued."""
        while plan_next(self.settings, self.database):
            pass
        for worker in (WRITER, JUDGE):
            results.commit(self.database, self.work(*self.claim(10_000, worker)))
        return self.job(job)

    def change(self, table, **values):
        with self.database.write() as connection:
            connection.execute(update(table).values(values))

    def expire_leases(self):
        for table in (tables.shards, tables.jobs):
            self.change(table, lease_expires_at=1)

    def records(self, table):
        with self.database.read() as connection:
            return connection.execute(select(table).order_by(*table.primary_key)).all()

    def count(self, table):
        with self.database.read() as connection:
            return connection.scalar(select(func.count()).select_from(table))


def work_on(settings, leases):
    """The outcomes that a worker on the stand-in engine makes of these leases' rows."""
    return [_work(settings, lease, row, stored) for lease in leases for row, stored in lease.rows]


def _work(settings, lease, row, stored):
    job = lease.job
    model = job.reward_model if stored else job.model
    translator, engine = _stand_in(model, job.provenance[model]["kind"])
    work = row_work.begin(settings, translator, lease, row, stored)
    if isinstance(work, Outcome):
        return work
    work.results = {
        key: engine.answer(request, bytes(request.token_ids)) for key, request in enumerate(work.requests)
    }
    return row_work.finish(settings, translator, work)


@functools.cache
def _stand_in(model, kind):
    return Translator(model, StandIn(kind).info, tokenizer_files(), max_n=8), StandIn(kind)(None)


def indices(*leases):
    return [row.index for lease in leases for row, _ in lease.rows]


def outcomes(lease, failing=()):
    """Each result's line is the token of the lease that wrote it."""
    return [
        Outcome(
            lease, index, Result(index, lease.token.encode(), "bad" if index in failing else None), Tokens(3)
        )
        for index in indices(lease)
    ]
