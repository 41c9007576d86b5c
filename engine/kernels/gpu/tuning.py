"""Chooses among a kernel's block shapes by timing them on this device, and remembers the choice on disk."""

import contextvars
import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from ...model_info import ModelError

log = logging.getLogger(__name__)

Blocks = TypeVar("Blocks", bound=tuple[int, ...])
Timer = Callable[[Callable[[], object]], float]

# Sums in another order change about one rounded output in 50,000, so a check needs this many to show it.
CHECKED_OUTPUTS = 2**20
_LEAST_GAIN = 0.03  # over the default; less may be noise
_TOLERANCE = 0.02  # of the largest output, where the last bits may differ


class Trial(NamedTuple):
    """Made-up work for one kernel."""

    timed: Callable[[Any], object]  # takes the blocks
    checked: Callable[[Any, bool], Tensor]  # and whether only to compile
    expected: Callable[[], Tensor]  # of `checked`


def time_on_device(run: Callable[[], object]) -> float:
    """Each run starts with a cold L2 cache, as a layer does."""
    return float(triton.testing.do_bench(run, warmup=2, rep=10, return_mode="median"))


class Tuner:
    """Without a timer, every kernel keeps its default."""

    def __init__(self, reproducible: bool, timer: Timer | None = None) -> None:
        self.reproducible = reproducible
        self._timer = timer
        self._chosen: dict[tuple[object, ...], Any] = {}

    def choose(
        self, work: tuple[object, ...], candidates: Sequence[Blocks], make_trial: Callable[[], Trial]
    ) -> Blocks:
        """The first candidate is the default. `work` names the kernel, and all that its speed depends on."""
        if self._timer is None or len(candidates) == 1:
            return candidates[0]
        if work not in self._chosen:
            named = {repr(blocks): blocks for blocks in candidates}
            store = get_cache_manager(_digest(_setting(), self.reproducible, work, candidates))
            path = store.get_file("blocks.txt")
            if not (chosen := path and named.get(Path(path).read_text(errors="replace"))):
                if _capturing():
                    return candidates[0]
                try:
                    chosen = self._fastest(work, candidates, make_trial(), self._timer)
                    store.put(repr(chosen), "blocks.txt")
                except torch.OutOfMemoryError:  # the next start may have the room
                    log.warning("no memory to time the blocks of %s, so it keeps its default", work)
                    chosen = candidates[0]
            self._chosen[work] = chosen
        blocks: Blocks = self._chosen[work]
        return blocks

    def _fastest(
        self, work: tuple[object, ...], candidates: Sequence[Blocks], trial: Trial, timer: Timer
    ) -> Blocks:
        contextvars.copy_context().run(_compile_together, trial, candidates)
        expected, times = trial.expected(), {}
        margin = 0.0 if self.reproducible else _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max())
        for blocks in candidates:
            try:
                if torch.allclose(trial.checked(blocks, False), expected, 0, margin, equal_nan=True):
                    times[blocks] = timer(functools.partial(trial.timed, blocks))
                else:
                    log.info("%s: %s is left out, since it gives other results", work, blocks)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # most often it needs more shared memory than the card has
                if blocks == candidates[0]:
                    raise
                log.debug("%s: %s cannot run: %s", work, blocks, error)
        if candidates[0] not in times:
            remedy = "start without --reproducible" if self.reproducible else "try --backend padded"
            raise ModelError(f"on this GPU, {work[0]} gives results that depend on the batch; {remedy}")
        best, default = min(times, key=times.__getitem__), times[candidates[0]]
        best = best if times[best] < (1 - _LEAST_GAIN) * default else candidates[0]
        log.info("%s: chose %s, at %.3f ms; the default takes %.3f ms", work, best, times[best], default)
        return best


def random_like(like: Tensor, *shape: int) -> Tensor:
    """From a generator of its own, so that a first start and a later one leave torch's in the same state."""
    return like.new_empty(shape).normal_(generator=torch.Generator(like.device).manual_seed(sum(shape)))


def _compile_together(trial: Trial, candidates: Sequence[object]) -> None:
    """A failure shows again when its candidate runs. It leaves Triton's mode set, in this context only."""
    with suppress(Exception), ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
        for blocks in candidates:
            trial.checked(blocks, True)


def _capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def _setting() -> tuple[object, ...]:
    """What a choice holds for."""
    return _device(), triton.__version__, _sources()


def _device() -> tuple[object, ...]:
    if not torch.cuda.is_available():
        return ("interpreter",)
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return card.name, card.major, card.minor, card.multi_processor_count


@functools.cache
def _sources() -> str:
    return _digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
