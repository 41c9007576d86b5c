"""Asked to be reproducible, each Triton kernel gives a token the same bits whatever else is in its step."""

import itertools
import random
from array import array
from types import SimpleNamespace

import pytest
import torch
from batchyard.engine.backends.packing import pack_chunks, pack_whole, send
from batchyard.engine.cache.layout import Layout
from batchyard.engine.cache.specs import Paged
from batchyard.engine.kernels import twins
from batchyard.engine.kernels.interface import (
    NO_STATE,
    Attention,
    Choosing,
    Convolution,
    Experts,
    Gate,
    Norm,
    Recurrence,
    Signals,
    Tiling,
)
from batchyard.engine.requests import Request
from batchyard.engine.scheduling.scheduler import Chunk, Seat

PAGE = 16
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
CLAMPED = Gate("silu", slope=1.702, limit=1.5, shift=1.0)


@pytest.fixture
def kernels(triton_target):
    return type(triton_target.kernels)(reproducible=True)


@pytest.fixture(params=["single", "half"])
def draw(request, triton_target):
    half = torch.float16 if triton_target.name == "interpreter" else torch.bfloat16
    dtype, seeded = half if request.param == "half" else torch.float32, torch.Generator().manual_seed(0)
    return lambda *shape, dtype=dtype: torch.randn(shape, generator=seeded).to(triton_target.device, dtype)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[actual.dtype], rtol=TOLERANCE[actual.dtype])


