"""The logits of a few tokens, from only their rows of the language head."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..kernels.interface import Kernels
from ..kernels.quantised import dense
from ..kernels.transfers import upload
from ..requests import Request
from .linear import Linear

log = logging.getLogger(__name__)

Logits = Callable[[], Tensor]  # runs the model's own code, and gives [requests, the width of its head]


class LabelHead:
    """Takes the head's place within the model's forward pass, so any scale or cap is still applied.

    Make it before the model is taken apart, since a kernel may keep the whole head in another form.
    """

    def __init__(self, model: Any, kernels: Kernels, label_ids: Sequence[int]) -> None:
        whole = model.get_output_embeddings() if label_ids else None
        self._model = model
        self._columns = {token: column for column, token in enumerate(label_ids)}
        self._name = next((name for name, module in model.named_modules() if module is whole), "")
        self._narrow = _narrow(whole, label_ids, kernels) if type(whole) is nn.Linear else None
        self._is_tried = False

    def read(self, logits: Logits, requests: Sequence[Request]) -> Tensor:
        """[requests, most labels] in float32. A request with fewer has its first label in the rest."""
        width = max(len(request.labels) for request in requests)
        tokens = [(request.labels + request.labels[:1] * width)[:width] for request in requests]
        if self._narrow and not self._is_tried:
            self._try(logits)
        if self._narrow and all(token in self._columns for row in tokens for token in row):
            with self._narrowed():
                found, columns = logits(), [[self._columns[token] for token in row] for row in tokens]
        else:
            found, columns = logits(), [list(row) for row in tokens]
        return found.gather(1, upload(columns, np.int64, found.device)).float()

    def _try(self, logits: Logits) -> None:
        """A model's code may need every column, to normalise them or to treat some tokens apart."""
        expected = logits()[:, list(self._columns)]
        share = 1e-4 if expected.dtype == torch.float32 else 4e-2
        margin = share * float(expected.nan_to_num(0, 0, 0).abs().max())
        try:
            with self._narrowed():
                agrees = torch.allclose(logits(), expected, rtol=0, atol=margin, equal_nan=True)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the model's code may fail in any way
            agrees = False
        self._is_tried = True
        if not agrees:
            log.info("the model's code needs its whole head, so labels are read from all the logits")
            self._narrow = None

    @contextmanager
    def _narrowed(self) -> Iterator[None]:
        whole = self._model.get_submodule(self._name)
        self._model.set_submodule(self._name, self._narrow)
        try:
            yield
        finally:
            self._model.set_submodule(self._name, whole)


def _narrow(whole: nn.Linear, tokens: Sequence[int], kernels: Kernels) -> Linear:
    part = nn.Linear(whole.in_features, len(tokens), bias=False, device="meta")
    for name, weight in [*whole.named_parameters(), *whole.named_buffers()]:
        setattr(part, name, nn.Parameter(dense(weight.data[list(tokens)]), requires_grad=False))
    narrow = Linear(kernels, part)
    narrow.weight = part.weight  # some models read its type
    return narrow
