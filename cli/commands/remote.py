"""Commands that talk to a running service."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from ..flags import AsJson, InputFile, client_flags, output_flags, read_settings, request_flags, with_flags
from ...client.destinations import Output
from ..terminal import local_time, print_json, print_table, say

if TYPE_CHECKING:
    from ...protocol.jobs import JobObject
    from ...client.client import Client

app = Typer()
jobs_app = Typer(help="List, show, download, cancel, retry and delete jobs.")

JobId = Annotated[str, Argument(metavar="JOB", help="The job's id.")]
Wait = Annotated[
    bool, Option("--wait", help="Follow the job to its end. Exits with 0 if every row succeeded.")
]


@app.command(rich_help_panel="With a running service")
@with_flags(request=request_flags, output=output_flags, client=client_flags)
def submit(
    file: InputFile,
    request: dict[str, Any],
    output: Output,
    client: "Client",
    wait: Wait = False,
    priority: Annotated[int, Option(help="Higher runs first.")] = 0,
    completion_window: Annotated[
        str | None, Option(help="Expire the job after this long, such as 24h.")
    ] = None,
    webhook_url: Annotated[str | None, Option(help="Gets a signed event when the job ends.")] = None,
    as_json: AsJson = False,
) -> None:
    """Upload a file, start a job on it, and print the job's id.

    --output and --dry-run imply --wait.

    \b
    batchyard submit questions.jsonl -m chat -p max_tokens=256 --wait
    batchyard submit corpus.csv -m embed -o vectors.parquet
    """
    from ...client import checks as input_file

    input_file.check(file, request, output, read_settings())
    request |= {"priority": priority, "completion_window": completion_window, "webhook_url": webhook_url}
    wait = wait or request["dry_run"] or output.path is not None
    _started(client, client.submit(file, request), wait, as_json, output if output.path else None)


@jobs_app.command("list")
@with_flags(client=client_flags)
def list_jobs(
    client: "Client",
    limit: Annotated[int, Option(min=1, help="How many jobs to list.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List your jobs, newest first."""
    from ..progress import done

    jobs = list(islice(client.jobs(), limit))
    if as_json:
        return print_json([job.model_dump() for job in jobs])
    return print_table(
        ["id", "status", "rows", "failed", "model", "created"],
        [
            (
                job.id,
                job.status,
                f"{done(job):,}/{job.request_counts.total:,}",
                f"{job.request_counts.failed:,}",
                job.model,
                local_time(job.created_at),
            )
            for job in jobs
        ],
    )


@jobs_app.command()
@with_flags(client=client_flags)
def show(job_id: JobId, client: "Client", wait: Wait = False, as_json: AsJson = False) -> None:
    """Show a job's progress, and why rows failed."""
    from .. import report
    from ..progress import follow

    job = follow(client, client.job(job_id)) if wait else client.job(job_id)
    if as_json:
        print_json(job.model_dump())
    else:
        report.show(client, job)
    raise Exit(1 if wait and not report.succeeded(job) else 0)


@jobs_app.command()
@with_flags(output=output_flags, client=client_flags)
def results(job_id: JobId, output: Output, client: "Client") -> None:
    """Write a job's results in input order, to a file or to standard output.

    \b
    batchyard jobs results JOB -o vectors.parquet
    """
    from .. import report

    job = client.job(job_id)
    if not job.status.ended:
        say("The job is still running, so these are only its results so far.", "yellow")
    output.write(client.export(job_id, output))
    report.print_warnings(job)


@jobs_app.command()
@with_flags(client=client_flags)
def cancel(job_id: JobId, client: "Client", as_json: AsJson = False) -> None:
    """Stop a job. Its finished rows stay."""
    job = client.cancel(job_id)
    if as_json:
        print_json(job.model_dump())
    say(f"The job is {job.status}.")


@jobs_app.command()
@with_flags(client=client_flags)
def retry(job_id: JobId, client: "Client", wait: Wait = False, as_json: AsJson = False) -> None:
    """Start a new job of the failed and unfinished rows, and print its id."""
    _started(client, client.retry(job_id), wait, as_json)


@jobs_app.command()
@with_flags(client=client_flags)
def delete(job_id: JobId, client: "Client") -> None:
    """Delete a job that has ended, with its results."""
    client.delete(job_id)
    say("Deleted.")


def _started(
    client: "Client", job: "JobObject", wait: bool, as_json: bool, output: Output | None = None
) -> None:
    from .. import report
    from ..progress import follow

    if not as_json:
        print(job.id, flush=True)
    if wait:
        try:
            job = follow(client, job)
        except KeyboardInterrupt:
            say(f"The job goes on. `batchyard jobs cancel {job.id}` stops it.", "yellow")
            raise
        report.finish(client, job, output)
    if as_json:
        print_json(job.model_dump())
    raise Exit(1 if wait and not report.succeeded(job) else 0)
