"""Faults on PostgreSQL and Redis, with real processes around stand-in engines. Two workers race for each job.

Each fault strikes a plain job, and a job of three stages on two models.
`--fault-rounds N` repeats each with N seeds, which choose the moment of the fault and the rows that it hits.
"""

import itertools
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import httpx2
import pytest
from batchyard.processes.tickets import PLAN_QUEUE, celery_app, model_queue
from batchyard.store import tables
from sqlalchemy import exists, select, text
from support.forking import ForkedStack
from support.receiver import Receiver
from support.servers import Postgres, Redis, wait_for
from support.trials import Trial, answer, cached_tokens, engine_of, is_gone, three_stages

pytestmark = pytest.mark.timeout(300)

ENGINE = {"step_seconds": 0.04, "capacity": 8}
TIMING = {"lease_seconds": 2, "hang_seconds": 2, "sweep_seconds": 0.2, "webhook_retry_seconds": 0.2}


class Site:
    """One stack for all the tests. Each leaves it running, so each also shows that it survived the others."""

    def __init__(self, stack, receiver, postgres, redis, staged):
        self.staged, self.rows = staged, 60 if staged else 200
        self.stack, self.postgres, self.redis = stack, postgres, redis
        self.gate, self.pause = stack.folder / "gate", stack.folder / "pause"
        self.api, self.coordinator = stack.start_api(), stack.start_coordinator()
        self.workers = {}  # with the mark that each puts on its answers
        self._marks = itertools.count(1)
        self.start_workers()
        self.judge = self.start_judge() if staged else None
        stack.wait_until_ready("model", *["judge"] * staged)
        prompts = [f"row {index}" for index in range(self.rows - 1)] + ["HOLD"]
        work = {"stages": three_stages("model", "judge")} if staged else {"model": "model"}
        self.trial = Trial(stack, receiver, prompts, **work, params={"seed": 7, "max_tokens": 8})

    def start_judge(self):
        files = {"pause": str(self.stack.folder / "judge-pause"), "pulse": str(self._pulse("judge"))}
        return self.stack.start_stand_in("judge", kind="reward", **files)

    @contextmanager
    def busy_judge(self):
        """A job with rows in the judge's engine, which answers none of them in the block."""
        for path in (pause := self.stack.folder / "judge-pause", self._pulse("judge")):
            path.write_bytes(b"")
        try:
            job_id = self.trial.submit()
            self.stack.wait_for(lambda: self._pulse("judge").stat().st_size, "rows in the judge's engine")
            yield job_id
        finally:
            pause.unlink()

    def start_workers(self):
        while len(self.workers) < 2:
            mark = next(self._marks)
            files = {"gate": str(self.gate), "pause": str(self.pause), "pulse": str(self._pulse(mark))}
            self.workers[self.stack.start_stand_in("model", **ENGINE, mark=mark, **files)] = mark

    def remove(self, worker):
        self.stack.kill(worker)
        del self.workers[worker]

    def busy_worker(self):
        """One whose engine has rows. No engine answers another until `midway` ends or `pause` is removed."""
        self._hold_engines()
        return self.stack.wait_for(lambda: next(filter(self._has_rows, self.workers), None), "a busy worker")

    @contextmanager
    def midway(self, seed):
        """A job with results from both workers. Thanks to its last row, it cannot end in the block."""

        def begun():
            if self.staged:  # whose results have no marks
                return self.stack.get(f"/v1/jobs/{job_id}")["request_counts"]["completed"] >= rows
            marks = list(map(cached_tokens, self.stack.follow_cursor(job_id)))
            return len(marks) >= rows and {*marks} == {*self.workers.values()}

        rows = random.Random(seed).randrange(1, self.rows - 40)
        self.gate.touch()
        self._hold_engines()
        try:
            job_id = self.trial.submit()
            self.stack.wait_for(lambda: all(map(self._has_rows, self.workers)), "rows in both engines")
            self.pause.unlink()
            self.stack.wait_for(begun, "results from both workers")
            yield job_id
        finally:
            self.pause.unlink(missing_ok=True)
            self.gate.unlink()

    def _hold_engines(self):
        for path in (self.pause, *map(self._pulse, self.workers.values())):
            path.write_bytes(b"")

    def _has_rows(self, worker):
        return self._pulse(self.workers[worker]).stat().st_size > 0

    def _pulse(self, mark):
        return self.stack.folder / f"pulse-{mark}"

    def sql(self, statement):
        with self.stack.database.write() as connection:
            connection.execute(text(statement))

    def has(self, *conditions):
        with self.stack.database.read() as connection:
            return connection.scalar(select(exists().where(*conditions)))

    def cancel(self, job_id):
        self.stack.client.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()

    def expire(self, job_id):
        self.sql(f"UPDATE jobs SET expires_at = created_at WHERE id = '{job_id}'")

    def engines_are_empty(self):
        pids = {worker.pid for worker in self.workers}
        listed = self.stack.get("/v1/workers")["data"]
        return not any(worker["stats"]["running"] for worker in listed if worker["pid"] in pids)

    @contextmanager
    def expecting_log(self, words):
        before = self.stack.log().count(words)
        yield
        self.stack.wait_for(lambda: self.stack.log().count(words) > before, words)


