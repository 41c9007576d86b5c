"""Tokens that a grammar forces take no step each, and the answer is the one that a step for each gives."""

import itertools
import json
from dataclasses import replace

import pytest
from batchyard.engine.requests import Request, Sampling
from batchyard.engine.sampling.grammar import Grammars
from batchyard.engine.sampling.rules import Rules
from batchyard.engine.scheduling.scheduler import Scheduler
from support.engines import greedy, random_ids, start_engine
from support.models import EOS, tiny_model

pytest.importorskip("llguidance")

FIELDS = {
    "a long name": {"type": "string", "maxLength": 5},
    "verdict é☃": {"enum": ["guilty", "guileless", "innocent"]},
    "constant": {"const": "always the same"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
GRAMMAR = f"start: %json {json.dumps(SCHEMA | {'x-guidance': {'whitespace_flexible': False}})}"
ONE_WORD = 'start: "abcdefghij" /[k-z]/'


def requests_for(tokenizer):
    """They end in and between runs of forced tokens, for every reason."""
    usual = Sampling(120, n=2, temperature=2, grammar=GRAMMAR, stop_token_ids=frozenset([EOS]))
    changes = [
        {},
        {"temperature": 0},
        {"repetition_penalty": 3, "frequency_penalty": 2, "presence_penalty": 1, "top_k": 20},
        {"frequency_penalty": -2, "logit_bias": ((tokenizer.convert_tokens_to_ids("g"), -100.0),)},
        {"stop": ("dict é",)},
        {"stop_token_ids": frozenset([tokenizer.convert_tokens_to_ids("v")])},
        {"grammar": None, "max_tokens": 30},
        *({"max_tokens": count} for count in (1, 2, 7, 15, 16, 17, 18, 30)),
    ]
    return [
        Request(random_ids(5 + 3 * row), replace(usual, seed=row, **change))
        for row, change in enumerate(changes)
    ]


def step_by_step(engine, requests):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Grammars, "forced", lambda *_: None)
        return engine.run(requests)


@pytest.mark.parametrize("family", ["gemma4_edge", "qwen3_5_moe_text", "phi3"])
def test_answers_are_those_of_a_step_for_each_token(family, device, monkeypatch):
    engine = start_engine(tiny_model(family), device, max_sequences=32, max_step_tokens=96)
    requests = requests_for(engine.tokenizer)
    expected, before = [result.choices for result in step_by_step(engine, requests)], engine.stats()
    assert {choice.finish_reason for choices in expected for choice in choices} == {"stop", "length"}
    assert json.loads(engine.tokenizer.decode(expected[0][0].token_ids)).keys() == FIELDS.keys()

    steps, next_step = itertools.count(), Scheduler.next_step

    def next_step_after_a_preemption(scheduler):
        if (step := next(steps)) % 3 == 0 and len(seats := list(scheduler.running)) > 1:
            scheduler.preempt(seats[step % len(seats)])
        return next_step(scheduler)

    monkeypatch.setattr(Scheduler, "next_step", next_step_after_a_preemption)
    for engine._stepper._overlap in (False, True):
        assert [result.choices for result in engine.run(requests)] == expected
    assert engine.stats().generated_tokens == 3 * before.generated_tokens
    assert next(steps) > 30


@pytest.mark.parametrize(("overlap", "steps"), [(False, 2), (True, 4)])
def test_a_run_of_forced_tokens_takes_one_step(device, overlap, steps):
    """With overlap, the run is known a step later, and the last token is read a step after its draw."""
    engine = start_engine(tiny_model(), device)
    engine._stepper._overlap = overlap
    (result,) = engine.run([greedy(random_ids(9), 20, grammar=ONE_WORD)])
    assert engine.tokenizer.decode(result.choices[0].token_ids)[:-1] == "abcdefghij"
    assert engine.stats().steps == steps


def test_a_row_that_asks_for_logprobs_gets_one_for_each_forced_token(device):
    engine = start_engine(tiny_model(), device)
    requests = [greedy(random_ids(9), 20, grammar=ONE_WORD, logprobs=2, prompt_logprobs=True)]
    (result,) = engine.run(requests)
    assert [result] == step_by_step(engine, requests)
    assert len(result.choices[0].logprobs) == len(result.choices[0].token_ids) > 2


@pytest.mark.parametrize("by_rule", [False, True])
def test_a_forced_token_that_is_also_forbidden_is_not_taken(device, by_rule):
    engine = start_engine(tiny_model(), device)
    (whole,) = engine.run([greedy(random_ids(9), 20, grammar=ONE_WORD)])
    token = whole.choices[0].token_ids[2]
    engine._samplers[None].rules = Rules(phrases=((token,),))
    ban = {"model_rules": True} if by_rule else {"logit_bias": ((token, -float("inf")),)}
    (result,) = engine.run([greedy(random_ids(9), 20, grammar=ONE_WORD, **ban)])
    assert result.code == "not_finite"
