"""One job's size or shape must not stall the others. Real processes, and counts of rows instead of times."""

import gzip
from collections import Counter

import psutil
import pytest
from batchyard.store import keys, tables
from sqlalchemy import func, select
from support.forking import ForkedStack
from support.stand_in import vector
from support.trials import cached_tokens, succeeded

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def stack(tmp_path, postgres, redis_server):
    urls = {"database_url": postgres.new_url(), "broker_url": redis_server.new_url()}
    with ForkedStack(tmp_path, **urls, sweep_seconds=0.2) as stack:
        stack.start_api()
        stack.start_coordinator()
        yield stack


def start_workers(stack, *engines):
    """Each marks its answers with its place among the workers, from 1."""
    running = len(stack.processes) - 2
    for mark, engine in enumerate(engines, running + 1):
        stack.start_stand_in("model", mark=mark, **engine)
    stack.wait_until_ready("model")
    stack.wait_for(lambda: len(stack.get("/v1/workers")["data"]) == running + len(engines), "the workers")


def prompts(count):
    return [{"prompt": f"row {index}"} for index in range(count)]


def start_job(stack, **request):
    job_id = stack.submit(model="model", **request)
    stack.wait_for_job(job_id, lambda job: job["request_counts"]["completed"])
    return job_id


def rows_done_in_the_life_of(stack, job_id, other_id):
    """By the database's own clock, so that a slow test counts no more."""
    results, jobs = tables.results, tables.jobs
    with stack.database.read() as connection:
        life = connection.execute(
            select(jobs.c.created_at, jobs.c.ended_at).where(jobs.c.id == other_id)
        ).one()
        number = connection.scalar(select(jobs.c.number).where(jobs.c.id == job_id))
        return connection.scalar(
            select(func.count()).where(results.c.job == number, results.c.created_at.between(*life))
        )


def test_a_long_row_goes_to_the_worker_that_can_hold_it(stack):
    start_workers(
        stack, {"max_length": 256, "step_seconds": 0.02}, {"max_length": 4096, "step_seconds": 0.02}
    )
    rows = [{"prompt": f"row {index} " + "long " * 200 * (index % 50 == 7)} for index in range(2000)]
    lines = stack.export(stack.wait_for_end(stack.submit(model="model", inputs=rows))["id"])
    assert all(map(succeeded, lines))
    assert {cached_tokens(line) for line in lines[7::50]} == {2}
    assert {cached_tokens(line) for line in lines} == {1, 2}


def test_a_job_with_n_64_holds_up_no_small_job_and_two_workers_share_it(stack):
    engine = {"capacity": 64, "step_seconds": 0.15}  # a row is a step
    start_workers(stack, engine)
    wide = start_job(stack, inputs=prompts(300), params={"n": 64})
    small = stack.wait_for_end(stack.submit(model="model", inputs=prompts(1)))["id"]
    assert rows_done_in_the_life_of(stack, wide, small) <= 16
    stack.client.post(f"/v1/jobs/{wide}/cancel").raise_for_status()

    start_workers(stack, engine)
    shared = stack.wait_for_end(stack.submit(model="model", inputs=prompts(48), params={"n": 64}))["id"]
    rows_by_worker = Counter(map(cached_tokens, stack.export(shared)))
    assert min(rows_by_worker[1], rows_by_worker[2]) >= 8


def test_one_owners_high_priority_does_not_starve_another(stack):
    start_workers(stack, {"capacity": 32, "step_seconds": 0.1})
    pushy, modest = (f"Bearer {keys.create(stack.database, name)}" for name in ("pushy", "modest"))
    stack.client.headers["authorization"] = pushy
    urgent = [stack.submit(model="model", inputs=prompts(1500), priority=1_000_000) for _ in range(4)]
    stack.wait_for_job(urgent[0], lambda job: job["request_counts"]["completed"])
    stack.client.headers["authorization"] = modest
    other = stack.wait_for_end(stack.submit(model="model", inputs=prompts(512), priority=-5))["id"]
    assert 256 <= sum(rows_done_in_the_life_of(stack, job_id, other) for job_id in urgent) <= 1024


def test_cancel_stops_the_reading_of_a_large_file(stack):
    def rows_read():
        with stack.database.read() as connection:
            return connection.scalar(select(func.count()).select_from(tables.rows))

    start_workers(stack, {"step_seconds": 0.1})
    file_id = stack.upload(gzip.compress(b'{"prompt": "row"}\n' * 1_000_000), "rows.jsonl.gz")
    large = stack.submit(model="model", input_file_id=file_id)
    stack.wait_for(rows_read, "the first rows")
    stack.client.post(f"/v1/jobs/{large}/cancel").raise_for_status()
    at_cancel = rows_read()
    small = stack.submit(model="model", input_file_id=stack.upload(b'{"prompt": "row"}\n' * 3))
    assert stack.wait_for_end(small)["request_counts"]["completed"] == 3
    assert stack.wait_for_end(large)["status"] == "cancelled"
    assert rows_read() < at_cancel + 50_000 < 500_000


def test_a_parquet_export_starts_before_its_rows_are_read(tmp_path):
    """On SQLite, where the kernel counts what the API reads. A client that stops reading stops the export."""
    rows, dimensions = 8000, 4096
    with ForkedStack(tmp_path) as stack:
        api = psutil.Process(stack.start_api().pid)
        stack.start_coordinator()
        stack.start_stand_in("model", kind="embedding", dimensions=dimensions, capacity=256)
        stack.wait_until_ready("model")
        job = stack.wait_for_end(stack.submit(model="model", inputs=prompts(rows)))
        before = api.io_counters().read_chars
        with stack.client.stream("GET", f"/v1/jobs/{job['id']}/export?format=parquet") as reply:
            chunks = reply.raise_for_status().iter_bytes(100_000)
            assert next(chunks).startswith(b"PAR1")
            read_at_first = api.io_counters().read_chars - before
            assert sum(map(len, chunks)) > 0.8 * rows * dimensions * 4
        assert read_at_first < (api.io_counters().read_chars - before) / 3


def test_vectors_are_stored_in_little_more_than_their_size_and_come_back_exact(tmp_path, settings):
    rows, dimensions = 2000, 1024
    with ForkedStack(tmp_path, database_url=settings.database_url) as stack:
        stack.start_api()
        stack.start_coordinator()
        stack.start_stand_in("model", kind="embedding", dimensions=dimensions, capacity=256)
        stack.wait_until_ready("model")
        before = stack.stored_bytes()
        job = stack.wait_for_end(stack.submit(model="model", inputs=prompts(rows)))
        assert 1 < (stack.stored_bytes() - before) / (rows * dimensions * 4) < 1.3

        for line in stack.get(f"/v1/jobs/{job['id']}/results")["data"]:
            [item] = line["response"]["body"]["data"]
            assert item["embedding"] == vector(line["columns"]["prompt"].encode(), dimensions).tolist()
