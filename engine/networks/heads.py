"""From last hidden states to embeddings and class logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.transfers import upload
from ..requests import Request

Head = Callable[[Tensor], Tensor]
HIDDEN, LOGITS = (0,), ("logits",)


@dataclass(frozen=True, slots=True)
class Pooler:
    """Turns each row's hidden states into one vector, and that into the answer."""

    modes: tuple[str, ...]  # as sentence-transformers names them; several are put side by side
    head: Head  # takes and returns float32
    pad_id: int | None = None  # a decoder is scored at its last token that is not this
    reads: tuple[str | int, ...] = HIDDEN  # the way to the states within the forward pass's output
    token_head: Head | None = None  # applied to each token's state before pooling

    def read_length(self, request: Request) -> int:
        """The length up to the token at which `lasttoken` reads."""
        length = len(request.token_ids)
        while length > 1 and request.token_ids[length - 1] == self.pad_id:
            length -= 1
        return length

    def read_tokens(self, requests: list[Request]) -> list[int] | None:
        """Among the requests' tokens, end to end, the only ones whose states count. None for all."""
        if self.modes not in (("cls",), ("lasttoken",)):
            return None
        starts = accumulate((len(request.token_ids) for request in requests), initial=0)
        return [
            start + self._offset(self.modes[0], one) for start, one in zip(starts, requests, strict=False)
        ]

    def through(self, wrap: Callable[[Head], Head]) -> Self:
        return replace(self, head=wrap(self.head), token_head=self.token_head and wrap(self.token_head))

    def _offset(self, mode: str, request: Request) -> int:
        return (
            min(request.pool_from, len(request.token_ids) - 1)
            if mode == "cls"
            else self.read_length(request) - 1
        )

    def __call__(self, hidden: Tensor, requests: list[Request]) -> Tensor:
        """`hidden` holds the requests' tokens end to end. With no modes, it has one state a request."""
        if not self.modes:
            return self.head(hidden.float())
        if self.token_head:
            hidden = self.token_head(hidden.float())
        lengths = np.array([len(request.token_ids) for request in requests])
        starts = lengths.cumsum() - lengths
        skipped = np.minimum([request.pool_from for request in requests], lengths - 1)
        pooled = []
        for mode in self.modes:
            if mode in ("cls", "lasttoken"):
                offsets = [self._offset(mode, request) for request in requests]
                pooled.append(hidden[upload(starts + offsets, np.int64, hidden.device)].float())
                continue
            counts = lengths - skipped
            bags = counts.cumsum() - counts
            positions = np.arange(counts.sum()) + np.repeat(skipped - bags, counts)
            weights = None
            if mode == "weightedmean":
                weights = (positions + 1) / np.repeat(np.add.reduceat(positions + 1, bags), counts)
            elif mode == "mean_sqrt_len_tokens":
                weights = np.repeat(counts**-0.5, counts)
            pooled.append(
                functional.embedding_bag(
                    upload(positions + np.repeat(starts, counts), np.int64, hidden.device),
                    hidden.float(),
                    upload(bags, np.int64, hidden.device),
                    mode=mode if weights is None else "sum",
                    per_sample_weights=None
                    if weights is None
                    else upload(weights, np.float32, hidden.device),
                )
            )
        return self.head(torch.cat(pooled, dim=1))


# A classification model's own head, applied for each row. Its forward pass would see just one row.


def score_last_token(model: Any) -> Pooler:
    return Pooler(("lasttoken",), model.score.float(), model.config.get_text_config().pad_token_id)


def label_pooled(model: Any) -> Pooler:
    pool, label = model.base_model.pooler.float(), model.classifier.float()
    model.base_model.pooler = None
    return Pooler(("cls",), lambda x: label(pool(x[:, None])))


def label_first_token(model: Any) -> Pooler:
    label = model.classifier.float()
    return Pooler(("cls",), lambda x: label(x[:, None]))


def label_distilbert(model: Any) -> Pooler:
    return Pooler(
        ("cls",), torch.nn.Sequential(model.pre_classifier, torch.nn.ReLU(), model.classifier).float()
    )


def label_modernbert(model: Any) -> Pooler:
    return Pooler(
        (model.config.classifier_pooling,), torch.nn.Sequential(model.head, model.classifier).float()
    )
