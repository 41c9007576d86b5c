"""Each C++ and Triton kernel against its torch twin, on awkward shapes."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from batchyard.engine.backends.packing import pack_chunks, pack_whole
from batchyard.engine.cache.layout import Layout
from batchyard.engine.cache.specs import Paged
from batchyard.engine.kernels import twins
from batchyard.engine.kernels.interface import (
    NO_STATE,
    Adjusting,
    Attention,
    Choosing,
    Convolution,
    Entries,
    Experts,
    Gate,
    LayerCache,
    Norm,
    Recurrence,
    Signals,
    StepTokens,
    Tiling,
)
from batchyard.engine.requests import Request
from batchyard.engine.scheduling.scheduler import Chunk, Seat

PAGE = 16
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}

GATES = [Gate("silu"), Gate("gelu_pytorch_tanh"), Gate("silu", slope=1.702, limit=1.5, shift=1.0)]


@pytest.fixture(params=["single", "half"])
def random(request, target):
    half = torch.float16 if target.name == "interpreter" else torch.bfloat16  # which the interpreter lacks
    dtype = half if request.param == "half" else torch.float32
    seeded = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=dtype: torch.randn(shape, generator=seeded).to(target.device, dtype)


def assert_close(actual, expected):
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("width", [37, 576])
@pytest.mark.parametrize(("centred", "added"), [(False, False), (False, True), (True, True)])
def test_normalize(target, random, width, centred, added):
    x, residual = random(5, width) + 1, random(5, width) if added else None
    norm = Norm(
        random(width, dtype=torch.float32), 1e-2, random(width, dtype=torch.float32) if centred else None
    )
    expected_residual = residual.clone() if added else None
    assert_close(target.kernels.normalize(x, norm, residual), twins.normalize(x, norm, expected_residual))
    assert not added or torch.equal(residual, expected_residual)


@pytest.mark.parametrize(("size", "normed"), [(64, False), (128, True), (20, True)])
def test_rotate_changes_queries_and_keys_but_not_values(target, random, size, normed):
    qkv, angles = random(5, 9 + 3 + 3, size), random(50, size, dtype=torch.float32)
    positions = torch.tensor([0, 49, 7, 7, 1], dtype=torch.int32, device=target.device)
    norms = tuple(Norm(random(size, dtype=torch.float32), 1e-2) for _ in "qk") if normed else None
    expected = qkv.clone()
    twins.rotate(expected[:, :12], 9, positions, angles, norms)
    target.kernels.rotate(qkv[:, :12], 9, positions, angles, norms)
    assert_close(qkv, expected)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("activation", GATES)
def test_gate(target, random, activation):
    gate_up = random(3, 2 * 1100) * 3
    gate_up[0, :2] = torch.tensor([-100.0, 100.0])
    assert_close(target.kernels.gate(gate_up, activation), twins.gate(gate_up, activation))


def test_store_skips_padding(target, random):
    _, keys, values = random(4, 3, 3, 20).unbind(1)
    slots = torch.tensor([63, -1, 0, 17], dtype=torch.int32, device=target.device)
    actual = random(4, 2, 3, PAGE, 20).transpose(0, 1)  # other layers lie between the pages
    expected = actual.clone()
    twins.store(keys, values, LayerCache(*expected), slots)
    target.kernels.store(keys, values, LayerCache(*actual), slots)
    assert torch.equal(actual, expected)


def layout_of(kind):
    return Layout([kind], PAGE, 1000, torch.float32)


def chunk_of(start, end, pages, states=(NO_STATE, NO_STATE)):
    holding = SimpleNamespace(tables=[array("i", pages)])
    sequence = SimpleNamespace(tokens=[0] * end, pending=SimpleNamespace(request=Request(())))
    return Chunk(Seat(sequence), start, end, holding, states)


def mixed_step(kind, tiling):
    """Decoding rows, three of them on one prefix, then a chunk from within a prompt and two whole prompts."""
    free = torch.randperm(120, generator=torch.Generator().manual_seed(0)).tolist()
    shared = [free.pop() for _ in range(33)]
    rows = [
        (0, 1, []),
        (16, 17, []),
        (528, 529, shared),
        (570, 571, shared),
        (543, 544, shared),
        (699, 700, []),
    ]
    chunks = []
    for start, end, prefix in [*rows, (70, 135, []), (0, 2, []), (0, 33, [])]:
        pages = prefix + [free.pop() for _ in range(-(-end // PAGE) - len(prefix))]
        chunks.append(chunk_of(start, end, pages))
    return pack_chunks(chunks, layout_of(kind), {kind: tiling})[0], chunks


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "how"),
    [
        (6, 2, 64, Attention(0.125, causal=True)),
        (4, 1, 128, Attention(0.1, causal=True, window=50, softcap=2.0)),
        (1, 1, 20, Attention(0.3, causal=True)),
        (2, 1, 256, Attention(0.06, causal=True, window=300)),
        (8, 1, 512, Attention(0.04, causal=True)),
        (4, 2, 64, Attention(0.125, causal=True, sinks=torch.tensor([-3.0, 0.0, 4.0, 9.0]))),
    ],
)
def test_attend_over_pages(target, random, heads, kv_heads, size, how):
    queries = random(106, heads + 1, size)[:, :heads]
    tile_tokens = target.kernels.tiling(heads, kv_heads, size, queries.dtype).tile_tokens
    how = how._replace(sinks=None if how.sinks is None else how.sinks.to(target.device))
    batch, chunks = mixed_step(
        Paged(heads, kv_heads, size), Tiling(tile_tokens, parallel_tiles=64, shared_tokens=256)
    )
    assert batch.parts.tolist() == [0, 0, 3, 3, 3, 3], "the step has a shared prefix and a split row"
    batch = StepTokens(*(field.to(target.device) for field in batch))
    cache = random(120, 2, kv_heads, PAGE, size).transpose(0, 1)
    for chunk in chunks:  # what a page's last user left in it
        cache[:, chunk.holding.tables[0][-1], :, (chunk.end - 1) % PAGE + 1 :] = torch.nan
    expected = twins.attend(queries, *cache, batch, how)
    small_grid = batch._replace(wide_tiles=batch.wide_tiles[:3], narrow_tiles=batch.narrow_tiles[:4])
    assert_close(target.kernels.attend(queries, *cache, small_grid, how), expected)


@pytest.mark.parametrize("window", [0, 20])
def test_an_images_tokens_see_ahead_to_their_horizon_and_back_through_the_window(target, random, window):
    kind, queries = Paged(4, 2, 32), random(120, 4, 32)
    tiling = target.kernels.tiling(*kind[:3], queries.dtype)
    (batch,) = pack_chunks([chunk_of(30, 150, range(10))], layout_of(kind), {kind: tiling})
    batch, cache = StepTokens(*(field.to(target.device) for field in batch)), random(2, 10, 2, PAGE, 32)
    horizons = batch.positions.clone()
    horizons[:10], horizons[15:110] = 39, 139
    how, at = Attention(0.2, True, window, horizons=horizons), torch.arange(160, device=target.device)
    seen = (at <= horizons[:, None]) & (batch.positions[:, None] - at < (window or 160))
    keys, values = cache.transpose(1, 2).flatten(2, 3).float()
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries.transpose(0, 1).float(), keys, values, seen, scale=0.2, enable_gqa=True
    )
    for kernels in (target.kernels, twins):
        assert_close(kernels.attend(queries, *cache, batch, how), expected.transpose(0, 1).to(queries.dtype))


def test_attend_never_reads_a_page_behind_the_window(target, random):
    kind, how = Paged(2, 1, 32, window=20), Attention(0.2, causal=True, window=20)
    chunks = [chunk_of(115, 116, [0] * 6 + [1, 2]), chunk_of(67, 90, [0] * 3 + [3, 4, 5])]
    queries, cache = random(24, 2, 32), random(2, 6, 1, PAGE, 32)
    cache[:, 0] = torch.nan
    (batch,) = pack_chunks(chunks, layout_of(kind), {kind: target.kernels.tiling(2, 1, 32, queries.dtype)})
    batch = StepTokens(*(field.to(target.device) for field in batch))
    assert_close(
        target.kernels.attend(queries, *cache, batch, how), twins.attend(queries, *cache, batch, how)
    )


@pytest.mark.parametrize(
    "how",
    [
        Attention(0.2, causal=False),
        Attention(0.2, causal=False, window=9),
        Attention(0.2, causal=True),
        Attention(0.2, causal=False, bias=torch.arange(2 * 299.0).view(2, -1).sin()),
    ],
)
def test_attend_within_whole_rows(target, random, how):
    queries, keys, values = random(1 + 7 + 64 + 150, 3, 2, 32).unbind(1)
    requests = [Request((0,) * length) for length in (1, 7, 64, 150)]
    how, kind = how._replace(bias=None if how.bias is None else how.bias.to(target.device)), Paged(2, 2, 32)
    (batch,) = pack_whole(requests, layout_of(kind), {kind: target.kernels.tiling(2, 2, 32, queries.dtype)})
    batch = StepTokens(*(field.to(target.device) for field in batch))
    expected = twins.attend(queries, keys, values, batch, how)
    assert_close(target.kernels.attend(queries, keys, values, batch, how), expected)


@pytest.mark.parametrize(("group", "gate_first"), [(24, False), (60, True)])
def test_normalize_gated(target, random, group, gate_first):
    x, gate, norm = random(5, 120), random(5, 200)[:, 7:127], Norm(random(120, dtype=torch.float32), 1e-2)
    expected = twins.normalize_gated(x, gate, norm, group, gate_first)
    assert_close(target.kernels.normalize_gated(x, gate, norm, group, gate_first), expected)


@pytest.mark.parametrize(("tokens", "width", "inner"), [(1, 64, 64), (70, 100, 36), (3, 37, 5)])
@pytest.mark.parametrize("gate", [*GATES, None])
def test_experts(target, random, tokens, width, inner, gate):
    rows, biased = 2 * inner if gate else inner, gate == GATES[2]
    biases = (random(5, rows), random(5, width)) if biased else ()
    weights = Experts(random(5, rows, width) / width**0.5, random(5, inner, width).mT / inner, gate, *biases)
    scores = random(tokens, 5)
    scores[:, 1], scores[:, 3] = -9, 9  # one expert that no token chooses, and one that all do
    x, chosen, shares = random(tokens, width), scores.topk(3).indices, random(tokens, 3).softmax(1)
    assert_close(
        target.kernels.experts(weights)(x, chosen, shares), twins.experts(weights)(x, chosen, shares)
    )


def recurrent_step(device):
    """Fresh, resumed in place, from a snapshot (twice), into a snapshot, kept nowhere; then graph padding."""
    rows = [(1, NO_STATE, 0), (1, 1, 1), (2, 2, 3), (19, 2, 4), (9, 5, 6), (5, NO_STATE, NO_STATE), (1, 7, 7)]
    chunks, kind = [chunk_of(0, count, [0, 1], states) for count, *states in rows], Paged(1, 1, 16)
    (batch,) = pack_chunks(chunks, layout_of(kind), {kind: Tiling(16, 1, 0)})
    batch.counts[0] -= 1
    return StepTokens(*(field.to(device) for field in batch)), 37


@pytest.mark.parametrize(("channels", "taps"), [(1100, 4), (7, 2)])
def test_convolve(target, random, channels, taps):
    batch, real = recurrent_step(target.device)
    x, recent = random(real + 1, channels + 3)[:, 3:], random(8, taps - 1, channels)
    how = Convolution(random(taps, channels, dtype=torch.float32), random(channels, dtype=torch.float32))
    expected = twins.convolve(x, how, expected_recent := recent.clone(), batch)
    assert_close(target.kernels.convolve(x, how, recent, batch)[:real], expected[:real])
    assert torch.equal(recent, expected_recent)


@pytest.mark.parametrize(("key_size", "value_size"), [(128, 64), (20, 37)])
@pytest.mark.parametrize("delta", [True, False])
def test_recur(target, random, key_size, value_size, delta):
    batch, real = recurrent_step(target.device)
    widths = (2 * key_size, 2 * key_size, 4 * value_size)
    queries, keys, values = (random(real + 1, sum(widths)) / 3).split(widths, 1)
    steps, strengths = (random(real + 1, 8) * 3).chunk(2, 1)
    heads = [x.unflatten(1, (count, -1)) for x, count in ((queries, 2), (keys, 2), (values, 4))]
    signals = Signals(*heads, steps, strengths if delta else None)
    rate, step_bias, skip = random(3, 4, dtype=torch.float32)
    how, states = (
        Recurrence(-rate.abs() / 9, step_bias, skip),
        random(8, 4, key_size, value_size, dtype=torch.float32),
    )
    expected = twins.recur(signals, how, expected_states := states.clone(), batch)
    assert_close(target.kernels.recur(signals, how, states, batch)[:real], expected[:real])
    assert_close(states, expected_states)


@pytest.mark.parametrize("vocabulary", [50, 5003])
def test_adjust_gives_the_bits_of_one_change_at_a_time(target, random, vocabulary):
    logits, rng = random(4, vocabulary) * 4, np.random.default_rng(0)
    expected, parts = logits.float().cpu().numpy().copy(), []
    for scales, counts in ((False, [3, 0, 9, 0]), (True, [40, 0, 0, 37]), (False, [5, 0, 0, 1])):
        rows = [rng.choice(vocabulary, count, replace=scales) for count in counts]
        values = rng.uniform(0.5, 2, 4 if scales else sum(counts)).astype(np.float32)
        for row, (x, own) in enumerate(zip(expected, rows, strict=True)):
            if scales:
                x[own] = np.where(x[own] < 0, x[own] * values[row], x[own] / values[row])
            else:
                x[own] += values[sum(counts[:row]) :][: len(own)]
        fields = (np.int32(counts), np.int32(np.concatenate(rows)), values)
        parts.append(Entries(*(torch.from_numpy(field).to(target.device) for field in fields)))
    masks = rng.integers(256, size=(2, -(-vocabulary // 8)), dtype=np.uint8)
    expected[[3, 0]] += np.where(np.unpackbits(masks, 1, vocabulary, "little"), 0, -np.inf)
    parts += [torch.from_numpy(field).to(target.device) for field in (masks, np.int32([1, -1, -1, 0]))]
    np.testing.assert_array_equal(target.kernels.adjust(logits, Adjusting(*parts)).cpu(), expected)
    assert torch.equal(target.kernels.adjust(logits, Adjusting()), logits.float())


@pytest.mark.parametrize("vocabulary", [50, 5003])
def test_choose(target, random, vocabulary):
    kinds = [(0, 1, 0), (1, 1, 0), (0.3, 1, 0), (2, 0.3, 0), (1, 0, 0), (1.5, 1, 0.2), (1.5, 0.7, 0.05)]
    settings = torch.tensor([(*kind, floor) for kind in kinds for floor in (-torch.inf, -torch.inf, 2.0)])
    logits = random(len(settings), vocabulary) * 2
    logits[:, 3] = -torch.inf
    logits[0, [9, 40]] = 30.0  # a tie goes to the first
    logits[1, 7], logits[3, 8], logits[4] = torch.nan, torch.inf, -torch.inf
    keys = torch.randint(-(2**63), 2**63 - 1, (len(settings),), generator=torch.Generator().manual_seed(1))
    choosing = Choosing(settings.to(target.device), keys.to(target.device))
    tokens = target.kernels.choose(logits, choosing).tolist()
    assert tokens == twins.choose(logits, choosing).tolist()
    assert [tokens[row] for row in (0, 1, 3, 4)] == [9, -1, -1, -1]
