"""Measures the service alone: real processes, a real tokenizer, and one worker whose engine answers at once.

    python benchmarks/scale.py --against ../earlier-checkout
    python benchmarks/scale.py large

vectors    texts of 60 tokens into vectors of 8 and of 1,024 floats: rates, CPU, stored size and exports
truncate   what a worker spends on a text of 20 KB that it cuts, and on one that just fits
large      each process's peak memory on rows of 1 MB. It needs five times their size on disk

The CPU times and peaks are Linux's own counts.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.large_rows import LONG_SECONDS, exported_rows, run_large_rows
from support.memory import peak_bytes
from support.servers import Postgres, Redis
from support.stack import Stack
from support.stand_in import hub_tokenizer_files

TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 512
TEXT_TOKENS = 60
CAPACITY = 256
POLL_SECONDS = 0.05
SMALL, REAL = 8, 1024  # floats in a vector
DATABASES = ["postgresql", "sqlite"]


@dataclass(frozen=True)
class Run:
    """One job. It is planned while the engine waits, so that neither rate hides the other."""

    job: dict[str, Any]
    planning_seconds: float
    running_seconds: float
    worker_seconds: float  # of CPU, from the submission on
    postgres_seconds: float
    result_bytes: int  # what the database grew by while the rows ran


class Site:
    """A stack with one model for each size of vector, and one worker for each model."""

    def __init__(self, stack: Stack, postmaster: int | None, sizes: Iterable[int]) -> None:
        self.stack, self._postmaster = stack, postmaster
        self._pause = stack.folder / "pause"
        self.api, self.coordinator = stack.start_api(), stack.start_coordinator()
        engine = {"tokenizer": TOKENIZER, "max_length": MAX_LENGTH, "capacity": CAPACITY}
        self.workers = {
            size: stack.start_stand_in(
                str(size), kind="embedding", dimensions=size, pause=str(self._pause), **engine
            )
            for size in sizes
        }
        stack.client.timeout = LONG_SECONDS
        stack.wait_until_ready(*map(str, self.workers))

    def upload(self, rows: int, words: int) -> str:
        with tempfile.TemporaryFile() as file:
            file.writelines(json.dumps({"text": each}).encode() + b"\n" for each in texts(rows, words))
            file.seek(0)
            return str(self.stack.upload(file))

    def run(self, size: int, file_id: str, **params: str) -> Run:
        worker = psutil.Process(self.workers[size].pid)
        worker_before, postgres_before = sum(worker.cpu_times()[:2]), self._postgres_seconds()
        self._pause.touch()
        start = time.perf_counter()
        job_id = self.stack.submit(model=str(size), input_file_id=file_id, params=params)
        self._wait_past(job_id, "validating")
        planning_seconds, stored = time.perf_counter() - start, self.stack.stored_bytes()
        self._pause.unlink()
        start = time.perf_counter()
        job = self._wait_past(job_id, "in_progress")
        assert job["request_counts"]["completed"] == job["request_counts"]["total"] > 0, job
        return Run(
            job,
            planning_seconds,
            time.perf_counter() - start,
            sum(worker.cpu_times()[:2]) - worker_before,
            self._postgres_seconds() - postgres_before,
            self.stack.stored_bytes() - stored,
        )

    def first_bytes_seconds(self, job_id: str) -> tuple[float, float]:
        """Until a Parquet export's first byte, and until the first that follows the file's magic."""
        start, times, received = time.perf_counter(), [], 0
        with self.stack.client.stream("GET", f"/v1/jobs/{job_id}/export?format=parquet") as reply:
            for chunk in reply.raise_for_status().iter_raw():
                times.append(time.perf_counter() - start)
                if (received := received + len(chunk)) > len(b"PAR1"):
                    break
        return times[0], times[-1]

    def peaks(self, size: int) -> str:
        processes = {"API": self.api, "coordinator": self.coordinator, "worker": self.workers[size]}
        return ", ".join(f"{name} {peak_bytes(each) / 1e6:.0f}" for name, each in processes.items())

    def _wait_past(self, job_id: str, status: str) -> dict[str, Any]:
        while (job := self.stack.get(f"/v1/jobs/{job_id}"))["status"] == status:
            assert all(process.poll() is None for process in self.stack.processes), self.stack.log()[-4000:]
            time.sleep(POLL_SECONDS)
        return dict(job)

    def _postgres_seconds(self) -> float:
        if self._postmaster is None:
            return 0
        postmaster = psutil.Process(self._postmaster)
        seconds = float(sum(postmaster.cpu_times()[:4]))  # with the children that have ended
        for child in postmaster.children():
            with suppress(psutil.NoSuchProcess):
                seconds += sum(child.cpu_times()[:2])
        return seconds


@contextmanager
def open_site(database: str, sizes: Iterable[int], checkout: Path | None = None) -> Iterator[Site]:
    with ExitStack() as exits:
        urls, postmaster = {}, None
        if database == "postgresql":
            exits.callback((postgres := Postgres()).remove)
            exits.callback((redis := Redis()).stop)
            urls = {"database_url": postgres.new_url(), "broker_url": redis.new_url()}
            postmaster = int((postgres.folder / "data/postmaster.pid").read_text().split()[0])
        folder = exits.enter_context(tempfile.TemporaryDirectory())
        yield Site(exits.enter_context(Stack(folder, checkout, **urls)), postmaster, sizes)


def texts(count: int, words: int) -> Iterator[str]:
    """Of common short words, one token each, which gives about as many characters a token as English has."""
    vocabulary = json.loads(hub_tokenizer_files(TOKENIZER)["tokenizer.json"])["model"]["vocab"]
    common = [word for word in list(vocabulary)[2000:6000] if word.isalpha() and len(word) < 6]
    draw = random.Random(0)
    return (" ".join(draw.choices(common, k=words)) for _ in range(count))


def show(name: str, value: str) -> None:
    print(f"  {name:<52}{value}", flush=True)


def median(runs: Iterable[Run], figure: Callable[[Run], float]) -> float:
    """For each row."""
    return statistics.median(figure(run) / run.job["request_counts"]["total"] for run in runs)


def measure_vectors(site: Site, rows: int, repeats: int) -> float:
    """Returns the CPU seconds for each row of real size."""
    tenth, whole = (site.upload(count, TEXT_TOKENS - 2) for count in (rows // 10, rows))
    warm_ups = {size: site.run(size, tenth) for size in (SMALL, REAL)}
    turns = [(site.run(SMALL, whole), site.run(REAL, whole)) for _ in range(repeats)]
    small, real = zip(*turns, strict=True)
    job = real[0].job
    assert job["usage"]["input_tokens"] == rows * TEXT_TOKENS

    rates = [1 / median(runs, lambda run: run.running_seconds) for runs in (small, real)]
    show("Rows/s, planning", f"{1 / median(small + real, lambda run: run.planning_seconds):,.0f}")
    show(f"Rows/s, running, {SMALL} floats", f"{rates[0]:,.0f}")
    show(f"Rows/s, running, {REAL:,} floats", f"{rates[1]:,.0f}: {rates[1] / rates[0]:.0%}")
    worker = median(real, lambda run: run.worker_seconds)
    postgres = median(real, lambda run: run.postgres_seconds)
    show("CPU for each such row, worker + PostgreSQL", f"{worker * 1e6:,.0f} + {postgres * 1e6:,.0f} µs")
    stored = median(real, lambda run: run.result_bytes)
    show("Stored size of a vector, over its raw size", f"{stored / (4 * REAL):.2f}")
    exported_rows(site.stack, warm_ups[REAL].job["id"], "parquet")  # the API imports pyarrow
    for each in (warm_ups[REAL].job, job):
        first, data = site.first_bytes_seconds(each["id"])
        name = f"Parquet of {each['request_counts']['total']:,} rows: first byte, first data"
        show(name, f"{first * 1000:,.0f} ms, {data * 1000:,.0f} ms")
    return worker + postgres


def measure_reading(site: Site, rows: int) -> None:
    job_id = site.run(REAL, site.upload(rows, TEXT_TOKENS - 2)).job["id"]
    for name in ("parquet", "jsonl", "csv", "/results"):
        start = time.perf_counter()
        if name == "/results":
            assert len({each["index"] for each in site.stack.follow_cursor(job_id, limit=1000)}) == rows
        else:
            assert exported_rows(site.stack, job_id, name) == rows
        show(f"Rows/s, reading as {name}", f"{rows / (time.perf_counter() - start):,.0f}")
    show("Peak MB", site.peaks(REAL))


def measure_truncation(site: Site, rows: int) -> None:
    sample = next(texts(1, 10_000))
    words = {"fits": MAX_LENGTH - 2, "cut": sample[:20_000].count(" ")}
    runs = [site.run(SMALL, site.upload(rows, count), truncate="right") for count in words.values()]
    assert all(run.job["usage"]["input_tokens"] == rows * MAX_LENGTH for run in runs)
    fits, cut = (run.worker_seconds / rows for run in runs)
    show("Worker's CPU for a text that just fits", f"{fits * 1e6:,.0f} µs")
    show("Worker's CPU for 20 KB with `truncate`", f"{cut * 1e6:,.0f} µs: {cut / fits:.1f} times")


def measure_large_rows(database: str, rows: int, checkout: Path | None) -> None:
    with open_site(database, [REAL], checkout) as site:
        start = time.perf_counter()
        for stage in run_large_rows(site.stack, str(REAL), rows):
            seconds, start = time.perf_counter() - start, time.perf_counter()
            show(f"Peak MB after {stage}", f"{site.peaks(REAL)} ({seconds:.0f} s)")


def measure(options: argparse.Namespace, database: str, checkout: Path | None) -> float | None:
    """Returns the CPU seconds for each row, if vectors were asked for."""
    print(f"{database}, {checkout or 'this checkout'}")
    share = 1 if checkout is None else options.against_share
    rows, repeats, seconds = int(options.rows * share), options.repeats if checkout is None else 1, None
    if {"vectors", "truncate"} & {*options.parts}:
        with open_site(database, [SMALL, REAL], checkout) as site:
            if "vectors" in options.parts:
                seconds = measure_vectors(site, rows, repeats)
                measure_reading(site, rows // 4)
            if "truncate" in options.parts:
                measure_truncation(site, rows // 25)
    if "large" in options.parts:
        measure_large_rows(database, int(options.large_rows * share), checkout)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["vectors", "truncate"])
    parser.add_argument("--database", choices=DATABASES, nargs="+", default=DATABASES)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--large-rows", type=int, default=6000)
    parser.add_argument("--against", type=Path, help="another checkout of batchyard, measured once")
    parser.add_argument("--against-share", type=float, default=0.25, help="of the rows, for that checkout")
    options = parser.parse_args()
    if unknown := {*options.parts} - {"vectors", "truncate", "large"}:
        parser.error(f"there is no part named {min(unknown)}")
    for database in options.database:
        ours = measure(options, database, None)
        theirs = measure(options, database, options.against) if options.against else None
        if ours and theirs:
            show("This checkout's CPU for each row, over that one's", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    main()
