"""What the Python interface costs: its import beside torch's, and `run` on a frame beside a file.

python benchmarks/python.py --data DIR
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from workloads import build

TIMED_IMPORT = """
from time import perf_counter, process_time
clock, cpu = perf_counter(), process_time()
{}
print(perf_counter() - clock, process_time() - cpu)
"""

Cost = tuple[float, float]  # seconds on the clock, and seconds of CPU


def cost_of_import(statement: str) -> Cost:
    clock, cpu = subprocess.check_output([sys.executable, "-c", TIMED_IMPORT.format(statement)]).split()
    return float(clock), float(cpu)


def cost_of_run(data: object, model: str, rows: int) -> Cost:
    """The whole call, with the model's load and with every child process."""
    import batchyard

    before = os.times()
    results = batchyard.run(data, model=model, dtype="float32", progress=False)
    after = os.times()
    assert len(results) == rows
    return after.elapsed - before.elapsed, sum(after[:4]) - sum(before[:4])


def compare(contenders: Mapping[str, Callable[[], Cost]], repeats: int) -> None:
    """In turns, and in both orders, since the machine's speed drifts."""
    costs: dict[str, list[Cost]] = {name: [] for name in contenders}
    for turn in range(repeats):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            costs[name].append(contenders[name]())
    for at, measure in enumerate(("on the clock", "of CPU")):
        seconds = {name: [cost[at] for cost in costs[name]] for name in costs}
        for name, times in seconds.items():
            spread = f"{min(times):.2f} to {max(times):.2f}"
            print(f"{name:36} {statistics.median(times):6.2f} s {measure} ({spread})")
        first, second = map(statistics.median, seconds.values())
        print(f"{'ratio':36} {first / second:6.2f}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of cpu.py's data sets")
    parser.add_argument("--repeats", type=int, default=4)
    arguments = parser.parse_args()

    statements = ("from batchyard import run, Client", "import torch")
    compare({each: lambda each=each: cost_of_import(each) for each in statements}, arguments.repeats)

    import pandas as pd

    with tempfile.TemporaryDirectory() as folder:
        workload = build("embed", arguments.data, "float32", Path(folder))
        frame = pd.DataFrame({"text": workload.rows}, [f"row {n}" for n in range(len(workload.rows))])
        frame.to_parquet(path := Path(folder) / "rows.parquet")
        cost_of_run(frame[:2], workload.model, 2)  # so that neither pays for this process's first imports
        print(f"{len(frame):,} rows")
        compare(
            {
                "run on a frame": lambda: cost_of_run(frame, workload.model, len(frame)),
                "run on a Parquet file": lambda: cost_of_run(path, workload.model, len(frame)),
            },
            arguments.repeats,
        )


if __name__ == "__main__":
    main()
