"""Follows a job to its end: a bar on a terminal, and now and then a line in a log."""

import time
from collections.abc import Callable
from datetime import timedelta

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from ..protocol.jobs import JobObject
from ..client.client import Client, Unavailable
from .terminal import err, one_line, say, warn

POLL_SECONDS = 0.5
LOG_SECONDS = 30
PATIENCE_SECONDS = 300  # for a service that is restarting


def follow(client: Client, job: JobObject, sleep: Callable[[float], None] = time.sleep) -> JobObject:
    columns = SpinnerColumn(), BarColumn(30), TextColumn("{task.description}", markup=False)
    answered_at = logged_at = time.monotonic()
    started_at, told = answered_at, set[str]()
    with Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task(describe(job), total=None)
        while not job.status.ended:
            sleep(POLL_SECONDS)
            try:
                job = client.job(job.id)
                answered_at, text = time.monotonic(), describe(job)
            except Unavailable:
                if time.monotonic() - answered_at > PATIENCE_SECONDS:
                    raise
                text = "Waiting for the service to answer again"
            bar.update(task, description=text, completed=done(job), total=job.request_counts.total or None)
            if bar.disable and time.monotonic() - logged_at > LOG_SECONDS:
                logged_at = time.monotonic()
                say(text)
            if time.monotonic() - started_at > LOG_SECONDS and not job.status.ended:
                # A long job's owner may want to stop it, and should not hear of this only at its end.
                for warning in [each for each in job.warnings if each.code not in told]:
                    told.add(warning.code)
                    warn(f"line {warning.first_line:,}: {warning.message}")
    return job


def done(job: JobObject) -> int:
    return job.request_counts.completed + job.request_counts.failed


def describe(job: JobObject) -> str:
    counts, progress = job.request_counts, job.progress
    parts = [
        f"{done(job):,} of {counts.total:,} rows" if counts.total or job.status.ended else "Reading rows"
    ]
    if counts.failed:
        parts.append(f"{counts.failed:,} failed")
    if progress.rows_per_second:
        parts.append(f"{progress.rows_per_second:,.1f} rows/s")
    if progress.seconds_left:
        parts.append(f"{timedelta(seconds=round(progress.seconds_left))} left")
    if progress.notice:
        parts.append(one_line(progress.notice))
    return ", ".join(parts)
