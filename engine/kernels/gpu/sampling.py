"""Temperature, top-p, min-p and the seeded draw in one kernel, with no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import Choosing


def choose(logits: Tensor, choosing: Choosing) -> Tensor:
    rows, vocabulary = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    choose_kernel[(rows,)](
        logits, choosing.settings, choosing.noise_keys, tokens,
        VOCABULARY=vocabulary, BLOCK=min(4096, triton.next_power_of_2(vocabulary)), num_warps=16,
    )  # fmt: skip
    return tokens


@triton.jit
def choose_kernel(
    logits: tl.tensor, settings: tl.tensor, noise_keys: tl.tensor, tokens: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A winner outside top_p rules out every logit up to its own, and the same noise is tried again.

    That ends at the winner among the kept tokens, after 1 / top_p rounds or so.
    """
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * VOCABULARY
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_at = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        at, x = _block(row, start, VOCABULARY, BLOCK)
        x = tl.where(x == x, x, float("inf"))  # a NaN spoils the peak
        best_at = tl.where(x > best, at, best_at)
        best = tl.maximum(best, x)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, best_at, VOCABULARY))

    temperature, top_p = tl.load(settings + index * 4), tl.load(settings + index * 4 + 1)
    if tl.abs(peak) == float("inf"):
        token = tl.full([], -1, tl.int32)
    elif temperature > 0:
        min_p, floor = tl.load(settings + index * 4 + 2), tl.load(settings + index * 4 + 3)
        key = tl.load(noise_keys + index)
        ruled_out = tl.full([], float("-inf"), tl.float32)
        allowed_mass = tl.zeros([], tl.float32)
        if top_p < 1:
            allowed_mass = top_p * _mass(row, floor, ruled_out, peak, temperature, VOCABULARY, BLOCK)
        while ruled_out < peak:
            best = tl.full([BLOCK], float("-inf"), tl.float32)
            for start in range(0, VOCABULARY, BLOCK):
                at, x = _block(row, start, VOCABULARY, BLOCK)
                scaled = (x - peak) / temperature
                kept = (x >= floor) & (x > ruled_out) & (tl.exp(scaled) >= min_p)
                score = tl.where(kept, scaled + _gumbel(key, at), float("-inf"))
                best_at = tl.where(score > best, at, best_at)
                best = tl.maximum(best, score)
            token = tl.min(tl.where(best == tl.max(best), best_at, VOCABULARY))
            ruled_out = peak
            if top_p < 1:
                logit = tl.load(row + token).to(tl.float32)
                likelier = _mass(row, floor, logit, peak, temperature, VOCABULARY, BLOCK)
                ruled_out = tl.where(likelier < allowed_mass, peak, logit)
    tl.store(tokens + index, token)


@triton.jit
def _block(
    row: tl.tensor, start: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    at = start + tl.arange(0, BLOCK)
    return at, tl.load(row + at, at < VOCABULARY, float("-inf")).to(tl.float32)


@triton.jit
def _mass(
    row: tl.tensor, floor: tl.tensor, above: tl.tensor, peak: tl.tensor, temperature: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        _, x = _block(row, start, VOCABULARY, BLOCK)
        total += tl.where((x >= floor) & (x > above), tl.exp((x - peak) / temperature), 0.0)
    return tl.sum(total)


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = tokens.to(tl.uint32)
    for shift in tl.static_range(0, 64, 32):
        bits ^= (key >> shift).to(tl.uint32)
        bits = (bits ^ (bits >> 16)) * 0x7FEB352D
        bits = (bits ^ (bits >> 15)) * 0x846CA68B
        bits ^= bits >> 16
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners have tiny values, which 1 - u would lose.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))
