"""Tells how a job went."""

import csv
import io
import json
import re
from contextlib import closing
from itertools import islice

from rich.console import Console

from ..client.destinations import Destination, Export, StandardOutput
from ..client.job import Job
from ..client.progress import describe, describe_warning, rows_done
from ..protocol.job_objects import JobObject
from ..protocol.states import Status
from .terminal import err, local_time, out, print_table, say, warn

MAX_REASONS = 5
PREVIEW_ROWS = 8
PREVIEW_COLUMNS = 5
PREVIEW_BYTES = 100_000
PREVIEW_CELL_CHARACTERS = 160


def succeeded(job: JobObject) -> bool:
    return job.status is Status.COMPLETED and not job.request_counts.failed and not job.errors


def exit_code(job: Job) -> int:
    return 0 if succeeded(job.info) else 1


def finish(job: Job, destination: Destination | None) -> None:
    """Saves an ended job's results, shows the first of them, and sums the job up."""
    info = job.info
    if destination and not info.refused and not info.dry_run:
        job.write(destination)
        if not isinstance(destination, StandardOutput):
            if info.request_counts.completed and not info.estimate:
                job.write(_Preview(), format="csv", shape="results", pairs=False)
            say(f"Wrote {destination}.")
    if info.output_url and info.status is Status.COMPLETED and not info.dry_run:
        say(f"The parts are in {info.output_url}.")
    for note in job.notes():
        say(note)
    print_stages(info, err)
    say(summary(info), "green" if succeeded(info) else "red")
    print_reasons(job)
    print_warnings(info)


def summary(job: JobObject) -> str:
    counts, usage = job.request_counts, job.usage
    if job.refused:
        return "The input was refused, and no row ran."
    if job.dry_run:
        return f"Dry run: {counts.total:,} rows, {counts.failed:,} bad, {usage.input_tokens:,} input tokens."
    text = f"{counts.completed:,} of {counts.total:,} rows succeeded"
    if counts.failed:
        text += f", {counts.failed:,} failed"
    if rows_done(job) < counts.total:
        text += f", and the job was {job.status} before the rest ran"
    return f"{text}. {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out."


def print_reasons(job: Job) -> None:
    if job.info.errors:
        reasons = [error.message for error in job.info.errors.data]
    elif job.info.request_counts.failed:
        reasons = [
            f"{group.count:,} rows like " * (group.count > 1) + group.message for group in job.errors()
        ]
    else:
        return
    shown = len(reasons) if job.info.dry_run else MAX_REASONS
    for reason in reasons[:shown]:
        say(f"- {reason}")
    if reasons[shown:]:
        say(f"- and {len(reasons[shown:]):,} more")


def print_stages(job: JobObject, console: Console = out) -> None:
    if job.kind != "stages" or job.refused or job.dry_run:
        return
    lines = []
    for number, stage in enumerate(job.stages, 1):
        counts = (stage.records_in, stage.records_out, stage.dropped, stage.failed, stage.usage.total_tokens)
        lines.append((f"{number} {stage.op}", stage.model, *(f"{count or 0:,}" for count in counts)))
    print_table(["stage", "model", "in", "out", "dropped", "failed", "tokens"], lines, console)


def print_warnings(job: JobObject) -> None:
    for warning in job.warnings:
        warn(describe_warning(warning))


class _Preview(Destination):
    """The terminal, which gets the start of a CSV export with the columns that the user asked for."""

    def write(self, export: Export) -> None:
        _print_start(export)


def _print_start(export: Export) -> None:
    start = b""
    with closing(export()) as chunks:
        while len(start) < PREVIEW_BYTES and (chunk := next(chunks, b"")):
            start += chunk
    text = start[:PREVIEW_BYTES].decode("utf-8-sig", errors="replace")
    reader = csv.DictReader(io.StringIO(text, newline=""), restval="")
    rows = list(islice(reader, PREVIEW_ROWS))
    filled = [name for name in reader.fieldnames or () if any(row[name] for row in rows)]
    hidden = {"index", "finish_reason", "logprobs", "output.logprobs"} | (
        {"choice"} if all(row.get("choice") == "0" for row in rows) else set()
    )
    names = [name for name in filled if name not in hidden][-PREVIEW_COLUMNS:]  # the answer comes last
    print_table(names, ([_shorten(name, row[name]) for name in names] for row in rows), err)


def _shorten(column: str, text: str) -> str:
    if column in ("embedding", "score") or re.fullmatch(r"\[?-?\d+\.\d{6}[-\d.,e\]]*", text):
        numbers = re.sub(r"(\.\d{3})\d+", r"\1", text).split(",")
        return ",".join(numbers[:3]) + ", ...]" * (len(numbers) > 3)
    return text[:PREVIEW_CELL_CHARACTERS] + "..." * (len(text) > PREVIEW_CELL_CHARACTERS)


def show(found: Job) -> None:
    job = found.info
    facts = {
        "name": (job.metadata or {}).get("name"),
        "status": job.status,
        "kind": job.kind,
        "model": job.model,
        "loaded as": (made := job.provenance)
        and f"{made.revision}, {made.quantize or made.dtype}, {made.backend} back end",
        "progress": describe(job),
        "tokens": f"{job.usage.input_tokens:,} in, {job.usage.output_tokens:,} out",
        "params": job.params and json.dumps(job.params),
        "seed": str(job.seed),
        "created": local_time(job.created_at),
        "input": job.input_url,
        "output": job.output_url,
        "retry of": job.retry_of,
    }
    print_table(["job", job.id], [fact for fact in facts.items() if fact[1]])
    print_stages(job)
    print_reasons(found)
    print_warnings(job)
