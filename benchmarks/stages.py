"""Measures a job of stages: its time against the same stages as separate jobs, and its memory.

    python benchmarks/stages.py

time      generate, score, keep the best and embed it, on real engines: SmolLM2, a reranker and an embedder.
          The separate jobs are given their inputs ready made, so the glue between them costs nothing
memory    each process's peak after that job on stand-in engines, and after one of ten times the rows
"""

import argparse
import json
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.memory import peak_bytes
from support.stack import Stack

MODELS = {
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "judge": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
}
PARAMS = {"n": 4, "temperature": 1, "max_tokens": 24, "seed": 1}
STAGES = [
    {"op": "generate", "model": "chat", "template": "{question}", "output": "answer", "params": PARAMS},
    {"op": "score", "model": "judge", "prompt": "{question}", "response": "{answer}", "output": "reward"},
    {"op": "best", "by": "reward"},
    {"op": "embed", "model": "embed", "template": "A: {answer}"},
]
POLL_SECONDS = 0.05
LOAD_SECONDS = 600  # which may include their download


def questions(count: int, first: int = 0) -> list[dict[str, Any]]:
    text = "{} ferries each carry {} cars across the sound. How many cars cross, and why?"
    return [{"question": text.format(number + 2, number % 37 + 5)} for number in range(first, first + count)]


def run(stack: Stack, rows: list[dict[str, Any]], **request: Any) -> tuple[float, str]:
    """The seconds from the submission to the end, and the job's id."""
    file_id = stack.upload("".join(json.dumps(row) + "\n" for row in rows).encode())
    start = time.perf_counter()
    job_id = stack.submit(input_file_id=file_id, **request)
    while (job := stack.get(f"/v1/jobs/{job_id}"))["status"] in ("validating", "in_progress"):
        assert all(process.poll() is None for process in stack.processes), stack.log()[-4000:]
        time.sleep(POLL_SECONDS)
    assert job["request_counts"]["completed"] == len(rows), job
    return time.perf_counter() - start, job_id


def bodies(stack: Stack, job_id: str) -> list[Any]:
    return [line["response"]["body"] for line in stack.export(job_id)]


def as_one(stack: Stack, rows: list[dict[str, Any]]) -> tuple[float, list[str]]:
    seconds, job_id = run(stack, rows, stages=STAGES)
    return seconds, [body["records"][0]["answer"] for body in bodies(stack, job_id)]


def as_three(stack: Stack, rows: list[dict[str, Any]]) -> tuple[float, list[str]]:
    generating, job_id = run(stack, rows, model="chat", template="{question}", params=PARAMS)
    answers = [[each["message"]["content"] for each in body["choices"]] for body in bodies(stack, job_id)]
    pairs = [
        {"body": {"prompt": row["question"], "responses": each}}
        for row, each in zip(rows, answers, strict=True)
    ]
    scoring, job_id = run(stack, pairs, model="judge")
    places = [max(body["data"], key=lambda item: item["score"])["index"] for body in bodies(stack, job_id)]
    best = [each[place] for each, place in zip(answers, places, strict=True)]
    embedding, _ = run(stack, [{"text": f"A: {text}"} for text in best], model="embed")
    return generating + scoring + embedding, best


def measure_time(stack: Stack, rows: int, repeats: int) -> None:
    for name, model in MODELS.items():
        stack.start_worker(name, model, "--dtype", "float32", "--memory-fraction", "0.2")
    stack.wait_for(lambda: len(stack.get("/v1/workers")["data"]) == len(MODELS), "the models", LOAD_SECONDS)
    as_one(stack, questions(4, 10_000))
    seconds: dict[Any, list[float]] = {as_one: [], as_three: []}
    same = 0
    for turn in range(repeats):  # whichever goes second finds the prompts cached, so they take turns
        chosen = []
        for way in [as_one, as_three][:: -1 if turn % 2 else 1]:
            taken, best = way(stack, questions(rows, turn * rows))
            seconds[way].append(taken)
            chosen.append(best)
        same += sum(first == second for first, second in zip(*chosen, strict=True))
    one, three = map(statistics.mean, seconds.values())
    print(
        f"{rows:,} rows, {repeats} times; {same:,} of {rows * repeats:,} best answers are the same both ways"
    )
    for name, each in zip(["one job", "separate jobs"], seconds.values(), strict=True):
        print(f"  {name:<14}{statistics.mean(each):6.2f} s  ({', '.join(f'{taken:.2f}' for taken in each)})")
    print(f"  One job takes {one / three:.2f} of the separate jobs' time.", flush=True)


def measure_memory(stack: Stack, rows: int) -> None:
    stack.start_stand_in("chat", capacity=256, answer_tokens=20)
    stack.start_stand_in("judge", kind="reward", capacity=256)
    stack.start_stand_in("embed", kind="embedding", capacity=256, dimensions=384)
    stack.wait_until_ready(*MODELS)
    print("Peak MB, on stand-in engines")
    for count in (rows, 10 * rows):
        seconds, job_id = run(stack, questions(count), stages=STAGES)
        with stack.client.stream("GET", f"/v1/jobs/{job_id}/export?format=parquet") as reply:
            assert sum(map(len, reply.raise_for_status().iter_raw())) > count
        parts = zip(["API", "coordinator", *MODELS], stack.processes, strict=True)
        peaks = ", ".join(f"{name} {peak_bytes(process) / 1e6:.0f}" for name, process in parts)
        print(f"  {count:>7,} rows, at {count / seconds:,.0f} a second: {peaks}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["time", "memory"])
    parser.add_argument("--rows", type=int, default=16, help="for the time")
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--memory-rows", type=int, default=1500, help="for the smaller job")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stack is stopped too
    for part in [options.only] if options.only else ["time", "memory"]:
        with tempfile.TemporaryDirectory() as folder, Stack(folder) as stack:
            stack.start_api()
            stack.start_coordinator()
            if part == "time":
                measure_time(stack, options.rows, options.repeats)
            else:
                measure_memory(stack, options.memory_rows)


if __name__ == "__main__":
    main()