def assert_rows_stand_alone(function, *inputs):
    whole, rng = function(*inputs), random.Random(0)
    for size in (1, 3, len(whole) // 2):
        rows = rng.sample(range(len(whole)), size)
        assert torch.equal(function(*(x[rows] for x in inputs)), whole[rows])
    return whole


def step_of(pieces, kind, tiling, device):
    """Each piece is (start, end, pages), and then its state's slots if it has any."""
    pending = SimpleNamespace(request=Request(()))
    chunks = [
        Chunk(
            Seat(SimpleNamespace(tokens=[0] * end, pending=pending)), start, end,
            SimpleNamespace(tables=[array("i", pages[: -(-end // PAGE)])]), states or (NO_STATE, NO_STATE),
        )
        for start, end, pages, *states in pieces
    ]  # fmt: skip
    return send(pack_chunks(chunks, Layout([kind], PAGE, 10**6, torch.float32), {kind: tiling}), device)[0]


@pytest.mark.parametrize(
    ("depth", "width", "after", "biased"),
    [(128, 70, None, False), (100, 1, None, True), (37, 130, "gelu", True), (192, 150, CLAMPED, True)],
)
def test_a_rows_product_is_its_own(kernels, draw, depth, width, after, biased):
    weights = (draw(depth, width).T / depth**0.5, draw(width) if biased else None)
    x, product = draw(70, depth), kernels.linear(*weights, after)
    expected = twins.linear(*(w if w is None else w.float() for w in weights), after)(x.float())
    assert_close(assert_rows_stand_alone(product, x), expected.to(x.dtype))
    assert torch.equal(product(x[None, :5]), product(x[:5])[None])


def test_a_product_covers_more_rows_than_one_band(kernels, draw):
    x, weight = draw(600, 16), draw(140, 16) / 4
    assert_close(kernels.linear(weight, None)(x), x @ weight.T)


@pytest.mark.parametrize(("draw", "gate"), [("single", CLAMPED), ("half", None)], indirect=["draw"])
def test_a_tokens_experts_are_its_own(kernels, draw, gate):
    inner = 80 if gate else 40
    weights = Experts(draw(4, inner, 70) / 8, draw(4, 70, 40) / 40, gate, draw(4, inner), draw(4, 70))
    inputs = (draw(24, 70), draw(24, 4).topk(3).indices, draw(24, 3).softmax(1))
    assert_close(assert_rows_stand_alone(kernels.experts(weights), *inputs), twins.experts(weights)(*inputs))


def test_a_tokens_norm_is_its_own(kernels, draw):
    norm = Norm(draw(100, dtype=torch.float32), 1e-5, draw(100, dtype=torch.float32))
    assert_rows_stand_alone(lambda x: kernels.normalize(x, norm), draw(9, 100))


@pytest.mark.parametrize(
    ("function", "width", "named"),
    [
        (torch.sum, 3, {"dim": -1, "keepdim": True}),
        (torch.Tensor.mean, 1100, {"dim": (1,), "dtype": torch.float32}),
        (torch.nn.functional.normalize, 70, {}),
    ],
)
def test_torchs_sums_give_way_to_ones_that_go_row_by_row(kernels, draw, function, width, named):
    x = draw(6, width)
    assert_close(
        assert_rows_stand_alone(lambda x: kernels.STEADY[function](x, **named), x), function(x, **named)
    )
    assert torch.equal(kernels.STEADY[torch.sum](x), x.sum())


def test_a_rows_draw_is_its_own_even_beside_a_penalty(kernels, draw):
    logits = draw(8, 300)
    settings = torch.tensor([(1.5, 0.6, 0.01, -torch.inf)] * 8, device=logits.device)
    keys = torch.arange(8, device=logits.device)
    tokens = assert_rows_stand_alone(
        lambda x, *how: kernels.choose(x, Choosing(*how)), logits, settings, keys
    )
    assert torch.equal(kernels.choose(logits.float(), Choosing(settings, keys)), tokens)


def ways_to_attend(kernels, draw, heads, kv_heads, size, how, length):
    """One row's attention as a whole prompt, and (positions, outputs) from steps that reach it otherwise."""
    queries, count = draw(length, heads, size), -(-length // PAGE)
    kind, cache = Paged(heads, kv_heads, size, how.window), draw(2, count, kv_heads, PAGE, size)
    cache = torch.cat([cache, cache], dim=1)  # a copy, for rows that share less or nothing
    own, tiling = list(range(count)), kernels.tiling(heads, kv_heads, size, queries.dtype)
    tiling = Tiling(tiling.tile_tokens, 64, 16, tiling.key_block, tiling.split_keys)
    how = how._replace(sinks=None if how.sinks is None else how.sinks.to(queries.device))

    def attend(*pieces, attend=kernels.attend):
        positions = [position for start, end, _ in pieces for position in range(start, end)]
        step = step_of(pieces, kind, tiling, queries.device)
        return positions, attend(queries[positions], *cache, step, how)

    def sharing(tokens, *ends):
        other = own[: tokens // PAGE] + [page + count for page in own[tokens // PAGE :]]
        return [(end - 1, end, pages) for end, pages in zip(ends, (own, other), strict=True)]

    whole, rng = attend((0, length, own))[1], random.Random(length)
    assert_close(whole, attend((0, length, own), attend=twins.attend)[1])
    cuts = sorted(rng.sample(range(0, length, 3), 6))
    return whole, [
        *(attend((end - 1, end, own)) for end in (1, 128, 129, length)),
        attend(
            *sharing(0, *rng.sample(range(2, length), 2)), (cuts[0], cuts[1], own), (length - 5, length, own)
        ),
        *(attend((start, min(end, start + 20), own)) for start, end in itertools.pairwise(cuts[2:])),
        *(attend(*sharing(tokens, tokens + 1, length)) for tokens in (16, 128, 208)),
        attend(*sharing(80, 90, 99)),
    ]


@pytest.mark.parametrize(
    ("draw", "heads", "kv_heads", "size", "how"),
    [
        ("single", 3, 1, 20, Attention(0.3, causal=True, sinks=torch.tensor([-3.0, 0.0, 4.0]))),
        ("single", 1, 1, 32, Attention(0.2, causal=True, window=100, softcap=2.0)),
        ("half", 4, 2, 64, Attention(0.1, causal=True)),
    ],
    indirect=["draw"],
)
def test_attention_is_the_same_decoded_in_chunks_or_on_a_shared_prefix(
    kernels, draw, monkeypatch, heads, kv_heads, size, how
):
    monkeypatch.setattr("batchyard.engine.kernels.gpu.attention_plans.SPLIT_KEYS", 128)
    whole, others = ways_to_attend(kernels, draw, heads, kv_heads, size, how, 270)
    assert [at for at, out in others if not torch.equal(out, whole[at])] == []


@pytest.mark.parametrize("draw", ["single"], indirect=True)
def test_attention_is_the_same_past_its_last_split(kernels, draw, monkeypatch):
    monkeypatch.setattr("batchyard.engine.kernels.gpu.attention_plans.SPLIT_KEYS", 32)
    queries, cache, pages = draw(4, 1, 16), draw(2, 40, 1, PAGE, 16), list(range(40))
    kind, how, tiling = Paged(1, 1, 16), Attention(0.3, True), kernels.tiling(1, 1, 16, torch.float32)
    prompt, shared = (
        step_of(pieces, kind, tiling, queries.device)
        for pieces in ([(600, 604, pages)], [(at, at + 1, pages) for at in range(600, 604)])
    )
    assert shared.parts.tolist() == [16] * 4 and len(shared.narrow_tiles) == 4
    assert_close(
        out := kernels.attend(queries, *cache, prompt, how), twins.attend(queries, *cache, prompt, how)
    )
    assert torch.equal(kernels.attend(queries, *cache, shared, how), out)


@pytest.mark.parametrize("draw", ["single"], indirect=True)
def test_the_usual_attention_would_fail_that(triton_target, draw):
    whole, others = ways_to_attend(triton_target.kernels, draw, 1, 1, 16, Attention(0.3, causal=True), 220)
    assert any(not torch.equal(out, whole[at]) for at, out in others)


def test_an_encoders_row_attends_as_it_would_alone(kernels, draw):
    qkv, kind = draw(3, 7 + 90 + 1, 2, 16), Paged(2, 2, 16)
    how = Attention(0.2, causal=False, window=40, bias=draw(2, 179, dtype=torch.float32))
    tilings, layout = {kind: kernels.tiling(2, 2, 16, qkv.dtype)}, Layout([kind], PAGE, 1000, torch.float32)
    crowd, alone = (
        send(pack_whole([Request((0,) * length) for length in lengths], layout, tilings), qkv.device)[0]
        for lengths in ((7, 90, 1), (90,))
    )
    assert_close(out := kernels.attend(*qkv, crowd, how), twins.attend(*qkv, crowd, how))
    assert torch.equal(kernels.attend(*qkv[:, 7:97], alone, how), out[7:97])


@pytest.mark.parametrize("delta", [True, False])
def test_a_recurrent_layer_is_the_same_in_any_chunks(kernels, draw, delta):
    x, steps, single = draw(14, 4 * 16), draw(14, 4), {"dtype": torch.float32}
    convolution = Convolution(draw(4, 64, **single), draw(64, **single))
    rate, step_bias, skip = draw(3, 2, **single)

    def run(*cuts):
        """Beside a row that starts afresh in each step, if there are several."""
        recent, states, outputs = draw(2, 3, 64), draw(2, 2, 16, 16, **single), []
        for start, end in itertools.pairwise(cuts):
            others = [(0, 1, [0], NO_STATE, 0)] if len(cuts) > 2 else []
            pieces = [*others, (start, end, [0], 1 if start else NO_STATE, 1)]
            step = step_of(pieces, Paged(1, 1, 16), Tiling(16, 1, 0), x.device)
            heads = kernels.convolve(x[step.positions], convolution, recent, step).unflatten(1, (4, 16))
            own_steps, strengths = steps[step.positions].chunk(2, 1)
            signals = Signals(*heads.split((1, 1, 2), 1), own_steps, strengths if delta else None)
            outputs.append(
                kernels.recur(signals, Recurrence(-rate.abs(), step_bias, skip), states, step)[start - end :]
            )
        return torch.cat([torch.cat(outputs).flatten(), recent[1].flatten(), states[1].flatten()])

    assert torch.equal(run(0, 2, 3, 13, 14), run(0, 14))
