"""What the engine asks of whatever takes its steps. Each back end has one to generate, and one to score."""

from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ..cache.memory import Limits
from ..model_info import EngineOptions
from ..requests import Failed, Pooled
from ..scheduling.sequences import NOT_FINITE, Pending

_STEP_LIMITS = {  # (sequences, tokens) on a CPU and on a GPU
    "paged": ((128, 1024), (512, 8192)),
    "whole": ((256, 1024), (2048, 32768)),
    "padded": ((32, 2048), (128, 16384)),
}


class Occupancy(NamedTuple):
    running: int
    waiting: int
    capacity: int


class Stepper(Protocol):
    def add(self, pending: Pending) -> None:
        """Take a valid request, and finish it in some later step."""

    def step(self) -> None: ...

    def shrink(self) -> bool:
        """Take back a step that ran out of memory, and halve the steps. False if they cannot shrink."""

    def grow(self) -> None:
        """Double the steps, up to their full size."""

    def occupancy(self) -> Occupancy: ...


def step_limits(
    stepper: Literal["paged", "whole", "padded"], device: torch.device, options: EngineOptions
) -> Limits:
    sequences, tokens = _STEP_LIMITS[stepper][device.type == "cuda"]
    return Limits(options.max_sequences or sequences, options.max_step_tokens or tokens)


def pooled_results(values: NDArray[np.float32], pendings: list[Pending]) -> list[Pooled | Failed]:
    finite = np.all(np.isfinite(values), axis=1).tolist()
    rows = zip(values.copy(), finite, pendings, strict=True)  # a copy frees the pinned memory
    return [
        Pooled(row[: len(pending.request.labels) or None], pending.cached_tokens) if sound else NOT_FINITE
        for row, sound, pending in rows
    ]
