"""Small steps, padded to a few fixed sizes in fixed buffers, so that each size can be one CUDA graph."""

import bisect
import functools
import gc
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..cache.memory import Limits
from ..kernels.interface import MAX_PARTS, StepTokens, Tiling
from ..kernels.transfers import staged
from .packed_model import PackedModel

_SIZES = [8, 16, *range(32, 512, 32), *range(512, 2049, 128)]  # tokens; larger steps hide their launches


class Graphs:
    """The tiles live in device memory, so one graph serves any mix of decode and prefill."""

    def __init__(
        self,
        forward: Callable[[list[StepTokens]], Tensor],
        model: PackedModel,
        limits: Limits,
        max_pages: int,
    ) -> None:
        self._sizes = _SIZES[: bisect.bisect_left(_SIZES, limits.step_tokens) + 1]
        self._max_sequences = sequences = limits.sequences
        tokens, tables, tilings = self._sizes[-1], model.layout.tables, model.tilings
        zeros = functools.partial(torch.zeros, dtype=torch.int32, device=model.device)
        common = [
            zeros(tokens),
            zeros(0),
            zeros(tokens),
            zeros(tokens),
            zeros(sequences, 4),
            zeros(sequences, 2),
        ]
        adapters, tiles = zeros(tokens), {}
        for kind, tiling in tilings.items():
            most = sequences * MAX_PARTS + tiling.parallel_tiles
            tiles[kind] = [zeros(tokens + most, 6), zeros(most, 6), zeros(sequences), zeros(3)]
        self._buffers = [
            StepTokens._make(
                [*common, zeros(tokens) - 1, zeros(sequences * max_pages), *tiles[kind], adapters]
            )
            for kind in tables
        ]
        self._steps: dict[int, Callable[[], Tensor]] = {}
        for size in self._sizes:
            views = [
                self._view(own, size, tilings[kind]) for own, kind in zip(self._buffers, tables, strict=True)
            ]
            self._steps[size] = functools.partial(forward, views)

    def capture(self) -> None:
        """Without this the same steps run uncaptured. The buffers hold only padding, so nothing is stored."""
        gc.collect()  # an earlier engine's graphs must not be freed during a capture
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for size in reversed(self._sizes):  # the largest first, so that the others fit in its memory
                self._steps[size]()  # compiles the kernels
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool)
                try:
                    hidden = self._steps[size]()
                finally:
                    graph.capture_end()
                self._steps[size] = functools.partial(_replay, graph, hidden)
        torch.cuda.current_stream().wait_stream(stream)

    def fits(self, batches: list[StepTokens]) -> bool:
        return len(batches[0].token_ids) <= self._sizes[-1]

    def run(self, batches: list[StepTokens]) -> Tensor:
        """`batches` are on the host. Padding belongs to no span or tile, so it touches no cache or state."""
        tokens = len(batches[0].token_ids)
        size = self._sizes[bisect.bisect_left(self._sizes, tokens)]
        padding = {"token_ids": (size, 0), "positions": (size, 0), "slots": (size, -1)}
        padding["parts"] = (min(size, self._max_sequences), 0)
        filled = set()
        for buffers, batch in zip(self._buffers, batches, strict=True):
            for name, buffer, field in zip(StepTokens._fields, buffers, batch, strict=True):
                if id(buffer) not in filled and len(buffer):
                    padded = _pad(field, *padding[name]) if name in padding else field
                    buffer[: len(padded)].copy_(staged(padded, buffer.device), non_blocking=True)
                    filled.add(id(buffer))
        return self._steps[size]()[:tokens]

    def _view(self, buffers: StepTokens, size: int, tiling: Tiling) -> StepTokens:
        """A view's tile count only sizes the grid: the kernels stride on into the buffer, up to `counts`."""
        sequences = min(size, self._max_sequences)
        return buffers._replace(
            token_ids=buffers.token_ids[:size],
            positions=buffers.positions[:size],
            stretched=buffers.stretched[:size],
            adapters=buffers.adapters[:size],
            states=buffers.states[:sequences],
            slots=buffers.slots[:size],
            wide_tiles=buffers.wide_tiles[: size // tiling.tile_tokens + tiling.parallel_tiles],
            narrow_tiles=buffers.narrow_tiles[: sequences + tiling.parallel_tiles],
            parts=buffers.parts[:sequences],
        )


def _pad(field: Tensor, size: int, value: int) -> Tensor:
    return functional.pad(field, (0, size - len(field)), value=value)


def _replay(graph: torch.cuda.CUDAGraph, hidden: Tensor) -> Tensor:
    graph.replay()
    return hidden
