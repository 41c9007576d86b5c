"""A schema is enforced as far as a grammar can, and the answer is checked against the rest."""

import datetime
import enum
import fractions
import ipaddress
import json
import pathlib
from typing import Annotated, Literal

import pydantic
import pytest
from batchyard.protocol.errors import RequestError
from support.translating import Desk


class Tide(enum.Enum):
    HIGH = "high"
    LOW = "low"


class Rank(enum.IntEnum):
    FIRST = 1
    SECOND = 2


UUID = "9b2f6c1e-7a3d-4e5f-8a1b-0c2d3e4f5a6b"


@pytest.fixture(scope="module")
def desk():
    return Desk()


def held_to(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def form_with(annotation):
    return pydantic.create_model("Form", value=(annotation, ...))


@pytest.mark.parametrize(
    ("annotation", "right", "wrong"),
    [
        (set[Tide], ["low", "high"], ["low", "low"]),
        (dict[Tide, int], {"low": 1}, {"ebb": 1}),
        (dict[Rank, bool], {"2": True}, {"3": True}),
        (dict[Literal["a", "b"], Tide], {"a": "low", "b": "high"}, {"a": "ebb"}),
        (dict[datetime.date, int], {"2020-01-02": 1}, {"today": 1}),
        (pydantic.UUID4, UUID, UUID.replace("-4", "-1")),
        (list[pydantic.UUID4 | None], [None, UUID], ["a"]),
        (pathlib.Path, "a/b.txt", 1),
        (pydantic.SecretStr, "a", 1),
        (pydantic.Base64Str, "YQ==", "YQ="),
        (fractions.Fraction, "1/3", "a third"),
    ],
)
def test_pydantics_types_are_enforced_while_decoding(desk, annotation, right, wrong):
    form, text = form_with(annotation), json.dumps({"value": right})
    body = held_to(form.model_json_schema())
    assert desk.allows(text, **body)
    assert form.model_validate_json(desk.reply(text, **body)["choices"][0]["message"]["content"])
    assert not desk.allows(json.dumps({"value": wrong}), **body)


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (form_with(set[int]).model_json_schema(), [1, 2], [1, 1]),
        (form_with(ipaddress.IPv4Network).model_json_schema(), "10.0.0.0/8", "10.0.0.1/8"),
        (
            form_with(dict[Annotated[str, pydantic.Field(max_length=1)], int]).model_json_schema(),
            {"a": 1},
            {"ab": 1},
        ),
        ({"properties": {"value": {"type": "string", "pattern": "^(?!a)"}}}, "ba", "ab"),
        ({"properties": {"value": {"oneOf": [{"type": "integer"}, {"minimum": 0}]}}}, -1, 1),
        ({"properties": {"value": {"not": {"const": 1}}}}, 2, 1),
    ],
)
def test_what_no_grammar_can_hold_fails_the_row_if_the_answer_breaks_it(desk, schema, right, wrong):
    tool = {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]}
    for layout, endpoint, body in [
        ("JSON", "/v1/chat/completions", held_to(schema)),
        ("JSON", "/v1/completions", held_to(schema) | {"prompt": "a"}),
        (
            "JSON",
            "/v1/responses",
            {"input": "a", "text": {"format": {"type": "json_schema", "schema": schema}}},
        ),
        ('<tool_call>{"name": "f", "arguments": JSON}</tool_call>', "/v1/chat/completions", tool),
    ]:
        good, bad = (layout.replace("JSON", json.dumps({"value": value})) for value in (right, wrong))
        assert desk.allows(good, endpoint, **body)
        assert desk.reply(good, endpoint, **body)
        assert desk.reply(bad[:-12], endpoint, finish_reason="length", **body)
        with pytest.raises(RequestError, match=r"breaks its schema at \['value'\]") as caught:
            desk.reply(bad, endpoint, **body)
        assert caught.value.code == "invalid_answer"


def test_json_that_a_stop_text_cut_is_no_success(desk):
    with pytest.raises(RequestError, match='"stop" text'):
        desk.reply('{"a": 1,\n', stop="\n", response_format={"type": "json_object"})


@pytest.mark.parametrize(
    "schema", [{"type": "strin"}, {"$ref": "other.json"}, {"format": [], "not": {}}, {"pattern": "("}]
)
def test_a_schema_that_is_not_valid_or_not_whole_is_refused_before_the_model_runs(desk, schema):
    with pytest.raises(RequestError, match="the schema cannot be used") as caught:
        desk.prepare(**held_to(schema))
    assert caught.value.code == "invalid_grammar"
