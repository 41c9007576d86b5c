"""Measures how the service shares out work, on PostgreSQL and Redis, with a sleeping stand-in for the engine.

    python benchmarks/workers.py --workers 8

It times one job on one worker and on many, and the same rows as one job and as many one-row jobs.
"""

import argparse
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.servers import Postgres, Redis
from support.stack import Stack

MODEL = "stand-in"
CAPACITY = 32
STEP_SECONDS = 0.5
ENGINE_ROWS_PER_SECOND = CAPACITY / STEP_SECONDS
CLIENTS = 4


def add_workers(stack: Stack, running: int, wanted: int) -> None:
    for _ in range(running, wanted):
        stack.start_stand_in(MODEL, capacity=CAPACITY, step_seconds=STEP_SECONDS)
    stack.wait_until_ready(MODEL)
    stack.wait_for(lambda: len(stack.get("/v1/workers")["data"]) == wanted, "the workers", 600)


def measure(stack: Stack, name: str, jobs: int, rows_each: int) -> float:
    """Rows a second, from the first submission to the last result."""

    def submit(job: int) -> str:
        return stack.submit(model=MODEL, inputs=[{"prompt": f"{job} {row}"} for row in range(rows_each)])

    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        job_ids = list(clients.map(submit, range(jobs)))
    for job_id in job_ids[-2 * CAPACITY :][::-1]:  # jobs end in order, but for those in one batch
        stack.wait_for_end(job_id, 3600)
    seconds = time.perf_counter() - start
    assert all(
        stack.get(f"/v1/jobs/{job_id}")["request_counts"]["completed"] == rows_each for job_id in job_ids
    )
    rate = jobs * rows_each / seconds
    print(f"{name:<28}{jobs * rows_each:8,} rows {seconds:7.1f} s {rate:8.1f} rows/s", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rows", type=int, default=2000, help="for each worker")
    parser.add_argument("--small-jobs", type=int, default=1000)
    options = parser.parse_args()

    with ExitStack() as running:
        postgres, redis = Postgres(), Redis()
        running.callback(postgres.remove)
        running.callback(redis.stop)
        folder = running.enter_context(tempfile.TemporaryDirectory())
        stack = running.enter_context(
            Stack(folder, database_url=postgres.new_url(), broker_url=redis.new_url())
        )
        stack.start_api()
        stack.start_coordinator()
        print(f"Each engine can answer {ENGINE_ROWS_PER_SECOND:g} rows/s.")

        add_workers(stack, 0, 1)
        whole = measure(stack, "1 job", 1, options.small_jobs)
        split = measure(stack, f"{options.small_jobs:,} one-row jobs", options.small_jobs, 1)
        one = measure(stack, "1 worker", 1, options.rows)
        add_workers(stack, 1, options.workers)
        many = measure(stack, f"{options.workers} workers", 1, options.rows * options.workers)
    print(f"One-row jobs run at {split / whole:.0%} of one job's rate.")
    print(f"{options.workers} workers run at {many / one:.2f} times one worker's rate.")


if __name__ == "__main__":
    main()
