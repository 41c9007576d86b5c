"""What a padded batch's images add to the inputs of transformers' forward pass."""

from typing import Any

import numpy as np
from torch import Tensor

from ..kernels.transfers import upload
from ..scheduling.sequences import Sequence
from .plain import image_inputs
from .positions import RopeAxes


class PaddedImages:
    def __init__(self, model: Any, axis: int) -> None:
        self._model, self._axis = model, axis
        self._axes = RopeAxes.of(model.base_model)

    def inputs(self, sequences: list[Sequence], ids: Tensor, mask: Tensor, start: int) -> dict[str, Tensor]:
        """For the columns from `start`: 0 for prompts, which all have images or none, and otherwise -1."""
        pictures = [picture for sequence in sequences for picture in sequence.pending.request.images]
        if not pictures:
            return {}
        inputs = {} if start else image_inputs(self._model, ids, pictures, self._axis)
        if self._axes:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:]
            shifts = self._axes.shifts(list(zip(sequences, positions.tolist(), strict=True)))
            inputs["position_ids"] = positions + upload(np.stack(shifts, 1), np.int64, ids.device)
        return inputs
