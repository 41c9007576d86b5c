"""Makes a model whose weights are one rank's slices compute what the whole one does."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ..kernels.cuts import Cut
from ..kernels.steady import unwatched
from .plans import Plan
from .ranks import Ranks


def join(model: Any, plan: Plan, ranks: Ranks) -> None:
    for path, cuts in plan.cuts.items():
        model.get_submodule(path).cuts = cuts
    for path, sizes in plan.sizes.items():
        vars(model.get_submodule(path)).update(sizes)
    model.config.get_text_config().update(plan.settings)
    for path in plan.summed:
        layer = model.get_submodule(path)
        layer.finish = ranks.sum  # for the kernel that takes its place
        layer.register_forward_hook(lambda _, __, part: ranks.sum(part))
    for path, tokens in plan.tables.items():
        table = model.get_submodule(path)
        table.padding_idx = None  # which only training reads, and which may be another rank's
        table.forward = ranks.mirrored(unwatched(functools.partial(_look_up, table.forward, tokens, ranks)))
    if plan.head:
        part = model.get_submodule(plan.head)
        model.set_submodule(plan.head, _Head(part, ranks, part.out_features))
    for buffer in model.buffers():
        if isinstance(buffer, Tensor):  # a quantised weight has been through the plan
            buffer.data = buffer.clone()  # a view would keep its whole file mapped


def _look_up(own: Callable[[Tensor], Tensor], tokens: range, ranks: Ranks, ids: Tensor) -> Tensor:
    elsewhere = (ids < tokens.start) | (ids >= tokens.stop)
    found = own((ids - tokens.start).masked_fill_(elsewhere, 0))
    return ranks.sum(found.masked_fill_(elsewhere[..., None], 0))


class _Head(nn.Module):
    """Each rank computes its tokens' logits. What the model then does to them, rank 0 does alone."""

    def __init__(self, part: nn.Linear, ranks: Ranks, tokens: int) -> None:
        super().__init__()
        self.part, self._ranks, self._tokens = part, ranks, tokens
        self.cuts: dict[str, Cut] = {}  # it is split, and its weights are its part's
        self.forward = ranks.mirrored(self._logits)

    def __copy__(self) -> "_Head":
        """An adapter's copy must run its own part, which may be the one that a kernel takes over."""
        return _Head(self.part, self._ranks, self._tokens)

    def _logits(self, hidden: Tensor) -> Tensor:
        own, each = self.part(hidden), -(-self._tokens // self._ranks.size)
        parts = self._ranks.gather(functional.pad(own, (0, each - own.shape[-1])))
        return parts.movedim(0, -2).flatten(-2)[..., : self._tokens].contiguous()
