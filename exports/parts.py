"""Where a job's results are cut into parts."""

from itertools import pairwise

from ..locations.parts import MAX_PARTS
from ..store import outputs
from ..store.database import Database
from ..store.job_records import Job


def part_ranges(database: Database, job: Job, part_bytes: int) -> list[range]:
    """The indices of each part. A part ends with the row that brings what is stored of it to `part_bytes`."""
    starts, held, end = [0], 0, 0
    for index, size in outputs.sizes_in_order(database, job):
        if held >= part_bytes and len(starts) < MAX_PARTS:
            starts.append(index)
            held = 0
        held, end = held + size, index + 1
    return [range(*bounds) for bounds in pairwise([*starts, end])]
