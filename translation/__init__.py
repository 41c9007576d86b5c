"""The one path from a request's body to the engine's requests, and from its results to the reply."""

from .records import Prepared, Reply, Usage
from .translator import Translator

__all__ = ["Prepared", "Reply", "Translator", "Usage"]
