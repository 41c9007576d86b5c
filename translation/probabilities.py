"""Logits as probabilities. No power here can overflow."""

import math

import numpy as np
from numpy.typing import ArrayLike


def softmax(logits: ArrayLike) -> list[float]:
    values = np.asarray(logits, np.float64)
    weights = np.exp(values - values.max())
    shares: list[float] = (weights / weights.sum()).tolist()
    return shares


def sigmoid(logit: float) -> float:
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))
