"""Every operation, by the name under which a stage is stored, and the seeds of their requests."""

import hashlib
from collections.abc import Mapping

from .best_of_n import RANK_CHOICES, SCORE_CHOICES
from .records import Operation
from .request import REQUEST

OPERATIONS: Mapping[str, Operation] = {
    "request": REQUEST,
    "score_choices": SCORE_CHOICES,
    "rank_choices": RANK_CHOICES,
}


def seed_of(job_seed: int, index: int, stage: int, ask: int) -> int:
    """Copies of a prompt get different answers, and a rerun or a retry gets the same ones."""
    text = f"{job_seed}:{index}:{stage}:{ask}" if stage or ask else f"{job_seed}:{index}"
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
