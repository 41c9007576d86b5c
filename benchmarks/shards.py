"""Measures a hundred Parquet shards against the same rows in one file, and against ten times the rows.

    python benchmarks/shards.py rates
    python benchmarks/shards.py memory --way service --place s3 --database postgresql

Real processes, a real tokenizer, and one worker whose engine answers at once. A job is timed from the
command's start until its parts are written. The peaks are Linux's own counts.

client    `batchyard submit FOLDER -o FOLDER/`: the command uploads the shards and writes the parts
service   `batchyard submit --input-url ... --output-url ... --wait`
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
from scale import REAL, TEXT_TOKENS, Site, open_site, show, texts
from support.buckets import InBucket, OnDisk, Place, S3Server
from support.memory import peak_bytes

SHARDS = 100
_numbers = count()


class Run(NamedTuple):
    rate: float
    microseconds: float  # of CPU, for each row; PostgreSQL's are left out, since it detaches
    peak: int  # the command's, in bytes


@contextmanager
def open_place(kind: str) -> Iterator[Place]:
    with ExitStack() as exits:
        if kind == "s3":
            exits.callback((server := S3Server()).remove)
            os.environ.update(server.environment())
            place: Place = InBucket(server, server.new_url())
        else:
            place = OnDisk(Path(exits.enter_context(tempfile.TemporaryDirectory())) / "root")
        os.environ["BATCHYARD_STORAGE_ROOTS"] = place.url
        yield place


def write_shards(place: Place, name: str, rows: int, shards: int) -> None:
    every = texts(rows, TEXT_TOKENS - 2)
    for shard in range(shards):
        ids = range(rows * shard // shards, rows * (shard + 1) // shards)
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table({"id": ids, "text": [*islice(every, len(ids))]}), sink)
        place.put(f"{name}/{shard:03}.parquet", sink.getvalue().to_pybytes())


def run(site: Site, place: Place, way: str, name: str, rows: int) -> Run:
    output = f"out-{next(_numbers)}"
    source, target = f"{place.url}/{name}/", f"{place.url}/{output}/"
    ends = [source, "-o", target] if way == "client" else ["--input-url", source, "--output-url", target]
    command = [sys.executable, "-m", "batchyard", "submit", *ends, "-m", str(REAL), "--wait"]
    start, peak, before = time.perf_counter(), 0, cpu_seconds()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, env=os.environ | site.stack.variables, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, peak_bytes(process))
            time.sleep(0.02)
        seconds, spent = time.perf_counter() - start, cpu_seconds() - before
        log.seek(0)
        assert process.returncode == 0, log.read().decode()
    ids = pyarrow.dataset.dataset(f"{place.path}/{output}", filesystem=place.files).to_table(["id"])["id"]
    assert ids.to_pylist() == list(range(rows))
    place.files.delete_dir(f"{place.path}/{output}")
    return Run(rows / seconds, spent / rows * 1e6, peak)


def cpu_seconds() -> float:
    """Of every process that this one started, and theirs, living or ended."""
    own = psutil.Process()
    seconds = float(sum(own.cpu_times()[2:4]))
    for child in own.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:4])
    return seconds


def measure_rates(site: Site, place: Place, way: str, rows: int, repeats: int) -> None:
    turns = [[run(site, place, way, name, rows) for name in ("one", "many")] for _ in range(repeats)]
    for title, figure in (("Rows/s", "rate"), ("CPU µs for each row", "microseconds")):
        one, many = (
            statistics.median(getattr(each, figure) for each in runs) for runs in zip(*turns, strict=True)
        )
        show(f"{title}, {way}: one file, shards", f"{one:,.0f}, {many:,.0f}: {many / one:.0%}")


def measure_memory(site: Site, place: Place, way: str, rows: int) -> None:
    """A peak never falls, so the smaller job goes first."""
    for name, count_of_rows in (("tenth", rows // 10), ("many", rows)):
        peak = run(site, place, way, name, count_of_rows).peak
        show(f"Peak MB, {way}, {count_of_rows:,} rows", f"{site.peaks(REAL)}, command {peak / 1e6:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figure", choices=["rates", "memory"])
    parser.add_argument("--way", choices=["client", "service"], nargs="+", default=["client", "service"])
    parser.add_argument("--place", choices=["disk", "s3"], default="disk")
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with open_place(options.place) as place:
        write_shards(place, "warm", SHARDS, 1)
        write_shards(place, "tenth", options.rows // 10, SHARDS)
        write_shards(place, "many", options.rows, SHARDS)
        write_shards(place, "one", options.rows, 1)
        for way in options.way:
            with open_site(options.database, [REAL]) as site:
                run(site, place, way, "warm", SHARDS)
                if options.figure == "rates":
                    measure_rates(site, place, way, options.rows, options.repeats)
                else:
                    measure_memory(site, place, way, options.rows)


if __name__ == "__main__":
    main()
