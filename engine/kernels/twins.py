"""Every kernel in plain torch: the definition that the others are tested against, and their fallback."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from .interface import (
    NO_STATE,
    Adjusting,
    After,
    Attention,
    Choosing,
    Convolution,
    Entries,
    Experts,
    Gate,
    LayerCache,
    Mixture,
    Norm,
    Product,
    Recurrence,
    Signals,
    StepTokens,
    Tiling,
)
from .low_rank import Correction, Terms, add_terms
from .quantised import Quantised, Weight


def tiling(heads: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> Tiling:
    return Tiling(tile_tokens=1024, parallel_tiles=1, shared_tokens=0)  # `attend` goes by spans alone


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    total = (x if residual is None else residual.add_(x)).float()
    if norm.bias is None:
        return functional.rms_norm(total, norm.weight.shape, norm.weight, norm.eps).to(x.dtype)
    return functional.layer_norm(total, norm.weight.shape, norm.weight, norm.bias, norm.eps).to(x.dtype)


def normalize_gated(x: Tensor, gate: Tensor, norm: Norm, group: int, gate_first: bool) -> Tensor:
    opening = functional.silu(gate.float())
    groups = (x * opening if gate_first else x.float()).unflatten(1, (-1, group))
    out = functional.rms_norm(groups, (group,), eps=norm.eps).flatten(1) * norm.weight
    return (out if gate_first else out * opening).to(x.dtype)


def rotate(
    qk: Tensor, heads: int, positions: Tensor, angles: Tensor, norms: tuple[Norm, Norm] | None
) -> None:
    x = qk.float()
    if norms:
        x = torch.cat([normalize(x[:, :heads], norms[0]), normalize(x[:, heads:], norms[1])], dim=1)
    cos, sin = angles[positions, None].chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    qk.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1))


def gate(gate_up: Tensor, how: Gate) -> Tensor:
    x, up = gate_up.float().chunk(2, dim=-1)
    x, up = x.clamp(max=how.limit), up.clamp(-how.limit, how.limit) + how.shift
    x = (
        x * torch.sigmoid(how.slope * x)
        if how.activation == "silu"
        else functional.gelu(x, approximate="tanh")
    )
    return (x * up).to(gate_up.dtype)


def linear(weight: Weight, bias: Tensor | None, after: After = None) -> Product:
    if isinstance(weight, Quantised):
        return followed(lambda x: weight.product(x, bias), after)
    return followed(lambda x: functional.linear(x, weight, bias), after)


def followed(product: Product, after: After, gate: Callable[[Tensor, Gate], Tensor] = gate) -> Product:
    """For a product that cannot apply its activation itself."""
    if isinstance(after, Gate):
        return lambda x: gate(product(x.reshape(-1, x.shape[-1])), after).view(*x.shape[:-1], -1)
    return (lambda x: functional.gelu(product(x))) if after else product


def low_rank(terms: Terms, after: After = None) -> Correction:
    return lambda out, x, adapters: followed(lambda own: add_terms(terms, own, x, adapters), after)(out)


def experts(
    weights: Experts,
    linear: Callable[[Weight, Tensor | None], Product] = linear,
    gate: Callable[[Tensor, Gate], Tensor] = gate,
) -> Mixture:
    """One expert after another, on any kernels' products."""
    ups, downs = (
        [linear(stack[index], None if biases is None else biases[index]) for index in range(len(stack))]
        for stack, biases in ((weights.up, weights.up_bias), (weights.down, weights.down_bias))
    )
    how = weights.gate

    def mixture(x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=len(ups))
        outputs = []
        for up, down, rows in zip(
            ups, downs, x[order // chosen.shape[1]].split(counts.tolist()), strict=True
        ):
            if len(rows):
                outputs.append(down(gate(up(rows), how) if how else up(rows).relu().square()))
        each: Tensor = torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape)
        return (each * shares[..., None].float()).sum(1).to(x.dtype)

    return mixture


def store(keys: Tensor, values: Tensor, cache: LayerCache, slots: Tensor) -> None:
    real = slots >= 0
    page_size = cache.keys.shape[2]
    page, offset = slots[real] // page_size, slots[real] % page_size
    cache.keys[page, :, offset] = keys[real]
    cache.values[page, :, offset] = values[real]


