"""Puts the packed back end together, and tries it before it serves."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..adapters.lora import held_bytes
from ..cache import memory
from ..cache.cache import Cache
from ..cache.layout import Memory
from ..cache.memory import Limits, Room
from ..kernels.checked import describe
from ..kernels.interface import Kernels
from ..kernels.steady import Steady
from ..loading.loader import Loaded
from ..model_info import EngineOptions, ModelError, ModelInfo
from ..networks.families import Family, family_of
from ..networks.heads import Pooler
from ..networks.steps import Obstacle
from ..sampling.sampler import Sampler
from ..scheduling.scheduler import Scheduler
from . import rehearsal
from .graphs import Graphs
from .images import PackedImages
from .lanes import in_lanes
from .packed_model import PackedModel
from .paged import PagedStepper
from .readers import Reader, heads_of, pool_whole, take_by_adapter
from .runner import Runner
from .stepper import Stepper, step_limits
from .whole import WholeStepper

log = logging.getLogger(__name__)


class Packed:
    """Raises Obstacle, having taken the model apart, if that turns out to need the padded back end."""

    def __init__(self, loaded: Loaded, kernels: Kernels, steady: Steady | None = None) -> None:
        model, info = loaded.model, loaded.info
        family = family_of(model.config) or Family(listed=False)  # a wrapper may load as its text model alone
        self._config, self._infos = model.config, {name: each.info for name, each in loaded.models.items()}
        if padded := [name for name, own in self._infos.items() if own.backend != "packed"]:
            raise Obstacle(f"its adapter {padded[0]} cannot")
        self._weight_bytes = held_bytes(each.model for each in loaded.models.values())
        self._images = PackedImages(loaded, kernels, reproducible=steady is not None)
        rows = rehearsal.make_rows(info)
        with _as_obstacle(family):
            reference = None if family.listed else rehearsal.Reference(model, info, rows)
            self._heads = heads_of(loaded, family, kernels)
            self._model = PackedModel.build(loaded, family, kernels)
            for heads in dict.fromkeys(self._heads.values()):
                heads.finish(steady)
            if steady:
                self._model = self._model.steadied(steady)
            own = self._heads[None]
            outputs = (rehearsal.run_whole if own.whole else rehearsal.run_apart)(self._model, rows)
            if reference:
                pools = isinstance(own.head, Pooler)
                reference.require(
                    outputs._replace(hidden=outputs.hidden.float()) if pools else outputs, own.plain
                )
        self._images.check(self._model, own.plain)
        self._ranks = loaded.ranks
        if self._ranks:
            self._model = self._model.split_over(self._ranks)

    def start(
        self, options: EngineOptions, samplers: Mapping[str | None, Sampler]
    ) -> tuple[Stepper, dict[str | None, ModelInfo]]:
        """The stepper, and each model's facts with any limit that its cache sets."""
        infos, steppers = self._images.settle(options, self._infos), dict[str | None, Stepper]()
        whole = [name for name, heads in self._heads.items() if heads.whole]
        for size in {infos[name].output_size for name in whole}:
            names = [name for name in whole if infos[name].output_size == size]
            steppers |= dict.fromkeys(names, self._start_whole(options, names))
        if paged := [name for name in infos if name not in whole]:
            # The cache must suit the one that asks most of it.
            info = min((infos[name] for name in paged), key=lambda own: own.kind != "generation")
            info = replace(info, max_length=max(infos[name].max_length for name in paged))
            readers = [
                Reader(self._heads[name].head, self._heads[name].labels, samplers[name]) for name in paged
            ]
            # Equal readers become one object, whose rows go through the head together.
            shared = {name: readers[readers.index(own)] for name, own in zip(paged, readers, strict=True)}
            stepper, length = self._start_paged(options, info, shared)
            steppers |= dict.fromkeys(paged, stepper)
            infos |= {
                name: replace(infos[name], max_length=min(infos[name].max_length, length)) for name in paged
            }
        return in_lanes(steppers), infos

    def _start_whole(self, options: EngineOptions, names: list[str | None]) -> Stepper:
        model, limits = self._model, step_limits("whole", self._model.device, options)
        poolers = {name: head for name in names if isinstance(head := self._heads[name].head, Pooler)}
        memories = self._allocate(Room(0, 0))
        forward = functools.partial(
            pool_whole, lambda rows, read: model.forward_whole(rows, memories, read), poolers
        )
        memory.hold_step(self._config, self._infos[names[0]], limits, model.device)
        return WholeStepper(forward, take_by_adapter, *limits)

    def _start_paged(
        self, options: EngineOptions, info: ModelInfo, readers: Mapping[str | None, Reader]
    ) -> tuple[Stepper, int]:
        """Also the longest row that its cache holds."""
        model, layout = self._model, self._model.layout
        limits = step_limits("paged", model.device, options)
        viewer, run_tokens = self._images.viewer, self._images.run_tokens
        held = self._weight_bytes + (viewer.device_bytes if viewer else 0)
        room = memory.measure_room(layout, self._config, info, options, limits, held, model.device)
        if self._ranks:  # one scheduler places every rank's pages
            room = Room(*map(min, *self._ranks.exchange(room)))
        limits = limits._replace(sequences=min(limits.sequences, room.states or limits.sequences))
        widest = limits._replace(step_tokens=max(limits.step_tokens, run_tokens))
        info = replace(
            info, max_length=memory.fit_length(info.max_length, layout, room.pages, widest, options)
        )
        runner = Runner(model, self._allocate(room), limits.sequences, viewer)
        log.info(
            "the cache holds %d tokens and %d recurrent states in %.1f GiB",
            room.pages // len(layout.tables) * layout.page_size,
            room.states,
            (room.pages * layout.page_bytes + room.states * layout.state_bytes) / 2**30,
        )
        on_gpu = model.device.type == "cuda"
        if on_gpu and model.capturable and not options.eager:
            add_graphs(runner, room, limits, info, Graphs.capture)
        memory.hold_step(self._config, info, limits, model.device)
        scheduler = _scheduler(model, room, limits, run_tokens)
        return PagedStepper(scheduler, runner, readers, overlap=on_gpu), info.max_length

    def _allocate(self, room: Room) -> list[Memory]:
        memories = self._model.layout.allocate(*room, self._model.device)
        return self._ranks.common(memories) if self._ranks else memories


def add_graphs(
    runner: Runner, room: Room, limits: Limits, info: ModelInfo, capture: Callable[[Graphs], None]
) -> None:
    """They stay only if they give what the same steps give without them."""
    model, rows = runner.model, rehearsal.make_rows(info, shared_tokens=288)
    expected = rehearsal.run_paged(runner, _scheduler(model, room, limits), rows)
    graphs = Graphs(runner.forward, model, limits, model.layout.pages_for(info.max_length))
    try:
        capture(graphs)
    except RuntimeError as error:
        log.warning("running without CUDA graphs, whose capture failed: %s", error)
        return
    runner.graphs = graphs
    replayed = rehearsal.run_paged(runner, _scheduler(model, room, limits), rows)
    if gap := rehearsal.excess(replayed.hidden, expected.hidden, info):
        log.warning("running without CUDA graphs, whose results differ by %.1f%%", 100 * gap)
        runner.graphs = None


def _scheduler(model: PackedModel, room: Room, limits: Limits, run_tokens: int = 0) -> Scheduler:
    return Scheduler(Cache(model.layout, *room), *limits, model.short_length, run_tokens)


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
