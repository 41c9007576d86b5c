"""The families whose images tests hold to transformers' answers, and how each one's vision tower runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from .plain import PIXELS


class Piece(NamedTuple):
    """A tile or a whole picture: patches that attend to one another, and to no others."""

    pixels: NDArray[Any]
    places: NDArray[Any] | None  # of its patches, if the pixels' shape does not tell
    patches: int


class Reach(NamedTuple):
    """Where an image's tokens see those after them too, so that one step must hold them all."""

    layers: Sequence[bool] = ()
    tokens: int = 0  # the most that see one another


@dataclass(frozen=True, slots=True)
class Tower:
    parts: tuple[str, ...]  # the wrapper's modules that it runs; the first has its attention
    cut: Callable[[Mapping[str, NDArray[Any]], Any], list[Piece]]  # takes the tower's configuration too
    # From those modules, and pieces' pixels and places end to end, to [depths, image tokens, width].
    run: Callable[..., Tensor]
    stacks: bool = True  # a batch's pieces must be of one shape
    axis: int = 0  # along which the processor joins a prompt's images
    reach: Callable[[Any], Reach] = lambda _: Reach()


_GEMMA4_MOST_TOKENS = 1120  # the largest `max_soft_tokens` that its processor allows


def _tiles(arrays: Mapping[str, NDArray[Any]], config: Any) -> list[Piece]:
    tiles = arrays[PIXELS].reshape(-1, 1, *arrays[PIXELS].shape[-3:])
    return [Piece(tile, None, tile[0, 0].size // config.patch_size**2) for tile in tiles]


def _run_tiles(tower: Any, projector: Any, pixels: Tensor, _: None) -> Tensor:
    features: Tensor = projector(tower(pixel_values=pixels.to(tower.dtype)).last_hidden_state)
    return features.flatten(0, 1)[None]


def _grid(arrays: Mapping[str, NDArray[Any]], _: Any) -> list[Piece]:
    return [Piece(arrays[PIXELS], arrays["image_grid_thw"], len(arrays[PIXELS]))]


def _run_grid(tower: Any, pixels: Tensor, grids: Tensor) -> Tensor:
    out = tower(pixels.to(tower.dtype), grid_thw=grids, return_dict=True)
    return torch.stack([out.pooler_output, *(out.get("deepstack_features") or ())])


def _unpadded(arrays: Mapping[str, NDArray[Any]], _: Any) -> list[Piece]:
    places = arrays["image_position_ids"]
    count = int((places[0, :, 0] >= 0).sum())
    return [Piece(arrays[PIXELS][:, :count], places[:, :count], count)]


def _run_placed(tower: Any, embedder: Any, pixels: Tensor, places: Tensor) -> Tensor:
    features: Tensor = embedder(tower(pixel_values=pixels, pixel_position_ids=places).last_hidden_state)
    return features[None]


def _gemma3_reach(config: Any) -> Reach:
    return Reach([True] * config.text_config.num_hidden_layers, config.mm_tokens_per_image)


def _gemma4_reach(config: Any) -> Reach:
    text = config.text_config
    if text.use_bidirectional_attention != "vision":
        return Reach()
    return Reach([kind == "sliding_attention" for kind in text.layer_types], _GEMMA4_MOST_TOKENS)


TOWERS = {  # by the type of the whole model
    **dict.fromkeys(
        ["idefics3", "smolvlm"], Tower(("vision_model", "connector"), _tiles, _run_tiles, axis=1)
    ),
    **dict.fromkeys(
        ["qwen3_vl", "qwen3_5", "qwen3_5_moe"], Tower(("visual",), _grid, _run_grid, stacks=False)
    ),
    "gemma3": Tower(("vision_tower", "multi_modal_projector"), _tiles, _run_tiles, reach=_gemma3_reach),
    "gemma4": Tower(("vision_tower", "embed_vision"), _unpadded, _run_placed, reach=_gemma4_reach),
}
