"""The store and the planner in one process, with the test playing the workers."""

import functools
import json
from dataclasses import fields, replace

from batchyard.api.intake import Intake
from batchyard.coordinator.planning import plan_next
from batchyard.rows.results import RowResult, pack
from batchyard.rows.spec import JobSpec
from batchyard.stages.recipes import stages_for
from batchyard.store import jobs, leases, models, results, tables
from batchyard.store.job_records import Tally, Terms
from batchyard.store.jobs import NewJob
from batchyard.store.outcomes import Failed, Finished, Outcome
from batchyard.store.shares import Room
from batchyard.store.workers import Worker
from batchyard.translation import Translator
from batchyard.workers.row_work import Workshop
from sqlalchemy import func, select, update
from support.stand_in import StandIn, tokenizer_files

OWNER = "owner"
SPEC = JobSpec("generation", "writer", "/v1/completions")
BEST_OF_N = replace(SPEC, kind="best_of_n", params={"n": 2})
WRITER = Worker("worker_1", "writer", StandIn().info.fingerprint, 4096)
JUDGE = Worker("worker_2", "judge", StandIn("reward").info.fingerprint, 4096)


class Yard:
    def __init__(self, settings, database, **changes):
        self.settings = settings.model_copy(update={"shard_rows": 4, **changes})
        self.database = database
        self.intake = Intake(self.settings, database)
        self.served_at = {}
        models.register(database, "writer", StandIn().info, tokenizer_files())
        models.register(database, "judge", StandIn("reward").info, tokenizer_files())

    def submit(self, rows, spec=SPEC, owner=OWNER, **options):
        """`rows` is a list, or how many to make up. `options` are a NewJob's, or its Terms'."""
        rows = [{"prompt": f"row {index}"} for index in range(rows)] if isinstance(rows, int) else rows
        terms = Terms(**{each.name: options.pop(each.name) for each in fields(Terms) if each.name in options})
        stages = stages_for(spec.kind, spec.model, spec.params | {"reward_model": "judge"})
        new = NewJob(owner, spec, stages, terms, **options)
        return self.intake.submit(new, [json.dumps(row).encode() for row in rows])

    def best_of_n(self, rows):
        return self.submit(rows, BEST_OF_N)

    def job(self, job):
        return jobs.get(self.database, job.owner, job.id)

    def claim(self, room=1, worker=WRITER, held=(), room_bytes=2**30):
        """`held` is the leases that the worker has already."""
        room = Room(room, room_bytes, [lease.shard for lease in held], self.served_at)
        claimed = leases.claim(self.database, [worker], room, 60)
        for lease in claimed:
            self.served_at[lease.shard.owner] = max(self.served_at.values(), default=0) + 1
        return claimed

    def commit(self, made):
        return results.commit(self.database, made, self.settings.shard_rows)

    def answer(self, *claimed, failing=()):
        return self.commit([each for lease in claimed for each in outcomes(lease, failing)])

    def work(self, *claimed):
        return work_on(self.settings, claimed)

    def plan(self):
        while plan_next(self.settings, self.database):
            pass

    def run(self, job):
        """The job, once every model has run all that is queued."""
        self.plan()
        for worker in (WRITER, JUDGE):
            while claimed := self.claim(10_000, worker):
                self.commit(self.work(*claimed))
        return self.job(job)

    def change(self, table, **values):
        with self.database.write() as connection:
            connection.execute(update(table).values(values))

    def expire_leases(self):
        for table in (tables.shards, tables.sources):
            self.change(table, lease_expires_at=1)

    def records(self, table):
        with self.database.read() as connection:
            return connection.execute(select(table).order_by(*table.primary_key)).all()

    def count(self, table):
        with self.database.read() as connection:
            return connection.scalar(select(func.count()).select_from(table))


def work_on(settings, claimed, max_length=4096):
    """The outcomes that a worker on the stand-in engine makes of these leases' rows."""
    made = []
    for lease in claimed:
        model = lease.job.queue_of(lease.shard.stage)
        translator, engine = _stand_in(model, lease.job.provenance[model]["kind"])
        workshop = Workshop(settings, translator, max_length)
        for work in workshop.begin([(lease, leased) for leased in lease.rows]):
            if not isinstance(work, Outcome):
                answers = (engine.answer(request, bytes(request.token_ids)) for request in work.requests)
                work.results = dict(enumerate(answers))
            made.append(work if isinstance(work, Outcome) else workshop.finish(work))
    return sorted(made, key=lambda outcome: outcome.index)


@functools.cache
def _stand_in(model, kind):
    return Translator(model, StandIn(kind).info, tokenizer_files(), max_n=8), StandIn(kind)(None)


def indices(*claimed):
    return [row.index for lease in claimed for row, _ in lease.rows]


def outcomes(lease, failing=()):
    """Each result's reply is the token of the lease that wrote it."""

    def fate(index):
        result = RowResult(
            index, 200, "bad" if index in failing else None, None, None, pack(lease.token.encode())
        )
        return Failed(result, 1, lease.shard.stage) if index in failing else Finished(result, 1, {})

    return [Outcome(lease, index, fate(index), usage=Tally(input_tokens=3)) for index in indices(lease)]
