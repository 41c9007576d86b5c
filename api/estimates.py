"""What a trial says of the whole job."""

from ..protocol.job_objects import Estimate
from ..protocol.states import Status
from ..store import reports, sources
from ..store.database import Database
from ..store.job_records import Job, Tally


def estimate_of(database: Database, job: Job) -> Estimate | None:
    if not job.spec.is_trial or job.status is not Status.COMPLETED or job.terms.dry_run or job.terms.retry_of:
        return None
    with database.read() as connection:
        rows = sources.total_span(connection, job.number)
    factor, usage = rows / job.total, Tally.of(job.tallies)
    # Each stage has workers of its own, so the slowest sets the pace.
    seconds = [times.seconds_for(factor) for times in job.output.times.values()] if job.output else []
    cut_off = sum(warning.count for warning in job.warnings if warning.code == "answer_cut")
    if job.failed:  # under a schema, it is the row's error
        groups = reports.causes_of(database, job).commonest
        cut_off += sum(group.count for group in groups if group.code == "answer_cut_short")
    return Estimate(
        rows=rows,
        input_tokens=round(usage.input_tokens * factor),
        output_tokens=round(usage.output_tokens * factor),
        seconds=max(seconds, default=None) if job.completed else None,
        cut_off=cut_off / job.total,
        failed=job.failed / job.total,
    )
