"""Results as JSON lines: a whole job's, or those of its output or error file."""

from collections.abc import Collection, Iterator

from ..rows.result_lines import as_answered, line_of
from ..store.outputs import Fate
from .reading import EVERY_FATE, Results


def result_lines(results: Results, fates: Collection[Fate] = EVERY_FATE) -> Iterator[bytes]:
    return (line_of(entry.job.id, entry.result, entry.row) for entry in results.in_order(fates))


def file_lines(results: Results, file_id: str, max_n: int) -> Iterator[bytes]:
    job, ran = results.job, {Fate.SUCCEEDED, Fate.FAILED}
    in_output = ran if job.spec.refused_rows_in_output else {Fate.SUCCEEDED}
    if file_id != job.output_file_id:
        return result_lines(results, EVERY_FATE - in_output)
    if not job.spec.refused_rows_as_empty:
        return result_lines(results, in_output)
    return (
        as_answered(
            line_of(job.id, entry.result, entry.row), results.parsed(entry), job.times.created_at, max_n
        )
        for entry in results.in_order(ran, with_rows=True)
    )