@pytest.fixture(scope="module", params=["stages", "plain"])
def site(request, tmp_path_factory):
    redis = Redis()  # not the session's servers, since these get killed
    request.addfinalizer(redis.stop)
    postgres = Postgres()
    request.addfinalizer(postgres.remove)
    urls = {"database_url": postgres.new_url(), "broker_url": redis.new_url(), "webhook_allow": "127.0.0.1"}
    with (
        Receiver() as receiver,
        ForkedStack(tmp_path_factory.mktemp("site"), shard_rows=8, **urls, **TIMING) as stack,
    ):
        yield Site(stack, receiver, postgres, redis, staged=request.param == "stages")
        assert "row 1" not in stack.log()  # no fault may bring a prompt into the log


def test_a_killed_worker_loses_no_row_and_takes_its_engine_along(site, fault_seed):
    with site.midway(fault_seed) as job_id:
        engine = engine_of(worker := site.busy_worker())
        worker.kill()
        wait_for(lambda: is_gone(engine), "the engine's end")
        site.remove(worker)
        site.start_workers()
    site.trial.verify(job_id)


@pytest.mark.parametrize("site", ["stages"], indirect=True)
@pytest.mark.parametrize("part", ["worker", "engine"])
def test_a_crash_at_the_second_stage_repeats_nothing_of_the_first(site, part):
    with site.busy_judge() as job_id:
        if part == "engine":
            engine_of(site.judge).kill()
        else:
            site.stack.kill(site.judge)
            site.judge = site.start_judge()
    site.trial.verify(job_id)


def test_a_killed_engine_is_started_again(site, fault_seed):
    with site.midway(fault_seed) as job_id:
        engine_of(site.busy_worker()).kill()
    site.trial.verify(job_id)


def test_a_hung_engine_is_replaced(site, fault_seed):
    with site.expecting_log("made no step"), site.midway(fault_seed) as job_id:
        engine_of(site.busy_worker()).suspend()
    site.trial.verify(job_id)


def test_a_worker_frozen_past_its_lease_doubles_no_row_when_it_resumes(site, fault_seed):
    with site.midway(fault_seed) as job_id:
        frozen = site.busy_worker()
        frozen.send_signal(signal.SIGSTOP)
        site.pause.unlink()  # its engine answers the rows that the other worker is about to take over
        site.stack.wait_for_job(job_id, lambda job: job["request_counts"]["completed"] == site.rows - 1)
        frozen.send_signal(signal.SIGCONT)
    site.trial.verify(job_id)
    frozen.terminate()  # it commits what it has
    assert frozen.wait(30) == 0
    site.remove(frozen)
    site.start_workers()
    site.trial.verify(job_id)


def test_sigterm_hands_the_shards_back_within_ten_seconds(site, fault_seed):
    with site.midway(fault_seed) as job_id:
        for worker in list(site.workers):  # the second has to take what the first leaves
            engine = engine_of(worker)
            worker.terminate()
            assert worker.wait(10) == 0
            assert is_gone(engine)
            site.remove(worker)
        assert not site.has(tables.shards.c.lease_token.is_not(None), tables.shards.c.model == "model")
        site.start_workers()
    site.trial.verify(job_id)


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_job_that_ends_midway_keeps_its_finished_rows(site, fault_seed, ending):
    with site.midway(fault_seed) as job_id:
        site.stack.wait_for(lambda: not site.engines_are_empty(), "a heartbeat with rows running")
        (site.cancel if ending == "cancelled" else site.expire)(job_id)
        lines = site.trial.verify(job_id, ending)
        site.stack.wait_for(site.engines_are_empty, "the abort")
    assert any(line["response"] for line in lines)
    assert lines[-1]["error"]["code"] == f"batch_{ending}"


def test_cancel_and_expiry_need_no_worker_and_a_retry_completes_the_rest(site, fault_seed):
    with site.midway(fault_seed) as cancelled:
        expired = site.trial.start(1)
        for worker in list(site.workers):
            site.remove(worker)
        site.cancel(cancelled)
        site.expire(expired)
        site.trial.verify(expired, "expired")
        unfinished = [
            line["index"] for line in site.trial.verify(cancelled, "cancelled") if not line["response"]
        ]
    site.start_workers()
    retry = site.stack.wait_for_end(site.stack.client.post(f"/v1/jobs/{cancelled}/retry").json()["id"])
    answers = {line["index"]: answer(line) for line in site.stack.export(retry["id"])}
    assert answers == {index: site.trial.expected[index] for index in unfinished}


