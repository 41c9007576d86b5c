"""Sampling settings against transformers' logits processors, on both back ends."""

import functools
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from batchyard.engine.requests import Request, Sampling
from support.engines import greedy, random_ids, reference_generation, reference_logprobs, start_engine
from support.models import EOS, VOCAB_SIZE, tiny_model

PROMPT = random_ids(21)


@pytest.fixture(params=["packed", "padded"])
def engine(request, device):
    return start_engine(tiny_model(), device, backend=request.param)


def answers(result):
    return [choice.token_ids for choice in result.choices]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.4},
        {"top_k": 5},
        {"temperature": 0.5, "top_p": 0.6},
        {"min_p": 0.3},
        {"top_k": 12, "top_p": 0.5},
    ],
    ids=str,
)
def test_sampled_frequencies_fit_the_reference_distribution(settings, device):
    engine = start_engine(tiny_model(), device, max_sequences=512, max_step_tokens=4096, cache_tokens=16384)
    draws = 3000
    (result,) = engine.run([Request(PROMPT[:17], Sampling(1, n=draws, seed=7, **settings))])
    counts = np.bincount(np.ravel(answers(result)), minlength=engine.info.vocab_size)

    scores = reference_logprobs(tiny_model(), PROMPT[:17])[-1:]
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, value in settings.items():
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, scores)
    expected = scores[0].softmax(0).numpy() * draws
    assert not counts[expected == 0].any()
    common = expected >= 5
    chi_square = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert common.sum() > 2
    assert chi_square < common.sum() + 4 * (2 * common.sum()) ** 0.5


def test_a_sample_depends_only_on_seed_choice_and_position(engine):
    request = Request(PROMPT, Sampling(10, n=4, seed=5, top_p=0.95))
    (alone,) = engine.run([request])
    assert len(set(answers(alone))) == 4
    fewer, reseeded = (
        replace(request, sampling=replace(request.sampling, **change)) for change in ({"n": 2}, {"seed": 6})
    )
    mixed = engine.run([greedy(random_ids(30)), reseeded, request, fewer])
    assert answers(mixed[2]) == answers(alone)
    assert answers(mixed[3]) == answers(alone)[:2]
    assert not set(answers(mixed[1])) & set(answers(alone))
    assert answers(start_engine(tiny_model()).run([request])[0]) == answers(alone), (
        "on any device and back end"
    )


def test_repetition_penalty_and_bias_are_transformers_own(engine):
    (result,) = engine.run([greedy(PROMPT, 40, repetition_penalty=1.3, logit_bias=((50, 2.5), (60, -100.0)))])
    settings = {"repetition_penalty": 1.3, "sequence_bias": [[[50], 2.5], [[60], -100.0]]}
    assert answers(result) == [reference_generation(tiny_model(), PROMPT, 40, **settings)[0]]
    assert answers(result) != [reference_generation(tiny_model(), PROMPT, 40, repetition_penalty=1.3)[0]]
    assert answers(result) != [
        reference_generation(tiny_model(), PROMPT, 40, sequence_bias=settings["sequence_bias"])[0]
    ]


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, -0.5), (-2, 0.7)])
def test_presence_and_frequency_penalties_count_generated_tokens(engine, presence, frequency):
    def penalise(ids, scores):
        for token, times in Counter(ids[0, len(PROMPT) :].tolist()).items():
            scores[0, token] -= presence + frequency * times
        return scores

    (result,) = engine.run([greedy(PROMPT, 40, presence_penalty=presence, frequency_penalty=frequency)])
    assert answers(result) == [reference_generation(tiny_model(), PROMPT, 40, logits_processor=[penalise])[0]]
    assert answers(result) != [reference_generation(tiny_model(), PROMPT, 40)[0]]


