"""Puts the packed back end together, and tries it before it serves."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..cache import memory
from ..cache.cache import Cache
from ..cache.memory import Limits, Room
from ..kernels.checked import describe
from ..kernels.interface import Kernels
from ..kernels.steady import Steady
from ..loading.loader import Loaded
from ..model_info import EngineOptions, ModelError, ModelInfo
from ..networks.families import Family, family_of, is_causal
from ..networks.heads import HIDDEN, LOGITS, Head, Pooler
from ..networks.label_head import LabelHead
from ..networks.language_head import language_head
from ..networks.steps import Obstacle
from ..sampling.sampler import Sampler
from ..scheduling.scheduler import Scheduler
from . import trial
from .graphs import Graphs
from .packed_model import PackedModel
from .paged import PagedStepper
from .runner import Runner
from .stepper import Stepper, step_limits
from .whole import WholeStepper, take_in_order

log = logging.getLogger(__name__)


class Packed:
    """Raises Obstacle, having taken the model apart, if that turns out to need the padded back end."""

    def __init__(self, loaded: Loaded, kernels: Kernels, steady: Steady | None = None) -> None:
        model, info = loaded.model, loaded.info
        family = family_of(model.config) or Family(listed=False)  # a wrapper may load as its text model alone
        self._config, self._info = model.config, info
        self._weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self._labels = LabelHead(model, kernels, loaded.label_ids)
        rows = trial.make_rows(info)
        with _as_obstacle(family):
            reference = None if family.listed else trial.Reference(model, info, rows)
            pooler = loaded.pooler or (family.classifier(model) if info.kind == "reward" else None)
            self._model = PackedModel.build(loaded, family, kernels)
            plain: Head = torch.nn.Identity()  # from hidden states to what the plain model returns
            if pooler is None or pooler.reads == LOGITS:
                plain = language_head(model, kernels)
                pooler = pooler and _after(plain, pooler)
            elif not loaded.pooler:
                plain = pooler.head
            if steady:
                self._model, plain = self._model.steadied(steady), steady.around(plain)
                pooler = pooler and pooler.through(steady.around)
            self._head: Head | Pooler = pooler or plain
            self._whole = pooler is not None and not (
                is_causal(model.config) and pooler.modes == ("lasttoken",)
            )
            outputs = (trial.run_whole if self._whole else trial.run_apart)(self._model, rows)
            if reference:
                reference.require(
                    outputs._replace(hidden=outputs.hidden.float()) if pooler else outputs, plain
                )

    def start(self, options: EngineOptions, sampler: Sampler) -> tuple[Stepper, ModelInfo]:
        """The back end, and the model's facts with any limit that its cache sets."""
        model, layout, head = self._model, self._model.layout, self._head
        limits = step_limits("whole" if self._whole else "paged", model.device, options)
        if self._whole:
            assert isinstance(head, Pooler)
            memories = layout.allocate(0, 0, model.device)
            backend = WholeStepper(
                lambda rows: head(model.forward_whole(rows, memories, head.read_tokens(rows)), rows),
                take_in_order,
                *limits,
            )
            memory.hold_step(self._config, self._info, limits, model.device)
            return backend, self._info

        room = memory.measure_room(
            layout, self._config, self._info, options, limits, self._weight_bytes, model.device
        )
        limits = limits._replace(sequences=min(limits.sequences, room.states or limits.sequences))
        info = replace(
            self._info,
            max_length=memory.fit_length(self._info.max_length, layout, room.pages, limits, options),
        )
        runner = Runner(model, layout.allocate(*room, model.device), limits.sequences)
        log.info(
            "the cache holds %d tokens and %d recurrent states in %.1f GiB",
            room.pages // len(layout.tables) * layout.page_size,
            room.states,
            (room.pages * layout.page_bytes + room.states * layout.state_bytes) / 2**30,
        )
        on_gpu = model.device.type == "cuda"
        if on_gpu and not options.eager:
            add_graphs(runner, room, limits, info, Graphs.capture)
        memory.hold_step(self._config, info, limits, model.device)
        scheduler = _scheduler(model, room, limits)
        return PagedStepper(scheduler, runner, head, self._labels, sampler, overlap=on_gpu), info


def _after(head: Head, pooler: Pooler) -> Pooler:
    return replace(pooler, reads=HIDDEN, head=lambda hidden: pooler.head(head(hidden)))


def add_graphs(
    runner: Runner, room: Room, limits: Limits, info: ModelInfo, capture: Callable[[Graphs], None]
) -> None:
    """They stay only if they give what the same steps give without them."""
    model, rows = runner.model, trial.make_rows(info, shared_tokens=288)
    expected = trial.run_paged(runner, _scheduler(model, room, limits), rows)
    graphs = Graphs(runner.forward, model, limits, model.layout.pages_for(info.max_length))
    try:
        capture(graphs)
    except RuntimeError as error:
        log.warning("running without CUDA graphs, whose capture failed: %s", error)
        return
    runner.graphs = graphs
    replayed = trial.run_paged(runner, _scheduler(model, room, limits), rows)
    if gap := trial.excess(replayed.hidden, expected.hidden, info):
        log.warning("running without CUDA graphs, whose results differ by %.1f%%", 100 * gap)
        runner.graphs = None


def _scheduler(model: PackedModel, room: Room, limits: Limits) -> Scheduler:
    return Scheduler(Cache(model.layout, *room), *limits, model.short_length)


@contextmanager
def _as_obstacle(family: Family) -> Iterator[None]:
    """An unlisted family's code may fail in any way on packed tokens."""
    try:
        yield
    except (Obstacle, ModelError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if family.listed:
            raise
        raise Obstacle(f"its code does not run on packed tokens ({describe(error)})") from error
