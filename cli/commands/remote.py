"""Commands that talk to a running service."""

from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from ...client.choosing import Names, destination_of
from ...client.destinations import Destination
from ...client.options import export_query
from ...client.progress import rows_done
from ..flags import (
    AS_JSON,
    CLIENT,
    EXPORT,
    JOB_EXPORT,
    JOB_FILTER,
    OUTPUT,
    OWN,
    RETRY,
    SERVED_JOB,
    flags,
    take,
)
from ..help import Command, Group
from ..progress import CommandProgress
from ..terminal import local_time, print_json, print_table, say

if TYPE_CHECKING:
    from ...client.client import Client
    from ...client.job import Job

JOB_ID = [click.argument("job_id", metavar="JOB")]
WAIT = [
    click.option(
        "--wait", is_flag=True, help="Follow the job to its end. Exits with 0 if every row succeeded."
    )
]


@click.command(cls=Command, section="With a running service")
@click.argument("files", metavar="FILE...", nargs=-1)
@flags(SERVED_JOB, OWN, OUTPUT, JOB_EXPORT, CLIENT, WAIT, AS_JSON)
def submit(files: tuple[str, ...], wait: bool, as_json: bool, output: str | None, **given: Any) -> int:
    """Upload files, start a job on them, and print the job's id.

    FILE is JSONL, JSON, CSV, TSV, xlsx, Parquet or Arrow, perhaps .gz or .zst; or a folder, a glob, -, s3://
    or hf://. --output and --dry-run imply --wait.

    \b
    batchyard submit questions.jsonl -m chat -p max_tokens=256 --wait
    batchyard submit corpus.csv -m embed -o vectors.parquet
    batchyard submit --input-url s3://team/shards/ --output-url s3://team/vectors/ -m embed
    """
    from ...client.orders import order_of

    client = _client(given)
    with order_of(Names(files) or None, given | {"output": None if output == "-" else output}) as order:
        job = client.start(order, CommandProgress())
    return _started(
        job,
        wait or any([job.info.dry_run, job.info.limit, job.info.sample, order.destination]),
        as_json,
        order.destination,
    )


@click.group(cls=Group, section="With a running service")
def jobs() -> None:
    """List, show, download, cancel, retry and delete jobs."""


@jobs.command("list")
@click.option("--limit", type=click.IntRange(1), default=20, help="How many jobs to list.")
@flags(JOB_FILTER, CLIENT, AS_JSON)
def list_jobs(limit: int, as_json: bool, **given: Any) -> None:
    """List your jobs, newest first."""
    found = [job.info for job in islice(_client(given).jobs(**given), limit)]
    if as_json:
        return print_json([job.model_dump() for job in found])
    return print_table(
        ["id", "status", "rows", "failed", "model", "created", "name"],
        [
            (
                job.id,
                job.status,
                f"{rows_done(job):,}/{job.request_counts.total:,}",
                f"{job.request_counts.failed:,}",
                job.model,
                local_time(job.created_at),
                (job.metadata or {}).get("name"),
            )
            for job in found
        ],
    )


@jobs.command()
@flags(JOB_ID, CLIENT, WAIT, AS_JSON)
def show(job_id: str, wait: bool, as_json: bool, **given: Any) -> int:
    """Show a job's progress, and why rows failed."""
    from .. import report

    job = _client(given).job(job_id)
    if wait:
        job.wait(progress=CommandProgress())
    if as_json:
        print_json(job.info.model_dump())
    else:
        report.show(job)
    return report.exit_code(job) if wait else 0


@jobs.command()
@flags(JOB_ID, OUTPUT, EXPORT, CLIENT)
def results(job_id: str, output: str | None, **given: Any) -> None:
    """Write a job's results in input order, to a file or to standard output.

    \b
    batchyard jobs results JOB -o vectors.parquet
    """
    from .. import report

    client, query = _client(given), export_query(given)
    destination = destination_of(output or "-", query.get("format"))
    job = client.job(job_id)
    if not job.info.status.ended:
        say("The job is still running, so these are only its results so far.", "yellow")
    job.write(destination, **query)
    report.print_warnings(job.info)


@jobs.command()
@flags(JOB_ID, CLIENT, AS_JSON)
def cancel(job_id: str, as_json: bool, **given: Any) -> None:
    """Stop a job. Its finished rows stay."""
    info = _client(given).job(job_id).cancel().info
    if as_json:
        print_json(info.model_dump())
    say(f"The job is {info.status}.")


@jobs.command()
@flags(JOB_ID, RETRY, CLIENT, WAIT, AS_JSON)
def retry(job_id: str, wait: bool, as_json: bool, **given: Any) -> int:
    """Start a new job of the failed and unfinished rows, and print its id.

    \b
    batchyard jobs retry JOB -p max_tokens=1024 --wait
    batchyard jobs results JOB --merged -o all.csv
    """
    return _started(_client(given).job(job_id).retry(**given), wait, as_json)


@jobs.command()
@flags(JOB_ID, CLIENT)
def delete(job_id: str, **given: Any) -> None:
    """Delete a job that has ended, with its results."""
    _client(given).job(job_id).delete()
    say("Deleted.")


def _client(given: dict[str, Any]) -> "Client":
    """Takes its own flags out of `given`."""
    from ...client.client import Client

    return Client(**take(given, ["url", "api_key"]))


def _started(job: "Job", wait: bool, as_json: bool, destination: Destination | None = None) -> int:
    from .. import report

    if not as_json:
        print(job.id, flush=True)
    if wait:
        try:
            job.wait(progress=CommandProgress())
        except KeyboardInterrupt:
            say(f"The job goes on. `batchyard jobs cancel {job.id}` stops it.", "yellow")
            raise
        report.finish(job, destination)
    if as_json:
        print_json(job.info.model_dump())
    return report.exit_code(job) if wait else 0


COMMANDS = [submit, jobs]
