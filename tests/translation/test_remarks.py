import pytest
from batchyard.engine.requests import Choice, Generated
from support.models import END
from support.translating import CHAT, Desk

TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def remarks(desk, text, finish_reason="stop", endpoint=CHAT, **body):
    token_ids = desk.ids(text) + (END,) * (finish_reason == "stop")
    reply = desk.translator.reply(
        desk.prepare(endpoint, **body), [Generated((Choice(token_ids, finish_reason),))]
    )
    return {remark.code: remark.message for remark in reply.remarks}


@pytest.fixture(scope="module")
def desk():
    return Desk()


def test_a_whole_answer_or_a_call_is_not_remarked_on(desk):
    assert remarks(desk, "Dry.") == {}
    assert remarks(desk, '<tool_call>{"name": "tide", "arguments": {}}</tool_call>', tools=TOOLS) == {}


def test_an_answer_cut_in_mid_json_says_so(desk):
    found = remarks(desk, '{"a', "length", max_tokens=3, response_format={"type": "json_object"})
    assert "at 3 tokens" in found["answer_cut"] and "JSON" in found["answer_cut"]


@pytest.mark.parametrize("request_", [{}, {"endpoint": "/v1/responses", "input": "Hi"}])
def test_an_answer_that_is_empty_or_only_reasoning_is_remarked_on(desk, request_):
    assert remarks(desk, " ", **request_).keys() == {"empty_answer"}
    assert remarks(desk, "<think>Hm", "length", **request_).keys() == {"answer_cut", "empty_answer"}


def test_scoring_a_prompt_is_not_a_cut_answer(desk):
    assert remarks(desk, "", "length", "/v1/completions", prompt="Hi", echo=True, max_tokens=0) == {}


def test_an_embeddings_cut_input_is_remarked_on_with_its_size():
    desk = Desk(kind="embedding", max_length=8, output_size=4)
    assert desk.prepare("/v1/embeddings", input=[7] * 8, truncate="right").remarks == ()
    [remark] = desk.prepare("/v1/embeddings", input=[[7] * 10, [7] * 9], truncate="right").remarks
    assert (remark.code, remark.message) == ("input_truncated", "`truncate` cut 3 of the input's tokens")
