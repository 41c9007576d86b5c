"""Fires seeded faults, several at a time, at jobs in flight, and checks each job against an unbroken run.

    python benchmarks/faults.py --faults 1000 --seed 1

The processes are real but for the engine. The seed chooses the faults, their targets and their lengths, and
the machine their exact moments. It stops at the first job that is wrong, and keeps the processes' log.
"""

import argparse
import itertools
import shutil
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random
from typing import Any

import httpx2
from batchyard.protocol.states import Status

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from fault_kinds import HANG_SECONDS, LEASE_SECONDS, SERVER_WEIGHTS, WEIGHTS, Fault, Fleet, Missed
from support.forking import ForkedStack
from support.receiver import Receiver
from support.servers import Postgres, Redis, wait_for
from support.trials import Trial, cached_tokens, error_code, is_unread, succeeded, three_stages

TIMING = {
    "lease_seconds": LEASE_SECONDS,
    "hang_seconds": HANG_SECONDS,
    "sweep_seconds": 0.3,
    "webhook_retry_seconds": 0.5,
    "webhook_timeout_seconds": 3,
}
BY_DESIGN = {"engine_crashed", "worker_crashed", "coordinator_crashed"}  # after too many crashes in a row
PARAMS = {"seed": 7, "max_tokens": 8}
STRIKERS = 8
STUCK_SECONDS = 300

Json = dict[str, Any]


class SupervisedStack(ForkedStack):
    def wait_for(self, condition: Callable[[], Any], what: str, seconds: float = STUCK_SECONDS) -> Any:
        """A process that has ended is the fleet's concern."""
        return wait_for(condition, what, seconds)


class PatientClient(httpx2.Client):
    """Repeats a request that got no answer or a 503, as a user's client would."""

    def request(self, method: str, url: Any, **options: Any) -> httpx2.Response:
        options["headers"] = {"Idempotency-Key": uuid.uuid4().hex}
        deadline = time.monotonic() + STUCK_SECONDS
        while time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if (reply := super().request(method, url, **options)).status_code != 503:
                    return reply
            time.sleep(0.2)
        raise TimeoutError(f"no answer to {method} {url}")


