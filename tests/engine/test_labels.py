"""A generation model's logits for a few tokens, in place of an answer."""

import functools

import numpy as np
import pytest
import torch
import transformers
from batchyard.engine.networks.linear import Linear
from batchyard.engine.requests import Request
from support.engines import (
    greedy,
    mixed_prompts,
    random_ids,
    reference_generation,
    reference_model,
    start_engine,
)
from support.models import VOCAB_SIZE, tiny_model


def letters(engine, text):
    return tuple(engine.tokenizer.convert_tokens_to_ids(list(text)))


def asking(engine, prompts):
    return [Request(ids, labels=letters(engine, "CABZ"[: 1 + at % 4])) for at, ids in enumerate(prompts)]


def assert_plain_logits(folder, requests, results):
    for request, result in zip(requests, results, strict=True):
        logits = reference_model(folder)(torch.tensor([request.token_ids])).logits[0, -1]
        np.testing.assert_allclose(result.values, logits[list(request.labels)], atol=1e-4)


@pytest.fixture
def widths(monkeypatch):
    """Of every product that is computed, by our kernels or by torch."""
    seen = set()

    def watched(forward):
        return lambda self, x: (seen.add((out := forward(self, x)).shape[-1]), out)[1]

    for layer in (Linear, torch.nn.Linear):
        monkeypatch.setattr(layer, "forward", watched(layer.forward))
    return seen


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *((family, "packed") for family in ("llama", "gpt2", "gemma2", "granite", "qwen3_5")),
        *((family, "padded") for family in ("gemma2", "granite", "mamba")),
    ],
)
def test_only_the_labels_logits_are_computed_and_they_are_scaled_and_capped(device, family, backend, widths):
    folder = tiny_model(family)
    engine = start_engine(folder, device, backend=backend)
    requests = asking(engine, mixed_prompts()[:8])
    engine.run(requests[:1])
    widths.clear()
    results = engine.run(requests)
    assert widths and VOCAB_SIZE not in widths
    assert_plain_logits(folder, requests, results)


@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_labels_share_steps_with_answers_and_may_be_any_tokens(device, backend):
    folder, prompts = tiny_model(), [random_ids(length) for length in range(20, 26)]
    engine = start_engine(folder, device, backend=backend, max_step_tokens=512)
    requests = [*asking(engine, prompts[:3]), Request(prompts[3], labels=(300, 7))]
    *results, scored, answered = engine.run([*requests, greedy(prompts[4], 0), greedy(prompts[5])])
    assert_plain_logits(folder, requests, results)
    assert scored.choices[0].token_ids == ()
    assert answered.choices[0].token_ids == reference_generation(folder, prompts[5])[0]


@pytest.mark.parametrize("backend", ["packed", "padded"])
@pytest.mark.parametrize(
    "change", [lambda logits: logits.log_softmax(-1), lambda logits: logits + torch.arange(VOCAB_SIZE) / 99]
)
def test_a_model_whose_code_needs_every_logit_gets_them(monkeypatch, backend, change):
    @functools.wraps(forward := transformers.LlamaForCausalLM.forward)
    def changed(*arguments, **keywords):
        output = forward(*arguments, **keywords)
        output.logits = change(output.logits)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", changed)
    engine = start_engine(tiny_model(), backend=backend)
    requests = asking(engine, mixed_prompts()[:4])
    assert_plain_logits(tiny_model(), requests, engine.run(requests))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_state_is_computed_once_for_all_its_questions(family):
    engine = start_engine(tiny_model(family))
    results = engine.run(asking(engine, [random_ids(96) + random_ids(20, seed) for seed in range(5)]))
    assert sorted(result.cached_tokens for result in results) == [0, 96, 96, 96, 96]


def test_the_logits_are_the_same_bits_whatever_else_is_in_the_batch():
    requests = asking(engine := start_engine(tiny_model(), max_step_tokens=512), mixed_prompts()[2:7])
    together = engine.run(requests)
    for request, result in zip(requests, together, strict=True):
        (alone,) = engine.run([Request(request.token_ids, labels=request.labels, scope="apart")])
        assert alone.values.tobytes() == result.values.tobytes()


def test_labels_that_cannot_be_read_are_refused():
    ids = random_ids(5)
    bad = [Request(ids, labels=(VOCAB_SIZE,)), Request(ids), Request(ids, greedy(ids).sampling, labels=(9,))]
    assert {result.code for result in start_engine(tiny_model()).run(bad)} == {"invalid_request"}
    for folder in (tiny_model("t5"), tiny_model("bert", "embedding")):
        assert start_engine(folder).run([Request(ids, labels=(9,))])[0].code == "invalid_request"
