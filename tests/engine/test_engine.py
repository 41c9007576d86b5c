"""Sharing, preemption, overlap, graphs and faults never change an answer."""

import shutil

import numpy as np
import pytest
import torch
from batchyard.engine.backends.packed import add_graphs
from batchyard.engine.cache.memory import Limits, Room
from batchyard.engine.requests import Request, Sampling
from batchyard.engine.scheduling.scheduler import Scheduler
from safetensors.torch import load_file, save_file
from support.engines import (
    greedy,
    mixed_prompts,
    random_ids,
    reference_generation,
    reference_scores,
    start_engine,
)
from support.families import DECODERS, ENCODERS
from support.models import MAX_LENGTH, VOCAB_SIZE, tiny_model


def busy_requests():
    """Rows that end at different steps, some early, with history-dependent sampling."""
    stops = frozenset(range(5, 25))
    return [
        Request(ids, Sampling(10 + 5 * row, n=2, seed=row, frequency_penalty=0.5, stop_token_ids=stops))
        for row, ids in enumerate(mixed_prompts())
    ]


def choices(results):
    return [result.choices for result in results]


@pytest.fixture(scope="module")
def expected():
    return choices(start_engine(tiny_model(), backend="padded").run(busy_requests()))


def test_a_prefix_is_computed_once_within_a_scope(device):
    engine = start_engine(tiny_model(), device)
    prompts = [random_ids(160) + random_ids(5, seed) for seed in range(4)]
    assert sorted(result.cached_tokens for result in engine.run(map(greedy, prompts))) == [0, 160, 160, 160]
    (stranger,) = engine.run([Request(prompts[0], Sampling(1), scope="another owner")])
    assert stranger.cached_tokens == 0
    assert engine.stats().cached_tokens == 480


def test_identical_deterministic_rows_are_computed_once():
    engine = start_engine(tiny_model())
    results = engine.run([greedy(random_ids(5), 6, seed=seed, n=2) for seed in range(3)])
    assert engine.stats().generated_tokens == 6
    assert [result.cached_tokens for result in results] == [0, 5, 5]
    tokens = reference_generation(tiny_model(), random_ids(5), 6)[0]
    assert [choice.token_ids for result in results for choice in result.choices] == [tokens] * 6


@pytest.mark.parametrize("overlap", [False, True])
def test_preemption_changes_no_answer(expected, device, overlap, monkeypatch):
    preempted, preempt = [], Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", lambda *arguments: preempted.append(preempt(*arguments)))
    engine = start_engine(tiny_model(), device, cache_tokens=400, max_model_len=400)
    engine._stepper._overlap = overlap
    monkeypatch.setattr(Scheduler, "_likely_length", lambda _, sequence: len(sequence.tokens))
    assert choices(engine.run(busy_requests())) == expected
    assert preempted


@pytest.mark.parametrize("family", ["llama", "gemma4_edge", "qwen3_5_moe_text", "nemotron_h", "phi3"])
def test_steps_padded_into_fixed_buffers_change_no_answer(family, device):
    expected = choices(start_engine(tiny_model(family), device, eager=True).run(busy_requests()))
    engine = start_engine(tiny_model(family), device)
    runner, cache = engine._stepper._runner, engine._stepper._scheduler.cache
    if device == "cpu":
        room = Room(cache.pages.count, cache.states.pool.count)
        with torch.inference_mode():
            add_graphs(runner, room, Limits(16, 64), engine.info, capture=lambda graphs: None)
    assert runner.graphs, "the capture failed"
    assert choices(engine.run(busy_requests())) == expected


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("family", [*DECODERS, *ENCODERS])
def test_a_step_never_waits_for_the_work_that_it_queues(family):
    settings = {
        "top_k": 5,
        "top_p": 0.9,
        "presence_penalty": 1,
        "logit_bias": ((9, 1.0),),
        "prompt_logprobs": True,
    }
    sampling = Sampling(5, logprobs=2, **settings) if family in DECODERS else None
    engine = start_engine(tiny_model(family, "generation" if sampling else "embedding"), "cuda", eager=True)
    engine.run([Request(random_ids(70, seed=1), sampling)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = engine.run(
            [Request(ids, sampling) for ids in mixed_prompts()] + [greedy([9])] * bool(sampling)
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not any(hasattr(result, "code") for result in results)


@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_running_out_of_memory_shrinks_the_step(expected, backend, device):
    engine = start_engine(tiny_model(), device, backend=backend, max_step_tokens=2048)
    draw, refused = engine._samplers[None].draw, []

    def draw_few(logits, sequences):
        if len(sequences) > 4:
            refused.append(len(sequences))
            raise torch.OutOfMemoryError
        return draw(logits, sequences)

    engine._samplers[None].draw = draw_few
    assert choices(engine.run(busy_requests())) == expected
    assert refused


def watch_steps(engine, refuses):
    """The number of rows in each step from now on. A step whose number `refuses` runs out of memory."""
    generates = engine.info.kind == "generation"
    owner, name = (engine._samplers[None], "draw") if generates else (engine._stepper, "_forward")
    compute, sizes = getattr(owner, name), []

    def watched(*arguments):
        sizes.append(len(arguments[-1]))
        if refuses(sizes[-1]):
            raise torch.OutOfMemoryError
        return compute(*arguments)

    setattr(owner, name, watched)
    return sizes


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "packed"), ("llama", "padded"), ("bert", "packed")]
)
def test_steps_grow_back_once_there_is_memory_again_and_seldom_try_while_there_is_none(family, backend):
    folder = tiny_model(family, "generation" if family == "llama" else "reward")
    prompts = [random_ids(4, seed) for seed in range(1000)]
    requests = [greedy(ids, 2) if family == "llama" else Request(ids) for ids in prompts]
    engine, most = start_engine(folder, backend=backend), 16
    sizes = watch_steps(engine, lambda rows: rows > most)
    expected, full = engine.run(requests), sizes.copy()
    assert max(full) == 16

    most = 5
    results = engine.run(requests)
    refused = sum(size > most for size in sizes[len(full) :])
    assert 3 < refused <= 8  # it tries again, but not after every 64 rows
    most = 16
    engine.run(requests)  # the wait is by now 1,024 rows
    engine.run(requests)
    sizes.clear()
    results += engine.run(requests)
    assert sizes == full
    if family == "llama":
        assert choices(results) == choices(expected) * 2
    else:
        scores = [[result.values for result in run] for run in (results, expected * 2)]
        np.testing.assert_allclose(*scores, atol=1e-4)