class Soak:
    def __init__(self, fleet: Fleet, receiver: Receiver) -> None:
        self.fleet, self.stack = fleet, fleet.stack
        self.faults: Counter[str] = Counter()
        self.counts: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._began = time.monotonic()
        self._over = threading.Event()
        prompts = [f"row {index}" for index in range(400)]
        self._plain = Trial(self.stack, receiver, prompts, model="writer", params=PARAMS)
        sampled = PARAMS | {"n": 3, "reward_model": "judge"}
        self._best = Trial(
            self.stack, receiver, prompts[:100], model="writer", kind="best_of_n", params=sampled
        )
        stages = three_stages("writer", "judge")
        self._staged = Trial(self.stack, receiver, prompts[:100], stages=stages, params=PARAMS)

    def run(self, wanted: int, seed: int, pause_seconds: float) -> None:
        weights = WEIGHTS | (SERVER_WEIGHTS if self.fleet.postgres else {})
        draws = (Random(f"{seed} {number}") for number in itertools.count())
        clients = list(itertools.product([self._plain, self._best, self._staged], [False, True]))
        with ThreadPoolExecutor(len(clients) + STRIKERS) as threads:
            work = [threads.submit(self._until_over, self._run_job, *client) for client in clients]
            for _ in range(STRIKERS):
                work.append(threads.submit(self._until_over, self._strike, draws, weights, pause_seconds))
            try:
                while not all(each.done() for each in work):
                    if self.faults.total() >= wanted:
                        self._over.set()
                    self._count(*["starts that failed while PostgreSQL was down"] * self.fleet.supervise())
                    time.sleep(0.1)
            finally:
                self._over.set()
        for each in work:
            each.result()

    def _until_over(self, step: Callable[..., None], *arguments: Any) -> None:
        try:
            while not self._over.is_set():
                step(*arguments)
        finally:
            self._over.set()

    def _strike(self, draws: Iterator[Random], weights: dict[Fault, int], pause_seconds: float) -> None:
        with self._counting:
            draw = next(draws)
        [fault] = draw.choices(list(weights), list(weights.values()))
        if self._over.wait(draw.expovariate(1 / (STRIKERS * pause_seconds))):
            return
        try:
            fault(self.fleet, draw)
        except Missed:
            self._count("faults that found no work, and are not counted")
            return
        with self._counting:
            self.faults[fault.__name__.replace("_", " ")] += 1
            if self.faults.total() % 50 == 0:
                seconds = time.monotonic() - self._began
                print(f"{self.faults.total():,} faults in {seconds:,.0f} s", flush=True)

    def _run_job(self, trial: Trial, from_file: bool) -> None:
        """One job, and then retries until each of its rows has been answered exactly once."""
        jobs: list[Json] = []
        left = list(range(len(trial.rows)))
        while left:
            if jobs:
                job_id = (
                    self.stack.client.post(f"/v1/jobs/{jobs[-1]['id']}/retry").raise_for_status().json()["id"]
                )
                self._count("retries")
            else:
                job_id = trial.submit(input_file_id=trial.upload()) if from_file else trial.submit()
            job, seen = self._watch(job_id)
            try:
                left = self._check(trial, job, seen, left)
                if job["status"] != "failed" or seen:  # else it has left nothing to go on from
                    jobs.append(job)
                if not left:
                    trial.verify_sums(jobs)
            except AssertionError as error:
                error.add_note(f"{job}\nafter {jobs}")
                raise

    def _check(self, trial: Trial, job: Json, seen: list[Json], indices: list[int]) -> list[int]:
        """Returns the rows that still have no answer."""
        causes = [error["code"] for error in job["errors"]["data"]] if job["status"] == "failed" else []
        refused = [result for result in seen if not succeeded(result)]
        assert job["status"] != "expired" and {*causes, *map(error_code, refused)} <= BY_DESIGN, refused
        read = indices[: job["request_counts"]["total"]] if is_unread(job) else indices
        lines = trial.verify(job["id"], job["status"], sorted(each["index"] for each in refused), read)
        assert sorted(seen, key=lambda line: line["index"]) == [line for line in lines if line["response"]]

        good = list(filter(succeeded, lines))
        self._count(
            f"jobs {job['status']}",
            *(f"innocent files failed as {cause}" for cause in causes),
            *["rows"] * len(good),
        )
        self._count(*(f"innocent rows failed as {error_code(each)}" for each in refused))
        if job["kind"] != "stages" and len(set(map(cached_tokens, good))) > 1:
            self._count("jobs with stored answers of two workers or more")
        return sorted({*indices} - {line["index"] for line in good})

    def _watch(self, job_id: str) -> tuple[Json, list[Json]]:
        """The job once it has ended, and the results that its cursor gave on the way."""
        seen: list[Json] = []
        deadline = time.monotonic() + STUCK_SECONDS
        self.fleet.running.add(job_id)
        while True:
            job = self.stack.wait_for_job(job_id, bool)
            seen += self.stack.follow_cursor(job_id, **{"after": seen[-1]["id"]} if seen else {})
            if Status(job["status"]).ended:
                self.fleet.running.remove(job_id)
                return job, seen
            assert time.monotonic() < deadline, f"a job is stuck: {job}"
            time.sleep(0.4)

    def _count(self, *names: str) -> None:
        with self._counting:
            self.counts.update(names)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--database", choices=["postgresql", "sqlite"], default="postgresql")
    parser.add_argument("--pause", type=float, default=0.3, help="mean seconds between faults")
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the fleet is stopped too
    folder = Path(tempfile.mkdtemp(prefix="batchyard-faults-"))
    print(f"The log is {folder / 'log'}.", flush=True)
    with ExitStack() as exits:
        postgres, redis, urls = None, None, {}
        if options.database == "postgresql":
            exits.callback((postgres := Postgres()).remove)
            exits.callback((redis := Redis()).stop)
            urls = {"database_url": postgres.new_url(), "broker_url": redis.new_url()}
        stack = exits.enter_context(SupervisedStack(folder, webhook_allow="127.0.0.1", **urls, **TIMING))
        stack.client = PatientClient(base_url=stack.url, timeout=60, trust_env=False)
        soak = Soak(Fleet(stack, postgres, redis), exits.enter_context(Receiver()))
        start = time.monotonic()
        try:
            soak.run(options.faults, options.seed, options.pause)
        finally:
            soak.counts["leases that a live worker lost"] = stack.log().count("a lease was lost")
            for name, count in [*soak.faults.most_common(), *sorted(soak.counts.items())]:
                print(f"{count:9,}  {name}")
    print(f"{soak.faults.total():,} faults in {time.monotonic() - start:,.0f} s, and no row lost or doubled.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
