"""A network, with what it takes to pack a step for it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..adapters.mixing import Mix
from ..cache.layout import Layout, Memory
from ..kernels.interface import Kernels, StepTokens
from ..kernels.steady import Steady
from ..kernels.transfers import upload
from ..loading.loader import Loaded
from ..networks.encoder import Encoder
from ..networks.families import Family, short_length, text_body
from ..networks.hooked import Hooked
from ..networks.shown import TEXT, Shown
from ..networks.steps import Network, Obstacle, PackedStep, survey
from ..parallel.ranks import Ranks
from ..requests import Request
from .packing import Numbers, Tilings, choose_tilings, pack_whole, send


@dataclass(frozen=True, slots=True)
class PackedModel:
    network: Network
    kernels: Kernels
    layout: Layout
    tilings: Tilings
    short_length: int  # past this, LongRoPE stretches a row; 0 without it
    device: torch.device
    numbers: Numbers
    hooked: bool  # it runs transformers' own code
    capturable: bool  # a step never waits for the host

    @classmethod
    def build(cls, loaded: Loaded, family: Family, kernels: Kernels) -> Self:
        """Takes the loaded model's body apart."""
        model, info = loaded.model, loaded.info
        device, dtype = model.device, getattr(torch, info.dtype)
        body, *others = (text_body(each.model, family) for each in loaded.models.values())
        mix, length = Mix(body, others), max(each.info.max_length for each in loaded.models.values())
        if apart := mix.unmixable or (mix.switched if family.network is Encoder else []):
            raise Obstacle(f"an adapter has a {apart[0]} of its own")
        built = (Hooked if mix.switched else family.network)(body, kernels, length)
        network = mix.around(built) if mix.used else built
        page_size = 8 if device.type == "cpu" else 16  # a prefix is shared in whole pages
        layout = Layout(survey(network, device), page_size, length, dtype)
        return cls(
            network,
            kernels,
            layout,
            choose_tilings(kernels, layout, dtype),
            short_length(model.config),
            device,
            {name: number for number, name in enumerate(loaded.models)},
            isinstance(built, Hooked),
            not mix.asks_host,
        )

    def steadied(self, steady: Steady) -> Self:
        return replace(self, network=steady.around(self.network)) if self.hooked else self

    def split_over(self, ranks: Ranks) -> Self:
        """Rank 0 then sends each step to the others, which a graph could not."""
        network, kernels = ranks.mirrored(self.network), ranks.common(self.kernels)
        return replace(self, network=network, kernels=kernels, capturable=False)

    def forward(
        self,
        batches: list[StepTokens],
        memories: list[Memory],
        read: list[int] | None = None,
        shown: Shown = TEXT,
    ) -> Tensor:
        """Given `read`, only those tokens' states are right."""
        few = read is not None and len(read) < len(batches[0].token_ids)
        rows = upload(read, np.int64, self.device) if few else None
        return self.network(PackedStep(self.kernels, batches, memories, rows, shown))

    def forward_whole(
        self, requests: list[Request], memories: list[Memory], read: list[int] | None = None
    ) -> Tensor:
        batches = pack_whole(requests, self.layout, self.tilings, self.short_length, self.numbers)
        return self.forward(send(batches, self.device), memories, read)
