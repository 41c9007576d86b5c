"""Raw log-probabilities of chosen or given tokens."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.transfers import Download, upload
from ..requests import Logprobs

_PROMPT_BLOCK = 128  # positions whose logits exist at one time, however long the prompt


def _measure(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    width = logits.shape[1]
    if spare := -width % 4:  # CUDA sums a row in an order that depends on its address, modulo 16 bytes
        logits = functional.pad(logits, (0, spare), value=-torch.inf)
    logprobs = logits.float().log_softmax(-1)[:, :width]
    likeliest = torch.cat([_likeliest(rows, min(top, width)) for rows in logprobs.split(_PROMPT_BLOCK)])
    return logprobs.gather(1, tokens[:, None].long())[:, 0], logprobs.gather(1, likeliest), likeliest


def _likeliest(logprobs: Tensor, count: int) -> Tensor:
    """Of equals the lowest token comes first. `topk` orders them by `count`, which other rows may raise."""
    if not count:
        return logprobs.new_empty((len(logprobs), 0), dtype=torch.int64)
    ranks = logprobs.abs().view(torch.int32).long()  # a positive float's bits grow with it
    ranks.bitwise_left_shift_(32).add_(torch.arange(ranks.shape[1], device=ranks.device))
    return ranks.topk(count, largest=False).indices


def of_tokens(logits: Tensor, tokens: Tensor, top: int) -> Download:
    return Download(*_measure(logits, tokens, top))


def of_prompt(head: Callable[[Tensor], Tensor], hidden: Tensor, following: list[int], top: int) -> Download:
    """Each hidden state's logprob of the token that follows it."""
    tokens = upload(following, np.int64, hidden.device)
    pairs = zip(hidden.split(_PROMPT_BLOCK), tokens.split(_PROMPT_BLOCK), strict=True)
    blocks = [_measure(head(states), targets, top) for states, targets in pairs]
    return Download(*(torch.cat(column) for column in zip(*blocks, strict=True)))


def read(download: Download) -> list[Logprobs]:
    columns = (column.tolist() for column in download.wait())
    return [
        Logprobs(logprob, tuple(zip(top_ids, top_logprobs, strict=True)))
        for logprob, top_logprobs, top_ids in zip(*columns, strict=True)
    ]
