"""An ended job's output and error files, which hold nothing but are views of its results."""

from sqlalchemy import Connection, insert

from ..protocol.ids import new_id
from .columns import NOW
from .job_records import Job
from .tables import files


def add(connection: Connection, job: Job) -> tuple[str | None, str | None]:
    """Their ids. A file that would be empty is not made. One of unknown size is measured when it is shown."""
    if job.terms.hidden or job.terms.dry_run or job.refused:
        return None, None
    spec, lifetime = job.spec, job.terms.output_expires_seconds

    def make(name: str, rows: int, *sizes: int | None) -> str | None:
        if not rows:
            return None
        view = {
            "id": (file_id := new_id("file-")),
            "filename": f"{job.id}_{name}.jsonl",
            "purpose": "batch_output",
            "size": None if None in sizes else sum(filter(None, sizes)),
            "expires_at": NOW + lifetime if lifetime else None,
        }
        connection.execute(insert(files).values(owner=job.owner, job_id=job.id, ready=True, **view))
        return file_id

    completed, failed = (job.output.completed_bytes, job.output.failed_bytes) if job.output else (None, None)
    not_run = job.total - job.completed - job.failed  # their lines are made when they are read
    if spec.refused_rows_as_empty and job.failed:  # and so are these
        output = make("output", job.completed + job.failed, None)
    elif spec.refused_rows_in_output:
        output = make("output", job.completed + job.failed, completed, failed)
    else:
        output = make("output", job.completed, completed)
    in_errors = not_run + (0 if spec.refused_rows_in_output else job.failed)
    return output, make("error", in_errors, None if not_run else failed)