def attend(queries: Tensor, keys: Tensor, values: Tensor, batch: StepTokens, how: Attention) -> Tensor:
    def gather(source: Tensor, base: int, at: Tensor) -> Tensor:  # [keys, kv_heads, head_size]
        if source.dim() == 3:
            return source[base + at].float()
        return source[batch.pages[base + at // source.shape[2]], :, at % source.shape[2]].float()

    out, heads = queries.new_zeros(queries.shape), (keys.shape[1], -1)
    for first, count, base, length in batch.spans[: int(batch.counts[0])].tolist():
        at = torch.arange(max(length - count - how.window + 1, 0) if how.window else 0, length).to(out.device)
        grouped = queries[first : first + count].unflatten(1, heads).float()
        scores = torch.einsum("qhgd,khd->hgqk", grouped, gather(keys, base, at)).flatten(0, 1) * how.scale
        behind = batch.positions[first : first + count, None] - at
        if how.bias is not None:
            scores += how.bias[:, behind + how.bias.shape[1] // 2]
        if how.softcap:
            scores = how.softcap * torch.tanh(scores / how.softcap)
        if how.causal:
            horizons = batch.positions if how.horizons is None else how.horizons
            scores.masked_fill_(at > horizons[first : first + count, None], -torch.inf)
        if how.window:
            scores.masked_fill_((behind if how.causal else behind.abs()) >= how.window, -torch.inf)
        if how.sinks is not None:
            scores = torch.cat([scores, how.sinks[:, None, None].expand(-1, count, 1)], dim=2)
        weights = scores.softmax(-1)[..., : len(at)].unflatten(0, heads)
        mixed = torch.einsum("hgqk,khd->qhgd", weights, gather(values, base, at))
        out[first : first + count] = mixed.flatten(1, 2)
    return out


def _carried(states: Tensor, batch: StepTokens) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence's tokens, and its state to change in place, which is then kept."""
    used = int(batch.counts[0])
    rows = zip(batch.spans[:used].tolist(), batch.states[:used].tolist(), strict=True)
    for (first, count, _, _), (source, target) in rows:
        state = states.new_zeros(states.shape[1:]) if source == NO_STATE else states[source].clone()
        yield slice(first, first + count), state
        if target != NO_STATE:
            states[target] = state


def convolve(x: Tensor, how: Convolution, recent: Tensor, batch: StepTokens) -> Tensor:
    out = x.new_zeros(x.shape)
    for tokens, before in _carried(recent, batch):
        inputs = torch.cat([before, x[tokens]])
        out[tokens] = functional.silu(
            (inputs.unfold(0, len(how.weight), 1) * how.weight.T).sum(-1) + how.bias
        )
        before.copy_(inputs[-len(before) :])
    return out


def recur(signals: Signals, how: Recurrence, states: Tensor, batch: StepTokens) -> Tensor:
    values = signals.values.float()
    group = values.shape[1] // signals.keys.shape[1]
    queries, keys = (x.float().repeat_interleave(group, dim=1) for x in signals[:2])
    steps = functional.softplus(signals.steps + how.step_bias)
    if signals.strengths is not None:
        queries, keys = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (queries, keys))
        queries = queries * keys.shape[2] ** -0.5
    out = values * how.skip[:, None]
    for tokens, state in _carried(states, batch):
        for token in range(tokens.start, tokens.stop):
            state *= (how.rate * steps[token]).exp()[:, None, None]
            if signals.strengths is None:
                written = values[token] * steps[token, :, None]
            else:
                wrong = values[token] - (keys[token, :, :, None] * state).sum(1)
                written = wrong * signals.strengths[token, :, None].float().sigmoid()
            state += keys[token, :, :, None] * written[:, None]
            out[token] += (queries[token, :, :, None] * state).sum(1)
    return out.flatten(1).to(signals.values.dtype)


def adjust(logits: Tensor, adjusting: Adjusting) -> Tensor:
    """It never waits for the device, so a GPU runs it too."""
    out = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    flat, width = out.view(-1), out.shape[1]

    def locate(entries: Entries) -> tuple[Tensor, Tensor]:
        rows = torch.repeat_interleave(entries.counts, output_size=len(entries.tokens)).long()
        return rows, rows * width + entries.tokens

    biases, repeats, shifts, masks, row_masks = adjusting
    if biases:
        flat.index_add_(0, locate(biases)[1], biases.values)
    if repeats:
        rows, places = locate(repeats)
        before, scales = flat[places], repeats.values[rows]
        flat[places] = torch.where(before < 0, before * scales, before / scales)
    if shifts:
        flat.index_add_(0, locate(shifts)[1], shifts.values)
    if masks is not None and row_masks is not None:
        octets = masks[row_masks].masked_fill_(row_masks[:, None] < 0, 255)
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=out.device)
        out.masked_fill_((octets[:, :, None] & bits).flatten(1)[:, :width] == 0, -torch.inf)
    return out


def choose(logits: Tensor, choosing: Choosing) -> Tensor:
    tokens = []
    rows = zip(logits.float().cpu(), choosing.settings.tolist(), choosing.noise_keys.tolist(), strict=True)
    for row, (temperature, top_p, min_p, floor), key in rows:
        if not row.max().isfinite():
            tokens.append(-1)
            continue
        if temperature:
            row = (row.masked_fill(row < floor, -torch.inf) - row.max()) / temperature
            if top_p < 1:
                ranked = row.sort(descending=True).values
                likelier = ranked.softmax(0).cumsum(0)[:-1]
                row[row < ranked[(likelier < top_p).sum()]] = -torch.inf
            row[row.exp() < min_p] = -torch.inf
            row += torch.from_numpy(_gumbel(key, len(row)))
        tokens.append(int(row.argmax()))
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _gumbel(key: int, count: int) -> NDArray[np.float32]:
    bits = np.arange(count, dtype=np.uint32)
    for half in (key, key >> 32):
        bits ^= np.uint32(half & 0xFFFFFFFF)
        bits = (bits ^ bits >> 16) * np.uint32(0x7FEB352D)
        bits = (bits ^ bits >> 15) * np.uint32(0x846CA68B)
        bits ^= bits >> 16
    uniform = np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)
    return np.asarray(-np.log(-np.log1p(-uniform)), np.float32)
