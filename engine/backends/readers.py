"""How each model of a packed engine makes answers of hidden states. Adapters share a head where they can."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters.places import head_tensors
from ..kernels.interface import Kernels
from ..kernels.steady import Steady
from ..loading.loader import Loaded
from ..networks.families import Family, is_causal
from ..networks.heads import HIDDEN, LOGITS, Head, Pooler
from ..networks.label_head import LabelHead
from ..networks.language_head import language_head
from ..requests import Request
from ..sampling.sampler import Sampler
from ..scheduling.sequences import Pending
from .whole import take_in_order


class Heads:
    """Make it before the model is taken apart, and `finish` it after."""

    def __init__(self, loaded: Loaded, family: Family, kernels: Kernels) -> None:
        self._loaded, self._kernels = loaded, kernels
        self.labels = LabelHead(loaded.model, kernels, loaded.label_ids)
        self._pooler = loaded.pooler or (
            family.classifier(loaded.model) if loaded.info.kind == "reward" else None
        )
        self.whole = self._pooler is not None and not (  # its rows are computed in one pass, with no cache
            is_causal(loaded.model.config) and self._pooler.modes == ("lasttoken",)
        )

    def finish(self, steady: Steady | None) -> None:
        pooler, loaded = self._pooler, self._loaded
        del self._loaded  # or the weights that were taken apart would stay
        plain: Head = torch.nn.Identity()
        if pooler is None or pooler.reads == LOGITS:
            plain = language_head(loaded.model, self._kernels)
            pooler = pooler and _after(plain, pooler)
        elif not loaded.pooler:
            plain = pooler.head
        if steady:
            plain, pooler = steady.around(plain), pooler and pooler.through(steady.around)
        self.plain = plain  # from hidden states to what the plain model returns
        self.head: Head | Pooler = pooler or plain


class Reader(NamedTuple):
    head: Head | Pooler
    labels: LabelHead
    sampler: Sampler


def heads_of(loaded: Loaded, family: Family, kernels: Kernels) -> dict[str | None, Heads]:
    def key(each: Loaded) -> object:
        tensors = [id(held) for _, _, held in head_tensors(each.model)]
        return (type(each.model), each.label_ids, *tensors) if each.info.kind == "generation" else id(each)

    keys = {name: key(each) for name, each in loaded.models.items()}
    firsts = {keys[name]: each for name, each in reversed(loaded.models.items())}
    made = {own: Heads(each, family, kernels) for own, each in firsts.items()}
    return {name: made[own] for name, own in keys.items()}


def take_by_adapter(waiting: deque[Pending], max_rows: int, max_tokens: int) -> list[Pending]:
    return sorted(take_in_order(waiting, max_rows, max_tokens), key=lambda each: each.request.adapter or "")


def pool_whole(
    forward: Callable[[list[Request], list[int] | None], Tensor],
    poolers: Mapping[str | None, Pooler],
    requests: list[Request],
) -> Tensor:
    """One pass for all the requests, and then a pooler for each run of them."""
    runs = [
        (poolers[name], list(run)) for name, run in itertools.groupby(requests, lambda each: each.adapter)
    ]
    lengths = [sum(len(request.token_ids) for request in run) for _, run in runs]
    own = [pooler.read_tokens(run) for pooler, run in runs]
    starts = itertools.accumulate(lengths, initial=0)
    read = [start + token for tokens, start in zip(own, starts, strict=False) for token in tokens or ()]
    hidden = forward(requests, None if None in own else read).split_with_sizes(lengths)
    return torch.cat([pooler(states, run) for (pooler, run), states in zip(runs, hidden, strict=True)])


def _after(head: Head, pooler: Pooler) -> Pooler:
    return replace(pooler, reads=HIDDEN, head=lambda hidden: pooler.head(head(hidden)))