def test_a_row_that_crashes_the_engine_fails_alone_after_bounded_tries(site, fault_seed):
    poison = random.Random(fault_seed).randrange(site.rows)
    rows = [{"prompt": "CRASH"} if index == poison else row for index, row in enumerate(site.trial.rows)]
    before = site.stack.log().count("starting it again")
    lines = site.trial.verify(site.trial.submit(inputs=rows), failed=[poison])
    assert lines[poison]["response"]["body"]["error"]["code"] == "engine_crashed"
    assert 2 <= site.stack.log().count("starting it again") - before <= 4


@contextmanager
def stalled(site, table):
    """Whoever writes to the table waits, in the middle of its work, until the block ends."""
    with site.stack.database.write() as connection:
        connection.execute(
            text(f"SET LOCAL idle_in_transaction_session_timeout = 0; LOCK {table} IN SHARE MODE")
        )
        waiting = text(f"SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = '{table}'::regclass")
        yield lambda: site.stack.wait_for(lambda: connection.scalar(waiting), f"a write to {table}")


@pytest.mark.parametrize("table", ["rows", "shards"])
def test_a_coordinator_killed_in_mid_plan_is_replaced(site, fault_seed, table):
    file_id = site.trial.upload()
    site.coordinator.send_signal(signal.SIGSTOP)
    job_id = site.trial.submit(input_file_id=file_id)
    with stalled(site, table) as wait_for_writer:
        site.coordinator.send_signal(signal.SIGCONT)
        wait_for_writer()
        site.stack.kill(site.coordinator)
    assert site.stack.get(f"/v1/jobs/{job_id}")["status"] == "validating"
    site.coordinator = site.stack.start_coordinator()
    site.trial.verify(job_id)


def test_an_api_killed_in_mid_upload_leaves_no_half_file_and_disturbs_no_job(site, fault_seed):
    before = site.stack.get("/v1/files", purpose="batch")["data"]
    with site.midway(fault_seed) as job_id, ThreadPoolExecutor(1) as thread:
        with stalled(site, "file_chunks") as wait_for_writer:
            upload = thread.submit(site.trial.upload)
            wait_for_writer()
            site.stack.kill(site.api)
        assert isinstance(upload.exception(), httpx2.TransportError)
    site.api = site.stack.start_api()
    site.trial.verify(job_id)
    assert site.stack.get("/v1/files", purpose="batch")["data"] == before
    site.trial.verify(site.trial.submit(input_file_id=site.trial.upload()))


@pytest.mark.parametrize("fault", ["flushed", "restarted", "frozen", "down"])
def test_losing_redis_loses_time_but_no_row(site, fault_seed, fault):
    redis = site.redis
    begin, end = {
        "flushed": (redis.client.flushall, redis.client.flushall),
        "restarted": (lambda: (redis.stop(), redis.start()), redis.client.ping),
        "frozen": (
            lambda: redis.process.send_signal(signal.SIGSTOP),
            lambda: redis.process.send_signal(signal.SIGCONT),
        ),
        "down": (redis.stop, redis.start),
    }[fault]
    file_id = site.trial.upload()
    with site.midway(fault_seed) as running:
        begin()
    site.trial.verify(running)  # a worker that is draining needs no broker
    with site.expecting_log("cannot reach the broker") if fault in ("frozen", "down") else nullcontext():
        submitted = [site.trial.submit(), site.trial.submit(input_file_id=file_id)]
    try:
        for job_id in submitted:  # nor does an idle one, or the coordinator
            site.trial.verify(job_id)
    finally:
        end()
    site.trial.verify(site.trial.submit(input_file_id=file_id))


def test_a_ticket_delivered_twice_doubles_nothing(site, fault_seed):
    with celery_app(site.stack.settings) as app, site.midway(fault_seed) as running:
        planned = site.trial.submit(input_file_id=site.trial.upload())
        for _ in range(3):
            app.send_task("plan", queue=PLAN_QUEUE)
            app.send_task("drain", queue=model_queue("model"))
    site.trial.verify(running)
    site.trial.verify(planned)


def test_every_process_outlives_a_restart_of_postgresql(site, fault_seed):
    with site.midway(fault_seed) as job_id:
        with site.expecting_log("cannot use the database"):
            site.postgres.stop()
        assert site.stack.client.get(f"/v1/jobs/{job_id}").status_code == 503
        site.postgres.start()
    site.trial.verify(job_id)


def test_results_wait_while_the_disk_is_full(site, fault_seed):
    with site.expecting_log("DiskFull"), site.midway(fault_seed) as job_id:
        site.sql("""
            CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
            CREATE TRIGGER no_room BEFORE INSERT ON results EXECUTE FUNCTION no_room()
        """)
    assert site.stack.get(f"/v1/jobs/{job_id}")["status"] == "in_progress"
    site.sql("DROP FUNCTION no_room CASCADE")
    site.trial.verify(job_id)
