"""One worker, and interleaved jobs for three real models: its loads, and the memory that it gives back.

python benchmarks/on_demand.py
"""

import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.stack import Stack

MODELS = {
    "small": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "large": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
}
TURNS, ROWS = 4, 16


def resident_mb(pid: int) -> float:
    total, worker = 0, psutil.Process(pid)
    for process in (worker, *worker.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Stack(folder, unload_seconds=1) as stack:
        adding = stack.start("batchyard", "models", "add", *map("=".join, MODELS.items()))
        assert adding.wait() == 0, stack.log()
        stack.kill(adding)
        stack.start_api()
        stack.start_coordinator()
        worker = stack.start("batchyard", "worker", "--any")
        stack.wait_until_ready(*MODELS)
        before = most = resident_mb(worker.pid)
        began_at = time.monotonic()
        for turn in range(TURNS):
            for name in MODELS:
                rows = [{"text": f"What is {turn} times {row}?"} for row in range(ROWS)]
                stack.submit(model=name, inputs=rows, params={} if name == "embed" else {"max_tokens": 16})
        while stack.get("/v1/jobs", status="in_progress")["data"]:
            most = max(most, resident_mb(worker.pid))
            time.sleep(0.2)
        seconds = time.monotonic() - began_at
        done = sum(job["request_counts"]["completed"] for job in stack.get("/v1/jobs")["data"])
        stack.wait_for(
            lambda: stack.log().count("model unloaded") == stack.log().count("model loaded"), "rest"
        )
        loads = re.findall(r'model loaded model="(\w+)" seconds=(\S+)', stack.log())
        print(f"{done} rows of {TURNS * len(MODELS)} jobs in {seconds:.0f} s")
        print(f"{len(loads)} loads: " + ", ".join(f"{name} {took} s" for name, took in loads))
        print(
            f"resident: {before:.0f} MB before, {most:.0f} MB at most, {resident_mb(worker.pid):.0f} MB after"
        )


if __name__ == "__main__":
    main()
