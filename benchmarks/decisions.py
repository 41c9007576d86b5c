"""Five typed questions about each GSM8K problem: a job on a loaded service, beside transformers' pipeline.

python benchmarks/decisions.py --data DIR [--rows 200] [--pipeline-rows 40]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from workloads import GENERATOR

QUESTIONS = {
    "topic": {
        "type": "choice",
        "instructions": "What is the problem about?",
        "criteria": dict.fromkeys(("money", "time", "distance", "counting")),
    },
    "operation": {
        "type": "choice",
        "instructions": "Which operation comes first?",
        "criteria": dict.fromkeys(("add", "subtract", "multiply", "divide")),
    },
    "difficulty": {
        "type": "score",
        "instructions": "How hard is it?",
        "criteria": ["Easy", "Medium", "Hard"],
    },
    "fractions": {"type": "noul", "instructions": "Does it involve fractions or percentages?"},
    "named": {"type": "noul", "instructions": "Does it name a person?"},
}
WARM_UP = "A baker has 12 trays of 9 rolls. How many rolls are there?"

Timed = tuple[float, list[dict[str, Any]]]  # seconds, and each row's cells


def on_service(states: list[str], model: str, dtype: str) -> Timed:
    """From the rows in memory to their columns in memory, through the upload, the queue and the export."""
    import batchyard

    with tempfile.TemporaryDirectory() as folder:
        os.environ["BATCHYARD_DATA_DIR"] = folder
        with batchyard.serve(chat=model, dtype=dtype) as client:
            client.run([{"text": WARM_UP}], model="chat", questions=QUESTIONS, progress=False)
            start = time.perf_counter()
            rows = [{"text": state} for state in states]
            answered = client.run(rows, model="chat", questions=QUESTIONS, progress=False)
            return time.perf_counter() - start, answered


def on_pipeline(states: list[str], model: str, dtype: str) -> Timed:
    import transformers
    from batchyard.rows.decisions import cells_of

    decide = transformers.pipeline("decision", model, dtype=dtype)
    decide({"state": WARM_UP, "questions": QUESTIONS})
    start = time.perf_counter()
    answers = [decide({"state": state, "questions": QUESTIONS}) for state in states]
    return time.perf_counter() - start, [*map(cells_of, answers)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder of cpu.py's data sets")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--pipeline-rows", type=int, help="time the pipeline on only so many, evenly spread")
    parser.add_argument("--model", default=GENERATOR)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()

    lines = (arguments.data / "gsm8k-test.jsonl").read_bytes().splitlines()[: arguments.rows]
    states = [json.loads(line)["question"] for line in lines]
    count = min(arguments.pipeline_rows or len(states), len(states))
    places = [part * len(states) // count for part in range(count)]
    our_seconds, ours = on_service(states, arguments.model, arguments.dtype)
    their_seconds, theirs = on_pipeline([states[at] for at in places], arguments.model, arguments.dtype)

    our_rate, their_rate = len(ours) / our_seconds, len(theirs) / their_seconds
    print(f"batchyard  {len(ours):5,} rows in {our_seconds:6.1f} s  {our_rate:6.2f} rows/s")
    print(f"pipeline   {len(theirs):5,} rows in {their_seconds:6.1f} s  {their_rate:6.2f} rows/s")
    print(f"ratio      {our_rate / their_rate:.2f}")
    gaps = [
        abs(ours[at][name] - cell)
        for at, cells in zip(places, theirs, strict=True)
        for name, cell in cells.items()
        if isinstance(cell, float)
    ]
    print(f"largest difference of a probability or a score: {max(gaps):.1e}")


if __name__ == "__main__":
    main()
