"""A fleet of real processes, and the ways in which `faults.py` breaks it and brings it back.

A fault strikes only work in flight. One that finds none does nothing, and is not counted.
"""

import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

import psutil
from batchyard.processes.tickets import PLAN_QUEUE, Tickets, model_queue
from support.servers import Postgres, Redis
from support.stack import Stack
from support.trials import engine_of

LEASE_SECONDS = HANG_SECONDS = 2
MODELS = {"writer": "generation", "judge": "reward"}
WORKERS = {f"writer {mark}": mark for mark in range(1, 6)} | {"judge 1": 0, "judge 2": 0}  # with their marks
COORDINATORS = ("coordinator 1", "coordinator 2", "coordinator 3")
START_SECONDS = 60
PATIENCE_SECONDS = 2  # that a fault waits for work to strike


class Fleet:
    """Each part suffers one fault at a time, and different parts suffer theirs together."""

    def __init__(self, stack: Stack, postgres: Postgres | None, redis: Redis | None) -> None:
        self.stack, self.postgres, self.redis = stack, postgres, redis
        self.running: set[str] = set()  # jobs, as their clients last saw them
        self.processes: dict[str, Any] = {}
        self.outage_at = 0.0  # when PostgreSQL was last known to be down
        self._started_at: dict[str, float] = {}
        parts = ["api", *COORDINATORS, *WORKERS]
        self._locks = {part: threading.Lock() for part in [*parts, "redis", "postgres"]}
        for part in parts:
            self.start(part)
        stack.wait_for(lambda: len(stack.get("/v1/workers")["data"]) == len(WORKERS), "the workers")

    def start(self, part: str) -> None:
        self._started_at[part] = time.monotonic()
        self._pulse(part).unlink(missing_ok=True)
        if part in WORKERS:
            model = part.split()[0]
            engine = {"kind": MODELS[model], "capacity": 8, "step_seconds": 0.15, "mark": WORKERS[part]}
            self.processes[part] = self.stack.start_stand_in(model, pulse=str(self._pulse(part)), **engine)
        elif part in COORDINATORS:
            self.processes[part] = self.stack.start("support.slow_planner", self._pulse(part))
        else:
            self.processes[part] = self.stack.start_api()

    def replace(self, part: str) -> None:
        self.stack.kill(self.processes[part])
        self.start(part)

    def supervise(self) -> int:
        """Starts again those that could not start without the database. No other may end by itself."""
        restarts = 0
        for part in [] if self._locks["postgres"].locked() else self.processes:
            if self.processes[part].poll() is not None and self._locks[part].acquire(blocking=False):
                if (code := self.processes[part].poll()) is not None:
                    starting = 0 < self.outage_at - self._started_at[part] < START_SECONDS
                    assert starting and not self._pulse(part).exists(), f"{part} ended with code {code}"
                    self.replace(part)
                    restarts += 1
                self._locks[part].release()
        return restarts

    def has_rows(self, part: str) -> bool:
        """Whether it made a step or read a page just now, and had rows left after that."""
        try:
            pulse = self._pulse(part).stat()
        except FileNotFoundError:
            return False
        return pulse.st_size > 0 and time.time() - pulse.st_mtime < 0.25

    def forget_pulse(self, worker: str) -> None:
        self._pulse(worker).write_bytes(b"")

    def is_busy(self, part: str) -> bool:
        if part in WORKERS:  # the last that has rows is spared, so that other faults go on finding work
            return self.has_rows(part) and sum(map(self.has_rows, WORKERS)) > 1
        if part in COORDINATORS:
            return self.has_rows(part)
        return bool(self.running) and any(map(self.has_rows, WORKERS))

    @contextmanager
    def busy_one_of(self, draw: Random, *parts: str) -> Iterator[str]:
        """Raises `Missed` if none of them has work for a while."""
        order, deadline = draw.sample(parts, len(parts)), time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for part in order:
                if self.is_busy(part) and self._locks[part].acquire(blocking=False):
                    try:
                        yield part
                    finally:
                        self._locks[part].release()
                    return
            time.sleep(0.05)
        raise Missed

    def _pulse(self, part: str) -> Path:
        return self.stack.folder / f"{part}.pulse"


class Missed(Exception):
    """A fault found no work in flight, and did nothing."""


def kill_worker(fleet: Fleet, draw: Random) -> None:
    with fleet.busy_one_of(draw, *WORKERS) as worker:
        fleet.replace(worker)


