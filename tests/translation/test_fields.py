"""Every request field is honoured or refused by name."""

import re

import pytest
from batchyard.protocol.bodies import BODY_TYPES, check_params, with_params
from batchyard.protocol.errors import RequestError
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat import CompletionCreateParams as ChatCreateParams
from openai.types.responses import ResponseCreateParams
from support.models import CHAT_TEMPLATE
from support.translating import CHAT, HELLO, Desk

TEMPLATE = CHAT_TEMPLATE + "{{ tools }}{{ reasoning_effort }}{{ mood }}{{ verbosity }}"
TOOL = {"name": "clock", "strict": True}
LONG = "x" * 900
# Each route's smallest body, with a second value for each field that must change what the engine is asked.
GENERATION = {
    "seed": 1,
    "temperature": 0.5,
    "top_p": 0.5,
    "top_k": 5,
    "min_p": 0.1,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 1.2,
    "logit_bias": {"9": 5},
    "stop": "x",
    "stop_token_ids": [9],
    "ignore_eos": True,
    "guided_choice": ["a"],
    "guided_regex": "a+",
    "structured_outputs": {"json_object": True},
    "add_special_tokens": False,
}
CHOICES = GENERATION | {"n": 2, "max_tokens": 3, "response_format": {"type": "json_object"}}
CONVERSING = {
    "top_logprobs": 2,
    "tool_choice": "none",
    "parallel_tool_calls": False,
    "chat_template_kwargs": {"mood": "calm"},
    "tools": [],
}
ROUTES = {
    CHAT: (
        {"messages": HELLO, "logprobs": True, "tools": [{"type": "function", "function": TOOL}]},
        CHOICES
        | CONVERSING
        | {
            "messages": HELLO * 2,
            "max_completion_tokens": 3,
            "logprobs": False,
            "reasoning_effort": "low",
            "verbosity": "low",
            "continue_final_message": True,
        },
    ),
    "/v1/completions": (
        {"prompt": "a", "logprobs": 0},
        CHOICES | {"prompt": "b", "echo": True, "logprobs": 2},
    ),
    "/v1/responses": (
        {"input": "a", "tools": [{"type": "function", **TOOL}]},
        GENERATION
        | CONVERSING
        | {
            "input": "b",
            "instructions": "Be brief.",
            "max_output_tokens": 3,
            "include": ["message.output_text.logprobs"],
            "text": {"format": {"type": "json_object"}},
            "reasoning": {"effort": "low"},
        },
    ),
}
HARMLESS = {
    "user": "me",
    "metadata": {"a": "b"},
    "store": True,
    "service_tier": "flex",
    "safety_identifier": "me",
    "prompt_cache_key": "key",
    "prompt_cache_retention": "24h",
    "prompt_cache_options": {"mode": "implicit"},
    "stream_options": {"include_usage": True},
}
# Only the value that changes nothing is taken.
ONE_VALUE = {
    "model": "other",
    "stream": True,
    "best_of": 3,
    "modalities": ["audio"],
    "background": True,
}
TESTED_BELOW = {"truncate", "truncation", "prediction"}


@pytest.fixture(scope="module")
def desk():
    return Desk(TEMPLATE, adds_bos=True, max_length=800)


def refusal(desk, endpoint, **body):
    with pytest.raises(RequestError) as caught:
        desk.prepare(endpoint, **body)
    assert caught.value.status_code == 400
    return caught.value


@pytest.mark.parametrize("endpoint", ROUTES)
def test_every_generation_field_changes_the_request_or_is_known_not_to(desk, endpoint):
    body, changes = ROUTES[endpoint]
    changes = changes | {"add_special_tokens": endpoint != "/v1/completions"}
    fields = set(BODY_TYPES[endpoint].model_fields)
    assert fields - set(HARMLESS) - set(ONE_VALUE) - TESTED_BELOW == set(changes)
    usual = desk.request(endpoint, **body)
    for name, value in changes.items():
        assert desk.request(endpoint, **body | {name: value}) != usual, name
    assert desk.request(endpoint, **body | HARMLESS) == usual
    assert desk.request(endpoint, **dict.fromkeys([*fields, "audio"]) | body) == usual
    for name in fields & set(ONE_VALUE):
        assert name in refusal(desk, endpoint, **body | {name: ONE_VALUE[name]}).message