def test_generation_ends_at_a_stop_id_or_at_text_that_spans_tokens(engine):
    letters = tuple((token, 9.0) for token in engine.tokenizer.convert_tokens_to_ids(list("abcdefghijklm")))
    (whole,) = answers(engine.run([greedy(PROMPT, logit_bias=letters, presence_penalty=9)])[0])
    text, prompt_end = engine.tokenizer.decode(whole), engine.tokenizer.decode(PROMPT[-1:])
    stops = [
        {"stop_token_ids": frozenset([EOS, whole[3]])},
        {"stop": ("zz", text[4:7])},
        {"stop": (prompt_end + text[0],)},
        {"stop": (text[1], text[6]), "asides": (("", text[3]),)},
    ]
    results = engine.run([greedy(PROMPT, logit_bias=letters, presence_penalty=9, **stop) for stop in stops])
    ends = [(choice.token_ids, choice.finish_reason) for result in results for choice in result.choices]
    assert ends == [(whole[:4], "stop"), (whole[:7], "stop"), (whole, "length"), (whole[:7], "stop")]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_logprobs_are_raw_and_whole_also_on_a_cached_prefix(engine, max_tokens):
    prompt = random_ids(300)
    engine.run([greedy(prompt, 1)])
    sampling = Sampling(
        max_tokens, n=2, temperature=0.3, logit_bias=((9, 50.0),), logprobs=3, prompt_logprobs=True
    )
    result, single = engine.run([Request(prompt, sampling), Request(prompt[:1], sampling)])
    expected = reference_logprobs(tiny_model(), prompt)
    for choice in result.choices:
        entries, following = result.prompt_logprobs + choice.logprobs, prompt[1:] + choice.token_ids
        assert choice.token_ids == (9,) * max_tokens
        np.testing.assert_allclose(
            [e.logprob for e in entries], expected[range(len(following)), following], atol=1e-4
        )
        top = torch.tensor([entry.top for entry in entries])
        np.testing.assert_allclose(top[..., 1], expected[: len(entries)].topk(3).values, atol=1e-4)
        np.testing.assert_allclose(top[..., 1], expected.gather(1, top[..., 0].long()), atol=1e-4)
    assert len(result.choices) == 2
    assert single.prompt_logprobs == ()


@pytest.mark.parametrize("backend", ["packed", "padded"])
@pytest.mark.parametrize("bias", [(), ((VOCAB_SIZE - 31, 100.0),)], ids=["plain", "biased"])
def test_a_model_that_cuts_its_logits_short_draws_each_row_from_its_own(backend, bias, device, monkeypatch):
    @functools.wraps(forward := transformers.LlamaForCausalLM.forward)
    def cut_short(*arguments, **keywords):
        output = forward(*arguments, **keywords)
        output.logits = output.logits[..., :-40]
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", cut_short)
    prompts = [random_ids(9, seed) for seed in range(3)]
    engine = start_engine(tiny_model(), device, backend=backend)
    results = engine.run(greedy(ids, 4, logit_bias=bias) for ids in prompts)
    for ids, result in zip(prompts, results, strict=True):
        assert answers(result) == [reference_generation(tiny_model(), ids, 4)[0]]


def test_a_grammar_binds_only_its_own_rows(engine):
    pytest.importorskip("llguidance")
    schema = {"type": "object", "properties": {"a": {"enum": ["x", "é☃"]}}, "required": ["a"]}
    grammar = "start: %json " + json.dumps(
        schema | {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
    )
    bound, free, broken = engine.run(
        [
            Request(PROMPT, Sampling(40, n=16, temperature=9, grammar=grammar)),
            greedy(PROMPT),
            Request(PROMPT, Sampling(4, grammar="start: (")),
        ]
    )
    assert {json.loads(engine.tokenizer.decode(ids))["a"] for ids in answers(bound)} == {"x", "é☃"}
    assert {choice.finish_reason for choice in bound.choices} == {"stop"}
    assert answers(free) == [reference_generation(tiny_model(), PROMPT)[0]]
    assert broken.code == "invalid_grammar"
