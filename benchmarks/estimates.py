"""Holds what a trial on sampled rows estimates against the time and the tokens that the whole job then takes.

    python benchmarks/estimates.py --data DIR [chat embed]

DIR is that of cpu.py. Each job gets a stack of its own, as `run` gives it, so none finds another's prompts in
the cache. The real time runs from the start of the upload to the job's end, and leaves out the model's load.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import batchyard
from batchyard.protocol.job_objects import JobObject
from workloads import Workload, build


def timed(workload: Workload, rows: Path, **options: Any) -> tuple[JobObject, float]:
    if workload.max_tokens:
        options |= {"max_tokens": workload.max_tokens, "temperature": 0}
    with batchyard.serve(model=workload.model, dtype=workload.dtype or None) as client:
        list(client.jobs())  # the API has started
        began_at = time.monotonic()
        job = client.submit(rows, model="model", progress=False, **options).wait().info
        seconds = time.monotonic() - began_at
    assert job.request_counts.completed == job.request_counts.total, job
    return job, seconds


def measure(workload: Workload, scratch: Path, sample: int, trials: int) -> None:
    column = "messages" if workload.kind == "generation" else "text"
    rows = scratch / "rows.jsonl"
    rows.write_text("".join(json.dumps({column: row}) + "\n" for row in workload.rows))
    tried = [timed(workload, rows, sample=sample) for _ in range(trials)]
    whole, seconds = timed(workload, rows)
    print(f"  {len(workload.rows):,} rows took {seconds:.1f} s and {whole.usage.total_tokens:,} tokens")
    for trial, trial_seconds in tried:
        estimate = trial.estimate
        assert estimate and estimate.seconds
        tokens = estimate.input_tokens + estimate.output_tokens
        print(
            f"  a trial of {trial_seconds:.1f} s said {estimate.seconds:.1f} s "
            f"({estimate.seconds / seconds - 1:+.0%}) and {tokens:,} tokens "
            f"({tokens / whole.usage.total_tokens - 1:+.1%}); "
            f"its own time, scaled, is {trial_seconds * estimate.rows / sample / seconds - 1:+.0%} off",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["chat", "embed"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--dtype", default="", help="Unset: what batchyard chooses.")
    parser.add_argument("--chat-rows", type=int, default=1319)
    parser.add_argument("--sample", type=int, default=200)
    parser.add_argument("--trials", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["BATCHYARD_DATA_DIR"] = scratch
        for name in arguments.workloads:
            print(name, flush=True)
            workload = build(name, arguments.data, arguments.dtype, Path(scratch), arguments.chat_rows)
            measure(workload, Path(scratch), arguments.sample, arguments.trials)


if __name__ == "__main__":
    main()
