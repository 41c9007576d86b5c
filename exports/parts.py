"""Where a job's results are cut into parts."""

import heapq
from collections.abc import Sequence
from itertools import groupby, pairwise
from operator import itemgetter

from ..locations.parts import MAX_PARTS
from ..store import outputs
from ..store.database import Database
from ..store.job_records import Job


def part_ranges(database: Database, job: Job, part_bytes: int, retries: Sequence[Job] = ()) -> list[range]:
    """The indices of each part. A part ends with the row that brings what is stored of it to `part_bytes`."""
    starts, held, end = [0], 0, 0
    sizes = heapq.merge(*(outputs.sizes_in_order(database, each) for each in (job, *retries)))
    for index, of_row in groupby(sizes, itemgetter(0)):
        if held >= part_bytes and len(starts) < MAX_PARTS:
            starts.append(index)
            held = 0
        held, end = held + max(size for _, size in of_row), index + 1
    return [range(*bounds) for bounds in pairwise([*starts, end])]