@pytest.mark.parametrize(
    ("endpoint", "theirs"),
    [
        (CHAT, ChatCreateParams.__args__[0]),
        ("/v1/completions", CompletionCreateParams.__args__[0]),
        ("/v1/responses", ResponseCreateParams.__args__[0]),
        ("/v1/embeddings", EmbeddingCreateParams),
    ],
)
def test_openais_other_fields_and_typos_are_refused_by_name(endpoint, theirs):
    for name in {*theirs.__annotations__, "temprature"} - set(BODY_TYPES[endpoint].model_fields):
        with pytest.raises(RequestError, match=f'"{name}" is not a supported field') as caught:
            check_params(endpoint, {name: 1}, max_n=8)
        assert caught.value.param == name


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"max_tokens": -1}, "max_tokens"),
        ({"n": 9}, "BATCHYARD_MAX_N"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stop": [""]}, "stop[0]"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"stop_token_ids": [999]}, "stop_token_ids"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "content"),
        ({"messages": [{"role": "user", "content": "a", "Weight": 1}]}, "messages[0].Weight"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages[0].content[0].type",
        ),
        ({"messages": [{"role": "user", "content": "\udc80"}]}, "surrogate"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"chat_template_kwargs": {"enable_thinkng": True}}, "enable_thinkng"),
        ({"chat_template_kwargs": {"tools": ["mine"]}}, "tools"),
        ({"chat_template_kwargs": {"chat_template": "{{ 6 * 7 }}"}}, "chat_template"),
    ],
)
def test_a_bad_value_is_refused_by_name(desk, body, named):
    assert named in refusal(desk, CHAT, **body).message


def test_a_prompt_is_cut_only_on_request_and_leaves_room_for_the_answer(desk):
    error = refusal(desk, "/v1/completions", prompt=LONG)
    assert error.code == "context_length_exceeded"
    assert "901 tokens" in error.message and "800" in error.message
    for side, expected in {"left": "x" * 788 + "z", "right": "a" + "x" * 788}.items():
        body = {"prompt": f"a{LONG}z", "max_tokens": 10, "truncate": side}
        assert desk.prompt("/v1/completions", **body) == f"<s>{expected}"
        assert desk.reply("", "/v1/completions", **body)["choices"][0]["truncated_tokens"] == 113
    assert desk.reply("", "/v1/responses", input=LONG, truncation="auto", max_output_tokens=9)[
        "truncated_tokens"
    ]
    assert "max_tokens" in refusal(desk, "/v1/responses", input=LONG, truncation="auto").message


@pytest.mark.parametrize("endpoint", [CHAT, "/v1/completions"])
def test_a_huge_text_is_refused_or_cut_with_an_estimate_of_its_length(desk, endpoint):
    def body(text):
        return {"messages": [{"role": "user", "content": text}]} if endpoint == CHAT else {"prompt": text}

    huge = body(f"a{'x' * 10**6}z")
    assert re.search(r"about [\d,]{7,9} tokens, .* takes 800", refusal(desk, endpoint, **huge).message)
    for side in ("left", "right"):
        cut = {"truncate": side, "max_tokens": 10}
        assert desk.prompt(endpoint, **huge, **cut) == desk.prompt(endpoint, **body(f"a{LONG}z"), **cut)
        [choice] = desk.reply("", endpoint, **huge, **cut)["choices"]
        assert choice["truncated_tokens"] == pytest.approx(10**6, rel=0.01)


def test_a_prompt_that_is_repeated_for_each_response_has_a_limit():
    judge, long, many = Desk(kind="reward", output_size=1), "x" * 10_000, ["y"] * 10_000
    turns = [{"role": "user", "content": long}]
    for prompt in (long, turns):
        assert "repeated 10,000 times" in refusal(judge, "/v1/rewards", prompt=prompt, responses=many).message
    assert "repeated 10,000 times" in refusal(judge, "/v1/rerank", query=long, documents=many).message


def test_an_answer_runs_to_the_contexts_end_at_most(desk):
    for body in ({}, {"max_tokens": 10**30}):
        request = desk.request(**body)
        assert len(request.token_ids) + request.sampling.max_tokens == 800
    assert desk.request("/v1/completions", prompt=[9] * 800, max_tokens=0).sampling.max_tokens == 0
    assert refusal(desk, "/v1/completions", prompt=[9] * 800, max_tokens=1).code == "context_length_exceeded"


def test_the_checkpoints_defaults_fill_only_what_is_unset():
    desk = Desk(sampling_defaults={"temperature": 0.6, "top_k": 20})
    sampling = desk.request(top_k=-1).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 0, 1.0)
    assert desk.request(temperature=0).sampling.temperature == 0


def test_params_fill_what_a_body_lacks_but_never_its_seed():
    params = {"seed": 1, "temperature": 0, "top_p": 0.5, "max_completion_tokens": 9}
    filled = with_params({"temperature": None, "top_p": 1, "max_tokens": 3}, params)
    assert filled == {"temperature": 0, "top_p": 1, "max_tokens": 3}
