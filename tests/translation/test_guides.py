"""Answers that are held to a choice or a pattern."""

import re

import pytest
from batchyard.protocol.bodies import check_params
from batchyard.protocol.errors import RequestError
from support.reply_families import FAMILIES
from support.translating import CHAT, HELLO, Desk

ROUTES = {CHAT: {"messages": HELLO}, "/v1/completions": {"prompt": "A"}, "/v1/responses": {"input": "A"}}
CHOICES = ["no", "not at all", 'a "b" \\ /c/\n', "é😀", "a|b", "7"]
PATTERN = r"^(?i)[a-c]{1,3}/\d+(\.\d)?( é\n)?$"


@pytest.fixture(scope="module")
def desk():
    return Desk()


@pytest.mark.parametrize("route", ROUTES)
def test_only_a_whole_choice_or_match_can_be_written(desk, route):
    forms = [
        ({"guided_choice": CHOICES}, CHOICES, ["", "n", "not", "nono", " no", "a"]),
        ({"structured_outputs": {"choice": CHOICES}}, CHOICES, ["b"]),
        ({"guided_regex": PATTERN}, ["a/1", "aBc/12.5 é\n"], ["", "a/", "d/1", "a/1 ", "a/٣"]),
        ({"structured_outputs": {"regex": "a*|\n\"'/"}}, ["", "aa", "\n\"'/"], ["b"]),
        ({"structured_outputs": {"json": '{"type": "integer"}'}}, ["12"], ["1.5"]),
        ({"structured_outputs": {"json": {"enum": ["a"]}}}, ['"a"'], ["a"]),
        ({"structured_outputs": {"json_object": True}}, ['{"a":1}'], ["[]"]),
    ]
    for fields, allowed, others in forms:
        for text in (*allowed, *others):
            assert desk.allows(text, route, **ROUTES[route], **fields) == (text in allowed), (fields, text)


def test_whatever_a_model_writes_matches(desk):
    pattern = r"[A-Z][a-z]{2,5}-\d{3}(, (yes|no))?"
    for seed in range(10):
        assert re.fullmatch(pattern, desk.babble(seed, guided_regex=pattern)[0])


def test_a_model_may_reason_before_its_choice():
    desk = FAMILIES["qwen3"].desk()
    thought = "<think>\nMaybe.\n</think>\n\n"
    assert desk.allows(f"{thought}no", guided_choice=CHOICES)
    assert not desk.allows(f"{thought}Maybe", guided_choice=CHOICES)
    assert desk.reply(f"{thought}no", guided_choice=CHOICES)["choices"][0]["message"]["content"] == "no"


def test_an_answer_that_a_stop_cuts_fails_unless_it_still_matches(desk):
    assert desk.reply("not at", guided_choice=["not", "not at all"], stop=" at")["choices"]
    with pytest.raises(RequestError, match='"stop" text cut it short'):
        desk.reply("not at", guided_regex="not at all|é", stop=" at")
    with pytest.raises(RequestError, match="stop_token_ids"):
        desk.reply("not", guided_choice=["not at all"], stop_token_ids=[desk.end])


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"guided_regex": "(a"}, '"guided_regex".*unclosed group'),
        ({"guided_regex": "(?=a)b"}, '"guided_regex".*look-around'),
        ({"guided_regex": "a" * 10_001}, "10000"),
        ({"guided_choice": []}, '"guided_choice"'),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "not both"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "not both"),
        ({"structured_outputs": {"choice": ["a"], "regex": "a"}}, "exactly one"),
        (
            {"structured_outputs": {"grammar": "root ::= 'a'"}},
            '"structured_outputs.grammar" is not a supported',
        ),
        ({"structured_outputs": {"json": "{"}}, '"structured_outputs.json"'),
    ],
)
def test_a_guide_that_cannot_hold_is_refused_before_any_row_runs(fields, said):
    with pytest.raises(RequestError, match=said):
        check_params(CHAT, fields, 8)
