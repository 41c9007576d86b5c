"""Every operation, by the name under which a stage is stored, and the seeds of their requests."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from .choosing import Best, Keep, Vote
from .decide import Decide
from .extract import Extract
from .generate import Generate
from .records import Operation
from .request import Request
from .score import Score
from .split import Split
from .vectors import Embed, Pool

OPERATIONS: Mapping[str, type[Operation[Any]]] = {
    "request": Request,  # which only recipes have
    "generate": Generate,
    "embed": Embed,
    "score": Score,
    "decide": Decide,
    "split": Split,
    "extract": Extract,
    "keep": Keep,
    "best": Best,
    "vote": Vote,
    "pool": Pool,
}


def seed_of(job_seed: int, row: int | str, stage: int, ask: int) -> int:
    """Copies of a prompt get different answers, and a rerun or a retry gets the same ones.

    `row` is the row's id, or its index if the job has no `id_column`.
    """
    place = row if isinstance(row, int) else json.dumps(row)  # in quotes, as an id may hold a colon
    text = f"{job_seed}:{place}:{stage}:{ask}" if stage or ask else f"{job_seed}:{place}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
