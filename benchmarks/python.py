"""What the Python interface costs: its import beside torch's, and `run` on a frame beside a file.

python benchmarks/python.py --data DIR
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from workloads import build

TIMED_IMPORT = "import time; start = time.perf_counter(); {}; print(time.perf_counter() - start)"


def import_seconds(statement: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", TIMED_IMPORT.format(statement)]))


def run_seconds(data: object, model: str, rows: int) -> float:
    """The whole call, with the model's load."""
    import batchyard

    start = time.perf_counter()
    results = batchyard.run(data, model=model, dtype="float32", progress=False)
    assert len(results) == rows
    return time.perf_counter() - start


def compare(contenders: Mapping[str, Callable[[], float]], repeats: int) -> None:
    """In turns, and in both orders, since the machine's speed drifts."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(repeats):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            seconds[name].append(contenders[name]())
    for name, times in seconds.items():
        print(f"{name:36} {statistics.median(times):6.2f} s   ({min(times):.2f} to {max(times):.2f})")
    first, second = map(statistics.median, seconds.values())
    print(f"{'ratio':36} {first / second:6.2f}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of cpu.py's data sets")
    parser.add_argument("--repeats", type=int, default=4)
    arguments = parser.parse_args()

    statements = ("from batchyard import run, Client", "import torch")
    compare({each: lambda each=each: import_seconds(each) for each in statements}, arguments.repeats)

    import pandas as pd

    with tempfile.TemporaryDirectory() as folder:
        workload = build("embed", arguments.data, "float32", Path(folder))
        frame = pd.DataFrame({"text": workload.rows}, [f"row {n}" for n in range(len(workload.rows))])
        frame.to_parquet(path := Path(folder) / "rows.parquet")
        print(f"{len(frame):,} rows")
        compare(
            {
                "run on a frame": lambda: run_seconds(frame, workload.model, len(frame)),
                "run on a Parquet file": lambda: run_seconds(path, workload.model, len(frame)),
            },
            arguments.repeats,
        )


if __name__ == "__main__":
    main()
