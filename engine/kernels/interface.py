"""What every set of kernels provides, and the values that they take."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from .low_rank import Correction, Terms
from .quantised import Weight

MAX_PARTS = 16  # pieces in which one decoded token's attention may be computed
NO_STATE = -1  # in place of a state's slot: start from zeros, or keep nothing

Product = Callable[[Tensor], Tensor]
# Takes [tokens, width], each token's experts as [tokens, chosen] integers, and their shares of its output.
Mixture = Callable[[Tensor, Tensor, Tensor], Tensor]


class Norm(NamedTuple):
    weight: Tensor  # [width] float32
    eps: float
    bias: Tensor | None = None  # with a bias it is LayerNorm, without one RMSNorm


@dataclass(frozen=True, slots=True)
class Gate:
    """activation(min(gate, limit)) * (clamp(up, -limit, limit) + shift)"""

    activation: Literal["silu", "gelu_pytorch_tanh"]
    slope: float = 1.0  # scales the sigmoid's input
    limit: float = math.inf
    shift: float = 0.0


After = Gate | Literal["gelu"] | None  # a gate halves the columns; the GELU is exact


class Experts(NamedTuple):
    up: Weight  # [experts, inner, width]; with a gate, its rows and then as many others
    down: Weight  # [experts, width, inner]
    gate: Gate | None  # without one, the activation is a squared ReLU
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None


def is_experts(module: object) -> bool:
    """transformers gives this flag to each module that holds all of a layer's experts, and to no other."""
    return hasattr(module, "is_concatenated")


class LayerCache(NamedTuple):
    keys: Tensor  # [pages, kv_heads, page_size, head_size]; other layers' data lies between the pages
    values: Tensor


class Attention(NamedTuple):
    """How one layer attends."""

    scale: float
    causal: bool
    window: int = 0  # a key is seen if fewer than this many positions away; 0 is no limit
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads] float32: a score that joins each softmax, and has no value
    # [heads, 2 * reach + 1] float32, added to the score of a key that is (index - reach) behind. No cache.
    bias: Tensor | None = None
    # [tokens] int32, for one step: the last position that each sees, if causal. An image's tokens see ahead.
    horizons: Tensor | None = None


class Convolution(NamedTuple):
    weight: Tensor  # [taps, channels] float32; the last tap is the token's own
    bias: Tensor  # [channels] float32


class Recurrence(NamedTuple):
    """Each head's state S, [key_size, value_size], decays and is written at every token:

    step = softplus(steps + step_bias);  S = exp(rate * step) S + key x written;  out = query S + skip value

    In Mamba-2, `written` is step * value. In the gated delta rule it is sigmoid(strengths) times what the
    decayed state gets wrong, value - key S; keys have unit length, and queries 1 / sqrt(key_size).
    """

    rate: Tensor  # [heads] float32, as the next two are
    step_bias: Tensor
    skip: Tensor


class Signals(NamedTuple):
    """What a step's tokens bring to a recurrence. Neighbouring heads share their queries and keys."""

    queries: Tensor  # [tokens, key_heads, key_size]; this and the next two are views of one tensor
    keys: Tensor
    values: Tensor  # [tokens, heads, value_size]
    steps: Tensor  # [tokens, heads]; this and the next are views of one tensor
    strengths: Tensor | None  # only the delta rule has them


@dataclass(frozen=True, slots=True)
class Tiling:
    """The pieces of attention work that a set of kernels likes."""

    tile_tokens: int  # query tokens in a wide tile
    parallel_tiles: int  # tiles that it takes to fill the device
    shared_tokens: int  # a common prefix this long is attended to once for all its rows; 0 never
    key_block: int = 1  # and what is shared is a multiple of this many keys
    split_keys: int = 0  # if not 0, keys are split at every multiple of this, whatever else the step holds


