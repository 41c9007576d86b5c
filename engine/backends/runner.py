"""Runs the scheduler's steps through the network and its cache."""

import torch
from torch import Tensor

from ..cache.layout import Memory
from ..kernels.interface import StepTokens
from ..networks.shown import TEXT, Shown
from ..scheduling.scheduler import Chunk
from ..vision.viewer import Viewer
from .graphs import Graphs
from .packed_model import PackedModel
from .packing import pack_chunks, send


class Runner:
    def __init__(
        self, model: PackedModel, memories: list[Memory], max_sequences: int, viewer: Viewer | None = None
    ) -> None:
        self.model = model
        self._viewer = viewer
        self.graphs: Graphs | None = None
        self._memories = memories
        self._drawn = torch.zeros(max_sequences, dtype=torch.int32, device=model.device)

    def run(self, chunks: list[Chunk], read: list[int] | None = None) -> Tensor:
        """The chunks' hidden states, or at least those of the tokens in `read`. Valid until the next call."""
        batches = pack_chunks(chunks, self.model.layout, self.model.tilings, self.model.numbers)
        shown = self._viewer.show(chunks) if self._viewer else TEXT
        if self.graphs and self.graphs.fits(batches) and shown.features is None:
            return self.graphs.run(batches)
        return self.forward(send(batches, self.model.device), read, shown)

    def remember(self, tokens: Tensor) -> None:
        """Keep the tokens just drawn, so that the next step can use them before the host has seen them."""
        self._drawn[: len(tokens)] = tokens

    def forward(
        self, batches: list[StepTokens], read: list[int] | None = None, shown: Shown | None = None
    ) -> Tensor:
        ids = batches[0].token_ids
        shown = shown or (self._viewer.replayed(len(ids)) if self._viewer else TEXT)
        ids = torch.where(ids < 0, self._drawn.index_select(0, (-1 - ids).clamp_(min=0)), ids)
        batches = [batch._replace(token_ids=ids) for batch in batches]
        return self.model.forward(batches, self._memories, read, shown)
