"""The short convolution and the recurrence of hybrid models. One program walks one sequence's tokens.

To be reproducible they fuse no multiply and add, which the compiler may do for some tokens and not others.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Convolution, Recurrence, Signals, StepTokens


def convolve(x: Tensor, how: Convolution, recent: Tensor, batch: StepTokens, reproducible: bool) -> Tensor:
    taps, channels = how.weight.shape
    out = x.new_empty(x.shape)
    convolve_kernel[(len(batch.states), triton.cdiv(channels, 256))](
        x, how.weight, how.bias, recent, out, batch.spans, batch.states, batch.counts, x.stride(0),
        CHANNELS=channels, TAPS=taps, TOKENS=max(8, triton.next_power_of_2(taps)), BLOCK=256,
        enable_fp_fusion=not reproducible,
    )  # fmt: skip
    return out


@triton.jit
def inputs_at(
    own: tl.tensor, before: tl.tensor, token: tl.tensor, stride: tl.tensor, present: tl.tensor,
    resumed: tl.tensor, CHANNELS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A sequence's inputs, counted from this step's first. `before` points just past the earlier ones."""
    earlier = tl.load(before + token * CHANNELS, present & (token < 0) & resumed, 0.0)
    return tl.where(token < 0, earlier, tl.load(own + token * stride, present & (token >= 0), 0.0))


@triton.jit
def convolve_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, recent: tl.tensor, out: tl.tensor,
    spans: tl.tensor, slots: tl.tensor, counts: tl.tensor, stride: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sequence = tl.program_id(0)
    if sequence < tl.load(counts):
        first, count = tl.load(spans + 4 * sequence).to(tl.int64), tl.load(spans + 4 * sequence + 1)
        source, target = (
            tl.load(slots + 2 * sequence).to(tl.int64),
            tl.load(slots + 2 * sequence + 1).to(tl.int64),
        )
        channel = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
        rows, real = tl.arange(0, TOKENS).to(tl.int64)[:, None], channel < CHANNELS
        own, before = x + first * stride + channel, recent + (source + 1) * (TAPS - 1) * CHANNELS + channel
        for start in range(0, count, TOKENS):
            present = real & (start + rows < count)
            total = tl.zeros([TOKENS, BLOCK], tl.float32) + tl.load(bias + channel, real, 0.0)
            for tap in tl.static_range(TAPS):
                seen = inputs_at(
                    own, before, start + rows + (tap + 1 - TAPS), stride, present, source >= 0, CHANNELS
                )
                total += seen.to(tl.float32) * tl.load(weight + tap * CHANNELS + channel, real, 0.0)
            total *= tl.sigmoid(total)
            tl.store(
                out + (first + start + rows) * CHANNELS + channel, total.to(out.dtype.element_ty), present
            )
        kept = real & (rows < TAPS - 1) & (target >= 0)
        latest = inputs_at(own, before, count + rows + (1 - TAPS), stride, kept, source >= 0, CHANNELS)
        tl.debug_barrier()  # the slots may be one, so every thread has to have read first
        tl.store(recent + (target * (TAPS - 1) + rows) * CHANNELS + channel, latest, kept)


def recur(signals: Signals, how: Recurrence, states: Tensor, batch: StepTokens, reproducible: bool) -> Tensor:
    tokens, heads, value_size = signals.values.shape
    _, key_heads, key_size = signals.keys.shape
    out = signals.values.new_empty((tokens, heads * value_size))
    strip = min(32, triton.next_power_of_2(value_size))
    recur_kernel[(len(batch.states), heads, triton.cdiv(value_size, strip))](
        *signals, *how, states, out, batch.spans, batch.states, batch.counts,
        signals.values.stride(0), signals.steps.stride(0),
        HEADS=heads, GROUP=heads // key_heads, KEY_SIZE=key_size, VALUE_SIZE=value_size,
        PADDED_KEY_SIZE=triton.next_power_of_2(key_size), STRIP=strip, num_warps=4,
        enable_fp_fusion=not reproducible,
    )  # fmt: skip
    return out


@triton.jit
def recur_kernel(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, steps: tl.tensor, strengths: tl.tensor,
    rates: tl.tensor, step_biases: tl.tensor, skips: tl.tensor, states: tl.tensor, out: tl.tensor,
    spans: tl.tensor, slots: tl.tensor, counts: tl.tensor, stride: tl.tensor, step_stride: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr, STRIP: tl.constexpr,
) -> None:  # fmt: skip
    """A strip of one head's state stays in registers from the sequence's first token to its last."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    if sequence < tl.load(counts):
        first, count = tl.load(spans + 4 * sequence).to(tl.int64), tl.load(spans + 4 * sequence + 1)
        source, target = (
            tl.load(slots + 2 * sequence).to(tl.int64),
            tl.load(slots + 2 * sequence + 1).to(tl.int64),
        )
        dims, columns = tl.arange(0, PADDED_KEY_SIZE), tl.program_id(2) * STRIP + tl.arange(0, STRIP)
        real_dims, real_columns = dims < KEY_SIZE, columns < VALUE_SIZE
        present = real_dims[:, None] & real_columns[None, :]
        strip = states + (head * KEY_SIZE + dims[:, None]) * VALUE_SIZE + columns[None, :]
        state = tl.load(strip + source * (HEADS * KEY_SIZE * VALUE_SIZE), present & (source >= 0), 0.0)
        rate, step_bias, skip = tl.load(rates + head), tl.load(step_biases + head), tl.load(skips + head)
        for index in range(count):
            token = first + index
            key_at = token * stride + head // GROUP * KEY_SIZE + dims
            query = tl.load(queries + key_at, real_dims, 0.0).to(tl.float32)
            key = tl.load(keys + key_at, real_dims, 0.0).to(tl.float32)
            value = tl.load(values + token * stride + head * VALUE_SIZE + columns, real_columns, 0.0).to(
                tl.float32
            )
            step = tl.load(steps + token * step_stride + head).to(tl.float32) + step_bias
            small = tl.exp(-tl.abs(step))  # log(1 + small) loses its digits when 1 + small is rounded
            step = tl.maximum(step, 0.0) + tl.where(
                small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
            )
            state *= tl.exp(rate * step)
            if strengths is None:
                written = value * step
            else:
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                strength = tl.sigmoid(tl.load(strengths + token * step_stride + head).to(tl.float32))
                written = (value - tl.sum(key[:, None] * state, 0)) * strength
            state += key[:, None] * written[None, :]
            mixed = tl.sum(query[:, None] * state, 0) + skip * value
            tl.store(
                out + (token * HEADS + head) * VALUE_SIZE + columns,
                mixed.to(out.dtype.element_ty),
                real_columns,
            )
        tl.store(strip + target * (HEADS * KEY_SIZE * VALUE_SIZE), state, present & (target >= 0))
