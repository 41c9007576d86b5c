"""What every set of kernels provides, and the values that they take."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Activation = Literal["silu", "gelu_pytorch_tanh"]
MAX_PARTS = 16  # pieces in which one decoded token's attention may be computed


class Norm(NamedTuple):
    weight: Tensor  # [width] float32
    eps: float
    bias: Tensor | None = None  # with a bias it is LayerNorm, without one RMSNorm


class LayerCache(NamedTuple):
    keys: Tensor  # [pages, kv_heads, page_size, head_size]
    values: Tensor


@dataclass(frozen=True, slots=True)
class Attention:
    """How one layer attends."""

    scale: float
    causal: bool
    window: int = 0  # a key is seen if fewer than this many positions away; 0 is no limit
    softcap: float = 0.0


@dataclass(frozen=True, slots=True)
class Tiling:
    """The pieces of attention work that a set of kernels likes."""

    tile_tokens: int  # query tokens in a wide tile
    parallel_tiles: int  # tiles that it takes to fill the device
    shared_tokens: int  # a common prefix this long is attended to once for all its rows; 0 never


class Batch(NamedTuple):
    """One step's packed tokens. All int32.

    A tile is (first token, token count, base, first key, end key, part). `base` is where its sequence
    starts in `pages`, or among the tokens if there is no cache. A part of -1 is the tokens' whole
    attention; any other is merged with their other parts.
    """

    token_ids: Tensor  # [tokens]
    token_types: Tensor  # [tokens], or empty with a cache
    positions: Tensor  # [tokens], from 0 in each sequence
    slots: Tensor  # [tokens] place in the cache; -1 marks graph padding, which must not reach it
    pages: Tensor  # every sequence's pages, end to end
    spans: Tensor  # [sequences, 4]: first token, token count, base, length so far
    wide_tiles: Tensor  # [tiles, 6]: prompts, and prefixes that several decoded tokens share
    narrow_tiles: Tensor  # [tiles, 6]: one decoded token each
    parts: Tensor  # [decoded tokens], which come first: how many parts each has, 0 if it is whole
    # Spans, wide tiles and narrow tiles in use. A graph fixes the shapes above, so these are what counts.
    counts: Tensor


class Choosing(NamedTuple):
    """How each row of logits picks its token."""

    # [rows, 4] float32: temperature (0 is greedy), top_p, min_p, and the lowest logit that top_k keeps
    settings: Tensor
    noise_keys: Tensor  # [rows] int64


class Kernels(Protocol):
    def tiling(self, heads: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tiling: ...

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Normalise [tokens, width]. Given a residual, add x to it in place and normalise the sum."""

    def rotate(
        self, qk: Tensor, heads: int, positions: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None
    ) -> None:
        """RoPE in place on [tokens, heads + kv_heads, head_size], after the query and key norms if any.

        `angles` is [positions, head_size] float32: cosines, then sines.
        """

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """The activation of the first half of each row, times the second half."""

    def store(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        """Write [tokens, kv_heads, head_size] keys and values to their slots."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: Batch, how: Attention) -> Tensor:
        """Attention for [tokens, heads, head_size] queries, over a cache or the step's own keys."""

    def choose(self, logits: Tensor, choosing: Choosing) -> Tensor:
        """One int32 token for each row, or -1 where the logits hold a NaN or have no finite maximum.

        It is the largest of the kept logits after adding Gumbel noise that depends only on the key and the
        token. Unlike a draw from the cumulative distribution, rounding changes that only in a near-tie.
        """
