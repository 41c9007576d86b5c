"""Times `batchyard migrate` on a database of the first release, and gives its peak memory.

python benchmarks/upgrade.py --results 100000 1000000 --floats 8
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from batchyard.settings import Settings

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.dumps import DUMPS, multiply_results, restore, vector_line
from support.servers import Postgres


def measure(database: str, results: int, floats: int) -> None:
    with ExitStack() as exits:
        folder, url = Path(exits.enter_context(tempfile.TemporaryDirectory())), None
        if database == "postgresql":
            exits.callback((postgres := Postgres()).remove)
            url = postgres.new_url()
        settings = Settings(data_dir=folder, database_url=url)
        restore(DUMPS[0], settings)
        vector = np.random.default_rng(0).standard_normal(floats, np.float32).tolist()
        multiply_results(settings, results, vector_line(vector))
        variables = {"BATCHYARD_DATA_DIR": str(folder), "BATCHYARD_DATABASE_URL": url or ""}
        start, peak_kib = time.perf_counter(), 0
        process = subprocess.Popen([sys.executable, "-m", "batchyard", "migrate"], env=os.environ | variables)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
            peak_kib = int(status[0]) if status else peak_kib
            time.sleep(0.1)
        assert process.returncode == 0
        seconds, peak = time.perf_counter() - start, peak_kib * 1.024e-3
        print(f"{database}, {results:,} results: {seconds:.0f} s, {peak:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    databases = ["sqlite", "postgresql"]
    parser.add_argument("--results", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--floats", type=int, default=8)
    parser.add_argument("--database", choices=databases, nargs="+", default=databases)
    arguments = parser.parse_args()
    for database in arguments.database:
        for results in arguments.results:
            measure(database, results, arguments.floats)


if __name__ == "__main__":
    main()
