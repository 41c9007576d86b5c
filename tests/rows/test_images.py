"""Which of a row's cells are images, and where they go in its request."""

import json

import pytest
from batchyard.rows.lines import Row
from batchyard.rows.parsing import images_of, parse_row
from batchyard.rows.spec import JobSpec
from batchyard.settings import Settings
from support.image_files import b64, shown, url, user

A, B, LINK = url(1), url(2), "https://pictures.test/cat.png"
PLACE = {"type": "image"}
ANSWER = {"role": "assistant", "content": "A cat."}
QUESTIONS = {"cat": {"type": "noul"}}


def parsed(row, endpoint="/v1/chat/completions", kind="generation", **options):
    spec = JobSpec(kind, "model", endpoint, **{"takes_images": True} | options)
    return parse_row(Row(0, 1, json.dumps(row).encode()), spec, Settings())


def plain(text, role="user"):
    return {"role": role, "content": text}


@pytest.mark.parametrize(
    ("row", "options", "messages"),
    [
        ({"prompt": "Q", "image": A}, {}, [user(shown(1), "Q")]),
        ({"prompt": "Q", "Image": {"bytes": b64(1), "path": "1.png"}}, {}, [user(shown(1), "Q")]),
        ({"prompt": "Q", "image": {"bytes": None, "path": LINK}}, {}, [user(shown(LINK), "Q")]),
        ({"prompt": "Q", "images": [A, None, b64(2)]}, {}, [user(shown(1), shown(2), "Q")]),
        ({"prompt": "Q", "images": json.dumps([A, B])}, {}, [user(shown(1), shown(2), "Q")]),
        ({"prompt": "Q", "img": b64(1), "link": LINK}, {}, [user(shown(1), "Q")]),
        ({"prompt": "Q", "image": A, "mask": B}, {}, [user(shown(1), "Q")]),
        *(({"prompt": "Q", "x": none}, {"image_column": "x"}, [plain("Q")]) for none in (None, "", [], {})),
        ({"a": A, "b": LINK}, {"image_column": "b, a", "template": "Q"}, [user(shown(LINK), shown(1), "Q")]),
        (
            {"a": A, "b": B},
            {"template": "Is {a} like {b}?"},
            [user("Is ", shown(1), " like ", shown(2), "?")],
        ),
        ({"a": LINK, "q": "Q"}, {"image_column": "a", "template": "{q}{a}"}, [user("Q", shown(LINK))]),
        ({"a": None}, {"image_column": "a", "template": "{a}Q"}, [plain("Q")]),
        ({"a": [A, LINK]}, {"image_column": "a", "template": "{a[1]}Q"}, [user(shown(LINK), "Q")]),
        ({"a": A, "q": "Q"}, {"image_column": "a", "input_column": "q"}, [user(shown(1), "Q")]),
        ({"image": A, "id": 7}, {}, [user(shown(1))]),
        ({"prompt": "Q", "image": A}, {"system": "S"}, [plain("S", "system"), user(shown(1), "Q")]),
        (
            {"prompt": "Q", "image": A, "history": [["H", "A cat."]]},
            {},
            [plain("H"), ANSWER, user(shown(1), "Q")],
        ),
        (
            {"messages": [plain("Q"), ANSWER, plain("R")], "image": A},
            {},
            [user(shown(1), "Q"), ANSWER, plain("R")],
        ),
        (
            {"messages": [user("Q", PLACE), ANSWER, user(PLACE)], "images": [A, B]},
            {},
            [user("Q", shown(1)), ANSWER, user(shown(2))],
        ),
        (
            {"messages": [user(PLACE | {"index": 1, "text": None}, PLACE | {"index": 0})], "images": [A, B]},
            {},
            [user(shown(2), shown(1))],
        ),
        (
            {"conversations": [{"from": "human", "value": "Q\n<image>"}], "image": A},
            {},
            [user("Q\n", shown(1))],
        ),
        (
            {"messages": [user(PLACE | {"url": LINK}, PLACE | {"image": A})]},
            {},
            [user(shown(LINK), shown(1))],
        ),
    ],
)
def test_a_rows_images_go_where_its_layout_puts_them(row, options, messages):
    found = parsed(row, **options)
    assert (found.error, found.remarks) == (None, [])
    assert found.body["messages"] == messages


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ({"prompt": "Q", "a": "cat.png"}, {"image_column": "a"}, "reads no path"),
        ({"prompt": "Q", "image": {"bytes": None, "path": "cat.png"}}, {}, "reads no path"),
        ({"prompt": "Q", "a": 7}, {"image_column": "a"}, "no image"),
        ({"prompt": "Q"}, {"image_column": "a", "file_format": "csv"}, "is missing"),
        ({"messages": [user(PLACE, PLACE)], "images": [A]}, {}, "2 places for images, but the row has 1"),
        ({"messages": [user(PLACE)]}, {}, "1 places for images, but the row has 0"),
        ({"messages": [plain("Q")], "image": A}, {"takes_images": False}, "takes no images"),
        ({"messages": [plain("Q")], "image": "cat.png"}, {}, "`image_column`"),
        ({"question": "Q", "image": A}, {}, "`input_column`"),
        ({"a": A}, {"input_column": "a"}, "name it as `image_column`"),
        ({"prompt": "Q", "image": A}, {"endpoint": "/v1/completions"}, "need a conversation"),
        ({"a": A}, {"template": "{a}", "kind": "embedding", "endpoint": "/v1/embeddings"}, "only a text"),
        ({"prompt": "Q", "a": A}, {"system_template": "{a}"}, "only a text"),
    ],
)
def test_images_that_cannot_be_placed_fail_their_row(row, options, words):
    assert words in parsed(row, **options).error.message


@pytest.mark.parametrize(
    ("row", "options", "code", "words"),
    [
        ({"prompt": "Q", "image": A}, {"takes_images": False}, "unused_column", "takes no images"),
        ({"prompt": "Q", "image": "cat.png"}, {}, "unused_column", "paths need `image_column`"),
        ({"q": "Q", "image": A}, {"template": "{q}"}, "unused_column", "`image_column`"),
        ({"prompt": "Q"}, {"image_column": "a"}, "no_image_column", "'a'"),
        ({"body": {"messages": [plain("Q")]}}, {"image_column": "a"}, "unused_option", "`image_column`"),
    ],
)
def test_images_that_the_model_does_not_get_are_warned_of(row, options, code, words):
    found = parsed(row, **options)
    [remark] = found.remarks
    assert (found.body["messages"], remark.code) == ([plain("Q")], code)
    assert words in remark.message


def test_responses_and_decisions_have_them_in_their_own_forms():
    row = {"prompt": "Is <img-1> a cat?", "images": [A, B]}
    response = parsed(row, "/v1/responses")
    assert [part["type"] for part in response.body["input"][0]["content"]] == [
        *["input_image"] * 2,
        "input_text",
    ]
    decision = parsed(row, "/v1/systemone", params={"questions": QUESTIONS})
    assert decision.body["state"] == "<img-2><img-3>Is <img-1> a cat?"
    assert decision.body["assets"] == {"<img-2>": A, "<img-3>": B}
    own = parsed({"state": "x", "assets": {"x": A}, "questions": QUESTIONS}, "/v1/systemone")
    assert (own.body["state"], own.body["assets"]) == ("x", {"x": A})
    assert images_of(response) == images_of(decision) == images_of(parsed(row)) == [A, B]
