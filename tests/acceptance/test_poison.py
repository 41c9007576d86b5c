"""A row or a file that kills whichever process takes it is found and failed, and everything else goes on."""

import json

import pytest
from support.forking import ForkedStack
from support.memory import killing_past, peak_bytes
from support.trials import error_code, succeeded

pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def stack(tmp_path, postgres, redis_server):
    urls = {"database_url": postgres.new_url(), "broker_url": redis_server.new_url()}
    with ForkedStack(tmp_path, **urls, lease_seconds=1.5, sweep_seconds=0.2) as stack:
        stack.start_api()
        yield stack


def rows_with(word, at, count):
    return [{"prompt": word if index == at else f"row {index}"} for index in range(count)]


def failures(stack, job_id):
    return {line["index"]: error_code(line) for line in stack.export(job_id) if not succeeded(line)}


def deaths_until_end(stack, job_id, process, start, most):
    """Starts the process again whenever it dies, as a supervisor would. Returns how often, and the last."""
    deaths = 0
    stack.processes.remove(process)  # its end is expected

    def ended():
        nonlocal deaths, process
        if process.poll() is not None:
            deaths += 1
            assert deaths <= most
            stack.processes.remove(process := start())
        return stack.get(f"/v1/jobs/{job_id}")["status"] in ("completed", "failed")

    try:
        stack.wait_for(ended, job_id)
    finally:
        stack.processes.append(process)
    return deaths, process


def test_a_row_that_crashes_a_full_engine_costs_few_loads_while_other_rows_go_on(stack):
    def loads():
        return stack.log().count("starting it again")

    stack.start_coordinator()
    stack.start_stand_in("model", capacity=256, step_seconds=0.05)
    stack.wait_until_ready("model")
    job_id = stack.submit(model="model", inputs=rows_with("CRASH", 100, 2000))
    stack.wait_for_end(job_id)
    assert failures(stack, job_id) == {100: "engine_crashed"}
    assert 2 <= loads() <= 5
    in_order = [result["index"] for result in stack.follow_cursor(job_id, limit=1000)]
    assert in_order.index(100) > 256


def test_a_row_that_kills_its_worker_fails_alone(stack):
    def start():
        return stack.start_stand_in("model", capacity=64)

    stack.start_coordinator()
    worker = start()
    stack.wait_until_ready("model")
    job_id = stack.submit(model="model", inputs=rows_with("FATAL", 100, 500))
    deaths, _ = deaths_until_end(stack, job_id, worker, start, most=6)
    assert deaths >= 2
    assert failures(stack, job_id) == {100: "worker_crashed"}


def test_a_file_that_kills_the_coordinator_fails_its_job_alone(stack):
    """Its one line is legal, but takes 300 MB to parse, which these coordinators do not have."""

    def start():
        limited.append(stack.start_coordinator())
        return limited[-1]

    def submit(row):
        line = json.dumps(row, separators=",:").encode()
        return stack.submit(model="model", input_file_id=stack.upload(line))

    limited = []
    coordinator = start()
    stack.start_stand_in("model")
    stack.wait_until_ready("model")
    stack.wait_for_end(submit({"prompt": "row"}))
    with killing_past(peak_bytes(coordinator) + 100_000_000, limited) as killed:
        poison = submit({"prompt": "row", "lists": [[]] * 5_000_000})
        innocent = submit({"prompt": "row"})
        deaths, _ = deaths_until_end(stack, poison, coordinator, start, most=6)
        assert stack.wait_for_end(innocent)["request_counts"] == {"total": 1, "completed": 1, "failed": 0}
    assert len(killed) == deaths >= 2
    job = stack.get(f"/v1/jobs/{poison}")
    assert job["status"] == "failed"
    assert [error["code"] for error in job["errors"]["data"]] == ["coordinator_crashed"]
    stack.client.delete(f"/v1/jobs/{poison}").raise_for_status()
