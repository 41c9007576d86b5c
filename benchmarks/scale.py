"""Takes a large file through the whole service, with a stand-in for the engine, and times each stage.

    python benchmarks/scale.py --rows 100000 1000000 --database sqlite postgresql

Each size gets a fresh stack of real processes, so their peak memory can be compared between sizes.
"""

import argparse
import json
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import httpx2
import psutil
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.servers import Postgres, Redis
from support.stack import Stack

MODEL = "stand-in"
POLL_SECONDS = 0.25
STAGE_SECONDS = 3600


class Watch(threading.Thread):
    """Polls the job as a waiting client would, and samples the memory of each process."""

    def __init__(self, stack: Stack, processes: dict[str, int]) -> None:
        super().__init__(daemon=True)
        self.path = "/v1/jobs"
        self.stage = "start"
        self.poll_seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.peak_bytes: defaultdict[str, int] = defaultdict(int)
        self.done = threading.Event()
        self._url = stack.url
        self._processes = {name: psutil.Process(pid) for name, pid in processes.items()}

    def run(self) -> None:
        with httpx2.Client(base_url=self._url, timeout=60, trust_env=False) as client:
            while not self.done.wait(POLL_SECONDS):
                stage, start = self.stage, time.perf_counter()
                client.get(self.path).raise_for_status()
                self.poll_seconds[stage].append(time.perf_counter() - start)
                for name, process in self._processes.items():
                    self.peak_bytes[name] = max(self.peak_bytes[name], process.memory_info().rss)


def write_rows(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for index in range(rows):
            file.write(json.dumps({"id": index, "text": f"Short row {index * 7919 % 1_000_003}."}) + "\n")


def measure(stack: Stack, watch: Watch, rows: int, kind: str) -> None:
    @contextmanager
    def stage(name: str) -> Iterator[None]:
        watch.stage, start = name, time.perf_counter()
        yield
        seconds, polls = time.perf_counter() - start, watch.poll_seconds[name]
        poll = f"{statistics.median(polls) * 1000:6.1f} ms" if polls else "     -"
        print(f"  {name:<15}{seconds:8.1f} s {rows / seconds:11,.0f} rows/s   median poll {poll}", flush=True)

    def wait(condition: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
        return stack.wait_for_job(job_id, condition, STAGE_SECONDS)

    source, output = stack.folder / "rows.jsonl", stack.folder / "output"
    write_rows(source, rows)
    stack.client.timeout = httpx2.Timeout(STAGE_SECONDS)
    with stage("upload"), source.open("rb") as file:
        file_id = stack.client.post("/v1/files", files={"file": file}).raise_for_status().json()["id"]
    with stage("planning"):
        job_id = stack.submit(model=MODEL, kind=kind, input_file_id=file_id)
        watch.path = f"/v1/jobs/{job_id}"
        wait(lambda job: job["status"] != "validating")
    with stage("running"):
        job = wait(lambda job: job["status"] != "in_progress")
    assert job["request_counts"] == {"total": rows, "completed": rows, "failed": 0}, job
    with stage("/results"):
        seen = bytearray(rows)
        cursor: dict[str, str] = {}
        while (page := stack.get(f"{watch.path}/results", limit=1000, **cursor))["data"]:
            cursor["after"] = page["last_id"]
            for result in page["data"]:
                seen[result["index"]] += 1
    assert seen.count(1) == rows
    for name in ("jsonl", "csv", "parquet"):
        download = stack.client.stream("GET", f"{watch.path}/export", params={"format": name})
        with stage(f"export {name}"), download as reply, output.open("wb") as file:
            file.writelines(reply.raise_for_status().iter_bytes())
        assert count_rows(output, name) == rows


def count_rows(path: Path, file_format: str) -> int:
    if file_format == "parquet":
        return int(pq.read_metadata(path).num_rows)
    with path.open("rb") as file:
        return sum(1 for _ in file) - (file_format == "csv")


def run(database: str, rows: int, kind: str, workers: int) -> None:
    with ExitStack() as exits:
        urls = {}
        if database == "postgresql":
            exits.callback((postgres := Postgres()).remove)
            exits.callback((redis := Redis()).stop)
            urls = {"database_url": postgres.new_url(), "broker_url": redis.new_url()}
        stack = exits.enter_context(Stack(exits.enter_context(tempfile.TemporaryDirectory()), **urls))
        processes = {"api": stack.start_api().pid, "coordinator": stack.start_coordinator().pid}
        for _ in range(workers):
            processes["worker"] = stack.start_stand_in(MODEL, kind=kind, capacity=1024).pid
        stack.wait_until_ready(MODEL)
        stack.wait_for(lambda: len(stack.get("/v1/workers")["data"]) == workers, "the workers")
        print(f"{database}, {rows:,} rows, {kind}, {workers} worker(s)")
        watch = Watch(stack, processes)
        watch.start()
        exits.callback(watch.join)
        exits.callback(watch.done.set)
        measure(stack, watch, rows, kind)
        print(
            "  peak memory:",
            ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in watch.peak_bytes.items()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    databases = ["sqlite", "postgresql"]
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--database", choices=databases, nargs="+", default=databases)
    parser.add_argument("--kind", choices=["generation", "embedding", "reward"], default="embedding")
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    for database in arguments.database:
        for rows in arguments.rows:
            run(database, rows, arguments.kind, arguments.workers)


if __name__ == "__main__":
    main()