class StepTokens(NamedTuple):
    """One step's packed tokens, as the layers of one page table see them. All int32.

    A tile is (first token, token count, base, first key, end key, part). `base` is where its sequence
    starts in `pages`, or among the tokens if there is no cache. A part of -1 is the tokens' whole
    attention; any other is merged with their other parts.
    """

    token_ids: Tensor  # [tokens]
    token_types: Tensor  # [tokens], or empty with a cache
    positions: Tensor  # [tokens], from 0 in each sequence
    stretched: Tensor  # [tokens] 1 in a sequence that is long enough for LongRoPE's second frequencies
    spans: Tensor  # [sequences, 4]: first token, token count, base, length so far
    states: Tensor  # [sequences, 2]: the slot that its recurrent state comes from, and the one it goes to
    slots: Tensor  # [tokens] place in the cache; -1 marks graph padding, which must not reach it
    pages: Tensor  # every sequence's pages, end to end; those behind a window are gone, and never read
    wide_tiles: Tensor  # [tiles, 6]: prompts, and prefixes that several decoded tokens share
    narrow_tiles: Tensor  # [tiles, 6]: one decoded token each
    parts: Tensor  # [decoded tokens], which come first: how many parts each has, 0 if it is whole
    # Spans, wide tiles and narrow tiles in use. A graph fixes the shapes above, so these are what counts.
    counts: Tensor
    adapters: Tensor = torch.empty(0, dtype=torch.int32)  # [tokens] each one's adapter; 0 is the model itself


class Entries(NamedTuple):
    """Some tokens of each row of logits, end to end."""

    counts: Tensor  # [rows] int32
    tokens: Tensor  # int32
    values: Tensor  # float32


class Adjusting(NamedTuple):
    """What changes the logits before the draw, in this order."""

    biases: Entries | None = None  # each value is added to its token's logit
    # One value for each row. It multiplies a negative logit and divides another, once however often listed.
    repeats: Entries | None = None
    shifts: Entries | None = None  # added
    masks: Tensor | None = None  # [masks, octets] uint8: a token may come if its bit is set, lowest bit first
    row_masks: Tensor | None = None  # [rows] int32: which of them, or -1


class Choosing(NamedTuple):
    """How each row of logits picks its token."""

    # [rows, 4] float32: temperature (0 is greedy), top_p, min_p, and the lowest logit that top_k keeps
    settings: Tensor
    noise_keys: Tensor  # [rows] int64


class Kernels(Protocol):
    def tiling(self, heads: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tiling: ...

    def linear(self, weight: Weight, bias: Tensor | None, after: After = None) -> Product:
        """x -> after(x @ weight.T + bias). It may repack plain weights, and shares quantised ones."""

    def experts(self, weights: Experts) -> Mixture:
        """Each token's chosen experts' outputs, summed by their shares."""

    def low_rank(self, terms: Terms, after: After = None) -> Correction:
        """Adds the terms of each row's adapter to a product, and then applies the activation."""

    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Normalise [tokens, width]. Given a residual, add x to it in place and normalise the sum."""

    def normalize_gated(self, x: Tensor, gate: Tensor, norm: Norm, group: int, gate_first: bool) -> Tensor:
        """RMSNorm on each `group` columns of [tokens, width], times silu(gate) before it or after."""

    def rotate(
        self, qk: Tensor, heads: int, positions: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None
    ) -> None:
        """RoPE in place on [tokens, heads + kv_heads, head_size], after the query and key norms if any.

        `angles` is [positions, head_size] float32: cosines, then sines.
        """

    def gate(self, gate_up: Tensor, how: Gate) -> Tensor:
        """The first half of each row gates the second."""

    def store(self, keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
        """Write [tokens, kv_heads, head_size] keys and values to their slots."""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: StepTokens, how: Attention
    ) -> Tensor:
        """Attention for [tokens, heads, head_size] queries, over a cache or the step's own keys."""

    def convolve(self, x: Tensor, how: Convolution, recent: Tensor, batch: StepTokens) -> Tensor:
        """SiLU of each channel's causal convolution. `recent`, [slots, taps - 1, channels], carries over."""

    def recur(self, signals: Signals, how: Recurrence, states: Tensor, batch: StepTokens) -> Tensor:
        """[tokens, heads * value_size]. `states` is [slots, heads, key_size, value_size] float32."""

    def adjust(self, logits: Tensor, adjusting: Adjusting) -> Tensor:
        """A float32 copy of [rows, vocabulary] logits, changed. A token that may not come gets -infinity."""

    def choose(self, logits: Tensor, choosing: Choosing) -> Tensor:
        """One int32 token for each row, or -1 where the logits hold a NaN or have no finite maximum.

        It is the largest of the kept logits after adding Gumbel noise that depends only on the key and the
        token. Unlike a draw from the cumulative distribution, rounding changes that only in a near-tie.
        """
