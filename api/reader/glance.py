"""A job's results at a glance. Labels were counted as they came; numbers are those of a sample."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ...exports.reading import Results
from ...protocol.bodies.decisions import DECISIONS
from ...rows.spec import JobSpec
from ...settings import MIB
from ...stages.answer_cells import WINNER, answer_cells, labels_in
from ...store import browsing, sources
from ...store.job_records import Job
from ...store.label_counts import MAX_VALUES
from .readings import Reading

SAMPLE_ROWS = 1000
SAMPLE_BYTES = 8 * MIB
MAX_SPREADS = 8  # of labels, and as many of numbers
MAX_NUMBERS = 10_000  # of one column
_BOOKKEEPING = ("choice", "truncated_tokens", "_start", "_end")


def glance_at(results: Results) -> dict[str, Any]:
    database, job = results.database, results.job
    labels: defaultdict[str, Counter[str | None]] = defaultdict(Counter)
    numbers: defaultdict[str, list[float]] = defaultdict(list)
    sampled, sides = 0, None
    for result in browsing.sample(database, job, SAMPLE_ROWS, SAMPLE_BYTES):
        reply = result.values()
        answers = answer_cells(job.spec, reply)
        for name, label in labels_in(job.spec, answers):
            labels[name][label] += 1
        for name, number in _numbers(job.spec, reply, answers):
            numbers[name].append(number)
        if sides is None and WINNER in labels:
            sides = next((Reading.of(entry).sides for entry in results.at([(result.index, 0)])), None)
        sampled += 1
    with database.read() as connection:
        files = len(sources.of_job(connection, job.number))
    spreads = {name: spread for name in labels if (spread := _spread(job, name, labels[name], sampled))}
    pairs = spreads.pop(WINNER, None)
    return {
        "completed": job.completed,
        "sampled": sampled,
        "cut": browsing.count_cut(database, job),
        "files": files,
        "pairs": pairs and pairs | {"sides": sides or None},
        "labels": [*spreads.values()][:MAX_SPREADS],
        "numbers": [
            {"name": name, "values": values[:: 1 + len(values) // (MAX_NUMBERS + 1)]}
            for name, values in [*numbers.items()][:MAX_SPREADS]
        ],
    }


def _spread(job: Job, name: str, seen: Mapping[str | None, int], sampled: int) -> dict[str, Any] | None:
    """None unless the column holds labels: it was asked to, or its few short values repeat."""
    exact = (job.output.labels or {}).get(name) if job.output else None
    counts: Mapping[Any, int] = exact or seen
    declared = name == WINNER or job.spec.endpoint == DECISIONS or job.spec.kind == "reward"
    if None in counts or not (declared or len(counts) <= min(MAX_VALUES, sum(counts.values()) / 2)):
        return None
    return {
        "name": name,
        "counts": Counter(counts).most_common(),
        "rows": job.completed if exact else sampled,
    }


def _numbers(spec: JobSpec, reply: Any, answers: list[dict[str, Any]]) -> Iterator[tuple[str, float]]:
    """A name that starts with a colon is of no column."""
    for answer in answers:
        for name, cell in answer.items():
            is_probability = name.startswith("p_") or "_p_" in name
            if type(cell) in (int, float) and not is_probability and not name.endswith(_BOOKKEEPING):
                yield name, float(cell)
    usage = reply.get("usage", {})
    if spec.kind == "stages":
        yield ":records", len(answers)
    elif spec.kind == "embedding" or spec.endpoint == DECISIONS:
        yield ":input_tokens", usage.get("prompt_tokens", usage.get("input_tokens", 0))
    elif spec.kind == "generation":
        yield (
            ":output_tokens",
            round(usage.get("completion_tokens", usage.get("output_tokens", 0)) / len(answers)),
        )
