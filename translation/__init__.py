"""The one path from a request's body to the engine's requests, and from its results to the reply."""

from .records import Order, Prepared, Reply, Usage
from .translator import Translator

__all__ = ["Order", "Prepared", "Reply", "Translator", "Usage"]
