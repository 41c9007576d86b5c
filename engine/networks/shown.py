"""What a step's images bring to the layers."""

from typing import NamedTuple

from torch import Tensor


class Shown(NamedTuple):
    """Only a step with no `features` may run as a graph."""

    places: Tensor | None = None  # [image tokens] int64, among the step's tokens
    # [depths, image tokens, width]. The first replaces their embeddings, and each other joins a layer's.
    features: Tensor | None = None
    # From the tokens' positions to those that RoPE reads: [tokens], or [axes, 1, tokens] with images.
    shifts: Tensor | None = None
    horizons: tuple[Tensor | None, ...] = ()  # `Attention.horizons` of each layer, if any has them

    def fill(self, embedded: Tensor) -> Tensor:
        """In place, on [..., tokens, width]."""
        if self.places is None or self.features is None:
            return embedded
        return embedded.index_copy_(-2, self.places, self.features[0].expand(*embedded.shape[:-2], -1, -1))

    def deepen(self, layer: int, hidden: Tensor) -> Tensor:
        """In place, on a layer's [1, tokens, width]."""
        assert self.places is not None and self.features is not None
        return hidden.index_add_(1, self.places, self.features[None, layer + 1])


TEXT = Shown()
