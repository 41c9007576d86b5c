"""Any other model, on transformers' own forward pass, with rows of like length padded to a rectangle."""

import functools
import inspect
import operator
from collections import deque
from collections.abc import Sequence as Items
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels.transfers import upload
from ..networks.families import short_length
from ..networks.heads import Pooler
from ..requests import Request
from ..scheduling.sequences import Pending

_LENGTH_SPREAD = 1.25  # how much the rows of one batch may differ


def take_alike(
    waiting: deque[Pending], max_rows: int, max_tokens: int, *, same_length: bool
) -> list[Pending]:
    """The oldest request, and those nearest to it in length. They all have images, or none does."""

    def length(pending: Pending) -> int:
        return len(pending.request.token_ids)

    anchor = length(waiting[0])
    slack = 0 if same_length else 8 + anchor * (_LENGTH_SPREAD - 1)
    taken: list[Pending] = []
    rows = width = 0
    alike = [each for each in waiting if bool(each.request.images) == bool(waiting[0].request.images)]
    for pending in sorted(alike, key=lambda pending: abs(length(pending) - anchor)):
        rows, width = rows + pending.sequence_count, max(width, length(pending))
        if taken and (abs(length(pending) - anchor) > slack or rows > max_rows or rows * width > max_tokens):
            break
        taken.append(pending)
    for pending in taken:
        waiting.remove(pending)
    return taken


def accepted_inputs(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def pad(
    rows: Items[Items[int]], value: int, device: torch.device, *, left: bool = False
) -> tuple[Tensor, Tensor]:
    """The padded rows and their attention mask."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if left else mask
    padded = np.full(mask.shape, value)
    padded[mask] = np.concatenate(rows)
    return upload(padded, np.int64, device), upload(mask.astype(np.int64), np.int64, device)


class PaddedPooling:
    """An embedding model's vectors, or with no pooler a classifier's logits."""

    def __init__(self, model: Any, pooler: Pooler | None) -> None:
        self._model = model
        self._pooler = pooler
        self._pad_id = getattr(model.config.get_text_config(), "pad_token_id", None)
        self._extras = {"use_cache": False} if "use_cache" in accepted_inputs(model) else {}
        # A decoder's classifier finds the end of a row by its pad id, and refuses a batch if it has none.
        self.one_at_a_time = self._pad_id is None and not (pooler and pooler.modes)
        self.same_length = bool(short_length(model.config)) or model.config.is_encoder_decoder
        self.same_length = self.same_length or (not self.one_at_a_time and self._reads_padding())

    def _reads_padding(self) -> bool:
        """A mask does not hide it from a convolution, a Fourier transform or a head on the last position."""
        short, long = (Request(tuple(range(10, 10 + length))) for length in (6, 24))
        alone, padded = self([short])[0], self([short, long])[0]
        rounding = max(1e-4, 4 * torch.finfo(self._model.dtype).eps)
        return bool((alone - padded).norm() > rounding * alone.norm())

    def __call__(self, requests: list[Request]) -> Tensor:
        device = self._model.device
        ids, mask = pad([request.token_ids for request in requests], self._pad_id or 0, device)
        inputs = {"input_ids": ids, "attention_mask": mask}
        if any(request.token_type_ids for request in requests):
            types = [request.token_type_ids or (0,) * len(request.token_ids) for request in requests]
            inputs["token_type_ids"] = pad(types, 0, device)[0]
        output = self._model(**inputs, **self._extras)
        if self._pooler:
            states = functools.reduce(operator.getitem, self._pooler.reads, output)
            return self._pooler(states[mask.bool()] if self._pooler.modes else states, requests)
        logits: Tensor = output.logits.float().reshape(len(requests), -1)
        return logits
