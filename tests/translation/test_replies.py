import json
import math
from itertools import pairwise

import numpy as np
import pytest
from batchyard.engine.requests import Choice, Failed, Generated, Logprobs, Pooled
from batchyard.protocol.bodies import BODY_TYPES, ENDPOINT_KINDS
from batchyard.protocol.errors import RequestError
from batchyard.rows.parsing import ParsedRow
from batchyard.settings import Settings
from batchyard.stages.cells import Cells
from batchyard.stages.flows import Flow
from batchyard.stages.passages import Passage
from batchyard.stages.recipes import stages_for
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from support.models import END
from support.translating import CHAT, HELLO, Desk

ONE = Choice((9,), "length")


@pytest.fixture(scope="module")
def desks():
    return {kind: Desk(kind=kind, output_size=1) for kind in ("generation", "embedding", "reward")}


@pytest.fixture
def desk(desks):
    return desks["generation"]


def pooled(*values):
    return Pooled(np.array(values, np.float32))


@pytest.mark.parametrize(
    "results",
    [[], [Generated((ONE,))] * 2, [Generated((ONE, ONE))], [pooled(1)], ["text"], "t"],
    ids=["none", "two", "two choices", "a vector", "a string", "a string's characters"],
)
def test_a_back_end_that_returns_the_wrong_count_or_type_is_caught(desk, results):
    with pytest.raises(RequestError) as caught:
        desk.translator.reply(desk.prepare(), results)
    assert caught.value.status_code == 500


def test_the_engines_refusal_keeps_its_cause(desk):
    with pytest.raises(RequestError, match="NaN") as caught:
        desk.translator.reply(desk.prepare(), [Failed("not_finite", "NaN")])
    assert caught.value.code == "not_finite"


@pytest.mark.parametrize(
    ("written", "stop", "expected"),
    [
        ("one<pad> two", None, "one two"),
        ("one two three", ["three", "e t"], "on"),
        ("one<|start|>user", ["<|start|>user"], "one"),
        ("one<|start|> two", ["<|start|>user"], "one two"),
    ],
)
def test_special_tokens_and_stop_text_are_left_out(desk, written, stop, expected):
    assert desk.reply(written, stop=stop)["choices"][0]["message"]["content"] == expected


def test_offsets_point_into_the_echoed_text_and_logprobs_are_strict_json(desk):
    prompt = "é the"
    prepared = desk.prepare("/v1/completions", prompt=prompt, echo=True, logprobs=1)
    scores = (Logprobs(-math.inf, ((9, -1.0),)),)
    answer = (*desk.ids(" river"), END)
    result = Generated((Choice(answer, "stop", scores * len(answer)),), scores * (len(desk.ids(prompt)) - 1))
    (choice,) = json.loads(json.dumps(desk.translator.reply(prepared, [result]).body, allow_nan=False))[
        "choices"
    ]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert choice["text"] == "é the river"
    assert tokens[:2] == ["bytes:\\xc3", "bytes:\\xa9"] and tokens[-1] == "<|end|>"
    assert offsets[:2] == [0, 0]
    assert [choice["text"][start:end] for start, end in pairwise(offsets[2:])] == tokens[2:-1]


def test_a_response_that_repeats_its_prompt_is_scored_with_it_once(desks):
    desk, answer = desks["reward"], [{"role": "assistant", "content": "Hi"}]
    system = [{"role": "system", "content": "Be brief."}]
    expected = desk.prompt("/v1/rewards", messages=HELLO + answer)
    for prompt in ("Hello", HELLO):
        for response in ("Hi", answer, HELLO + answer):
            assert desk.prompt("/v1/rewards", prompt=prompt, responses=[response]) == expected
    assert desk.prompt("/v1/rewards", prompt=[], responses=[HELLO + answer]) == expected
    whole = system + HELLO + answer
    assert desk.prompt("/v1/rewards", prompt="Hello", responses=[whole]) == desk.prompt(
        "/v1/rewards", messages=whole
    )


@pytest.mark.parametrize(
    ("endpoint", "body"), [(CHAT, {"messages": HELLO}), ("/v1/completions", {"prompt": "Hello"})]
)
def test_best_of_n_is_a_chat_completion_with_the_best_first(desks, desk, endpoint, body):
    sampled = Generated(tuple(Choice(desk.ids(text), "length") for text in ("low", "", "high")))
    candidates = desk.translator.reply(desk.prepare(endpoint, **body, n=3), [sampled])
    judge = desks["reward"]
    row = ParsedRow(0, 1, None, None, endpoint, body)
    flow = Flow("best_of_n", stages_for("best_of_n", "m", {"n": 3, "reward_model": "judge"}), {})
    passage = Passage(flow, Cells(row, flow.cells_of(row), Settings()), 0, None)
    passage.answer([candidates])
    prepared = [judge.prepare(ask.endpoint, **ask.body) for ask in passage.asks()]
    passage.answer([*map(judge.translator.reply, prepared, [[pooled(-1)], [pooled(0)], [pooled(2)]])])
    passage.go_on("judge")
    best = ChatCompletion.model_validate(passage.result()["reply"])
    assert [(choice.index, choice.message.content, choice.score) for choice in best.choices] == [
        (0, "high", 2),
        (1, "", 0),
        (2, "low", -1),
    ]


SMALLEST = {
    CHAT: {"messages": HELLO},
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    "/v1/embeddings": {"input": "a"},
    "/v1/rewards": {"prompt": "a", "responses": ["b"]},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
}
WORDS = st.sampled_from(
    ["role", "content", "type", "user", "assistant", "text", "function", "name", "left", "\ud800", ""]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.just(HELLO),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(SMALLEST)), st.data())
def test_any_value_in_any_field_gives_requests_or_a_refusal(desks, endpoint, data):
    names = st.sampled_from(list(BODY_TYPES[endpoint].model_fields))
    body = SMALLEST[endpoint] | data.draw(st.dictionaries(names, VALUES, min_size=1, max_size=2))
    try:
        prepared = desks[ENDPOINT_KINDS[endpoint]].prepare(endpoint, **body)
    except RequestError as error:
        assert error.status_code == 400
        assert json.dumps(error.body(), ensure_ascii=False).encode()
    else:
        assert all(request.token_ids for request in prepared.requests)