def test_an_encoder_out_of_memory_shrinks_its_step_until_one_row_is_too_much():
    folder = tiny_model("bert", "reward")
    engine = start_engine(folder, max_step_tokens=2048)
    forward = engine._stepper._forward

    def forward_few(requests):
        if sum(len(request.token_ids) for request in requests) > 330:
            raise torch.OutOfMemoryError
        return forward(requests)

    engine._stepper._forward = forward_few
    requests = [Request(ids) for ids in mixed_prompts()]
    scores = [result.values for result in engine.run(requests)]
    np.testing.assert_allclose(scores, [reference_scores(folder, request) for request in requests], atol=1e-4)
    with pytest.raises(torch.OutOfMemoryError):
        engine.run([Request(random_ids(400))])


@pytest.mark.parametrize("backend", ["packed", "padded"])
@pytest.mark.parametrize("kind", ["generation", "reward"])
def test_a_nan_fails_its_row_and_not_those_that_share_its_prefix(tmp_path, kind, backend, device):
    folder = shutil.copytree(tiny_model("llama", kind), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][4] = torch.nan
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    sampling = Sampling(1, temperature=0) if kind == "generation" else None
    requests = [Request((*random_ids(33), token, 9), sampling) for token in (4, 7, 8)]
    spoiled, *others = start_engine(folder, device, backend=backend, max_step_tokens=256).run(requests)
    assert spoiled.code == "not_finite"
    for request, result in zip(requests[1:], others, strict=True):
        if sampling:
            assert result.choices[0].token_ids == reference_generation(tiny_model(), request.token_ids, 1)[0]
        else:
            np.testing.assert_allclose(result.values, reference_scores(folder, request), atol=1e-4)


@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_a_bad_request_fails_alone_with_its_cause(backend):
    bad = {
        "513 tokens, but the model takes 512": greedy(random_ids(MAX_LENGTH - 11)),
        "no tokens": greedy([]),
        f"token id {VOCAB_SIZE}": greedy([5, VOCAB_SIZE]),
        "token id -1": greedy([5], logit_bias=((-1, 1.0),)),
        "top_p": Request((5,), Sampling(1, top_p=float("nan"))),
        "max_tokens": greedy([5], -1),
        "sampling": Request((5,)),
    }
    longest = random_ids(MAX_LENGTH - 12)
    *failures, good = start_engine(tiny_model(), backend=backend).run([*bad.values(), greedy(longest)])
    assert all(cause in failure.message for cause, failure in zip(bad, failures, strict=True))
    assert good.choices[0].token_ids == reference_generation(tiny_model(), longest)[0]


@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_an_urgent_request_goes_first_and_an_aborted_one_never_returns(backend):
    engine = start_engine(tiny_model(), backend=backend, max_sequences=1)
    for key, seed in enumerate([0, 1, 1, 2, 3]):
        engine.add(key, greedy(random_ids(9, seed)))
    engine.step()
    engine.add(5, greedy(random_ids(9, 5)), urgent=True)
    for key in (0, 1, 3):  # running; the twin of one that stays; waiting
        engine.abort(key)
    order = []
    while engine.pending:
        order += [key for key, _ in engine.step()]
    assert order == [5, 2, 4]
