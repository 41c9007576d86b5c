"""Gives each packed step the features and positions of its images."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import Kernels
from ..kernels.transfers import staged, upload
from ..networks.shown import TEXT, Shown
from ..pictures import Run
from ..scheduling.scheduler import Chunk
from .encoding import KEPT_BYTES, Features, encoders_of
from .positions import RopeAxes
from .towers import TOWERS, Reach

_GRAPH_TOKENS = 4096  # more than any graph takes


class Viewer:
    """Make it before the model is taken apart. It takes a listed family's tower apart itself."""

    def __init__(self, models: Mapping[str | None, Any], kernels: Kernels, reproducible: bool) -> None:
        """`models` are by `Request.adapter`."""
        model = models[None]
        body, tower = model.base_model, TOWERS.get(model.config.model_type)
        self.reach = tower.reach(model.config) if tower else Reach()
        self.device_bytes = KEPT_BYTES if model.device.type == "cuda" else 0  # that the cache must leave
        self._device, self._dtype = model.device, model.dtype
        self._encoders = encoders_of(models, kernels, reproducible)
        self._features = Features()
        self._axes = RopeAxes.of(body)
        self._latest = torch.zeros(_GRAPH_TOKENS, dtype=torch.int32, device=self._device)

    def show(self, chunks: list[Chunk]) -> Shown:
        """Encodes the pictures that the chunks reach, unless they are kept."""
        seen: list[tuple[Chunk, Run, range]] = []  # with the run's positions within the chunk
        places: list[int] = []
        row = 0
        for chunk in chunks:
            runs = chunk.seat.runs
            for run in runs if runs and chunk.start < runs[-1].end else ():
                if within := range(max(run.start, chunk.start), min(run.end, chunk.end)):
                    seen.append((chunk, run, within))
                    places += range(row + within.start - chunk.start, row + within.stop - chunk.start)
            row += chunk.end - chunk.start
        if not seen:
            return self._text(self._axes, chunks) if self._axes else TEXT
        spans = [(chunk.sequence, range(chunk.start, chunk.end)) for chunk in chunks]
        shifts = self._axes.shifts(spans) if self._axes else None
        return Shown(
            upload(places, np.int64, self._device),
            self._features_of(seen),
            None if shifts is None else upload(np.concatenate(shifts, 1)[:, None], np.int32, self._device),
            self._horizons(chunks, seen, places) if self.reach.tokens else (),
        )

    def replayed(self, tokens: int) -> Shown:
        """What a graph reads: the last step that had no image tokens, in memory that never moves."""
        return Shown(shifts=self._latest[:tokens]) if self._axes else TEXT

    def _features_of(self, seen: list[tuple[Chunk, Run, range]]) -> Tensor:
        wanted = [
            (self._encoders[chunk.sequence.pending.request.adapter], run.picture) for chunk, run, _ in seen
        ]
        parts = [
            features.narrow(1, run.skipped + at.start - run.start, len(at))
            for features, (_, run, at) in zip(self._features.of(wanted), seen, strict=True)
        ]
        return torch.cat(parts, 1).to(self._dtype)

    def _horizons(
        self, chunks: list[Chunk], seen: list[tuple[Chunk, Run, range]], places: list[int]
    ) -> tuple[Tensor | None, ...]:
        assert all(at.stop == run.end for _, run, at in seen), "no chunk ends within a run"
        last = np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks])
        last[places] = np.repeat([run.end - 1 for _, run, _ in seen], [len(at) for *_, at in seen])
        horizons = upload(last, np.int32, self._device)
        return tuple(horizons if both_ways else None for both_ways in self.reach.layers)

    def _text(self, axes: RopeAxes, chunks: list[Chunk]) -> Shown:
        """Text has one position on all axes, and only an image changes its shift."""
        each = [axes.of_row(chunk.sequence, chunk.start)[0] if chunk.seat.runs else 0 for chunk in chunks]
        shifts = np.repeat(np.array(each, np.int32), [chunk.end - chunk.start for chunk in chunks])
        if len(shifts) > _GRAPH_TOKENS:
            return Shown(shifts=upload(shifts, np.int32, self._device))
        self._latest[: len(shifts)].copy_(staged(torch.from_numpy(shifts), self._device), non_blocking=True)
        return self.replayed(len(shifts))