def freeze_worker_past_its_lease(fleet: Fleet, draw: Random) -> None:
    with fleet.busy_one_of(draw, *WORKERS) as worker:
        _freeze(fleet.processes[worker], LEASE_SECONDS + draw.uniform(0.1, 1.5))


def terminate_worker(fleet: Fleet, draw: Random) -> None:
    with fleet.busy_one_of(draw, *WORKERS) as worker:
        fleet.processes[worker].terminate()
        code = fleet.processes[worker].wait(120)
        fleet.replace(worker)
        assert code == 0, f"a worker ended with code {code} after SIGTERM"


def kill_engine(fleet: Fleet, draw: Random) -> None:
    _signal_engine(fleet, draw, signal.SIGKILL)


def hang_engine(fleet: Fleet, draw: Random) -> None:
    _signal_engine(fleet, draw, signal.SIGSTOP)


def kill_coordinator_in_mid_plan(fleet: Fleet, draw: Random) -> None:
    with fleet.busy_one_of(draw, *COORDINATORS) as coordinator:
        fleet.replace(coordinator)


def freeze_coordinator_past_its_lease(fleet: Fleet, draw: Random) -> None:
    with fleet.busy_one_of(draw, *COORDINATORS) as coordinator:
        _freeze(fleet.processes[coordinator], LEASE_SECONDS + draw.uniform(0.1, 1.5))


def kill_api(fleet: Fleet, draw: Random) -> None:
    with fleet.busy_one_of(draw, "api") as api:
        fleet.replace(api)


def double_tickets(fleet: Fleet, draw: Random) -> None:
    with fleet.busy_one_of(draw, "redis"):
        tickets = Tickets(fleet.stack.settings)
        for queue in (PLAN_QUEUE, *map(model_queue, MODELS)):
            tickets.offer(queue, 8)
        tickets.close()


def cancel_and_retry(fleet: Fleet, draw: Random) -> None:
    """The job's client sees the cancel, and makes the retry."""
    with fleet.busy_one_of(draw, "api"):
        jobs = sorted(fleet.running.copy())
    reply = jobs and fleet.stack.client.post(f"/v1/jobs/{draw.choice(jobs)}/cancel")
    if not reply or not reply.is_success:  # it had just ended
        raise Missed


def flush_redis(fleet: Fleet, draw: Random) -> None:
    assert fleet.redis
    with fleet.busy_one_of(draw, "redis"):
        fleet.redis.client.flushall()


def freeze_redis(fleet: Fleet, draw: Random) -> None:
    assert fleet.redis
    with fleet.busy_one_of(draw, "redis"):
        _freeze(fleet.redis.process, draw.uniform(1, 3))


def restart_redis(fleet: Fleet, draw: Random) -> None:
    assert fleet.redis
    with fleet.busy_one_of(draw, "redis"):
        fleet.redis.stop()
        time.sleep(draw.uniform(0, 2))
        fleet.redis.start()


def crash_postgresql(fleet: Fleet, draw: Random) -> None:
    assert fleet.postgres
    with fleet.busy_one_of(draw, "postgres"):
        fleet.outage_at = time.monotonic()
        fleet.postgres.stop()
        time.sleep(draw.uniform(0, 1))
        fleet.postgres.start()
        fleet.outage_at = time.monotonic()


def _freeze(process: subprocess.Popen[bytes], seconds: float) -> None:
    process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    process.send_signal(signal.SIGCONT)


def _signal_engine(fleet: Fleet, draw: Random, number: int) -> None:
    with fleet.busy_one_of(draw, *WORKERS) as worker:
        try:
            engine_of(fleet.processes[worker]).send_signal(number)
        except (ValueError, psutil.NoSuchProcess):  # it was being replaced
            raise Missed from None
        fleet.forget_pulse(worker)


Fault = Callable[[Fleet, Random], None]

WEIGHTS: dict[Fault, int] = {
    kill_worker: 12,
    freeze_worker_past_its_lease: 20,
    terminate_worker: 7,
    kill_engine: 7,
    hang_engine: 5,
    kill_coordinator_in_mid_plan: 10,
    freeze_coordinator_past_its_lease: 7,
    kill_api: 4,
    double_tickets: 5,
    cancel_and_retry: 7,
}
SERVER_WEIGHTS: dict[Fault, int] = {flush_redis: 4, freeze_redis: 4, restart_redis: 4, crash_postgresql: 2}
