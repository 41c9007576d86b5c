"""Each family's replies come back with reasoning, answer and calls apart, and can be held to a schema."""

import functools
import json
from dataclasses import replace

import jsonschema
import pytest
from batchyard.engine.requests import Choice, Generated
from batchyard.engine.scheduling.stops import Spellings, StopTexts
from batchyard.protocol.errors import RequestError
from support.reply_families import ARGUMENTS, FAMILIES, TIDE
from support.translating import HELLO, Desk

TOOLS = [TIDE]
SCHEMA = {"type": "json_schema", "json_schema": {"schema": TIDE["function"]["parameters"]}}
DOCUMENT = json.dumps(ARGUMENTS)
CALLED = [("high-tide", ARGUMENTS)]


@functools.cache
def desk_of(name, tokens="special"):
    return FAMILIES[name].desk(tokens)


@pytest.fixture(
    params=[(name, tokens) for name in FAMILIES for tokens in ("special", "added", "spelled")], ids="-".join
)
def model(request):
    return FAMILIES[request.param[0]], desk_of(*request.param)


def parts(reply):
    message = reply["choices"][0]["message"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return (
        message.get("reasoning_content"),
        message["content"],
        [(c["name"], json.loads(c["arguments"])) for c in calls],
    )


def function(**properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    parameters["$defs"] = {
        "Code": {"enum": ["7", "true"]},
        "Node": {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}},
    }
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def test_reasoning_answer_and_calls_come_apart(model):
    family, desk = model
    reply = desk.reply(family.thought + family.answer.format("Dry."), tools=TOOLS)
    assert parts(reply) == ("Look out.", "Dry.", [])
    thought = family.thought.removesuffix("<|start|>assistant").rstrip()
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(desk.ids(thought))

    reply = desk.reply(family.thought + family.call, tools=TOOLS)
    assert parts(reply) == ("Look out.", None, CALLED)
    assert reply["choices"][0]["finish_reason"] == "tool_calls"

    tools = [{"type": "function", **TIDE["function"]}]
    thinking, call = desk.reply(family.thought + family.call, "/v1/responses", input="Hi", tools=tools)[
        "output"
    ]
    assert (thinking["content"][0]["text"], json.loads(call["arguments"])) == ("Look out.", ARGUMENTS)


def test_a_reply_that_is_cut_off_gives_no_half_call_and_keeps_its_text(model):
    family, desk = model
    assert parts(desk.reply(family.thought.partition(" out")[0], finish_reason="length")) == ("Look", "", [])
    half = family.call[: family.call.rindex("days")]
    thought, text, calls = parts(desk.reply(family.thought + half, tools=TOOLS, finish_reason="length"))
    assert (thought, calls) == ("Look out.", []) and "high-tide" in text
    thought, text, calls = parts(desk.reply(family.thought + family.call.replace("high", "low"), tools=TOOLS))
    assert (thought, calls) == ("Look out.", []) and "low-tide" in text and "1.10" in text


def test_a_schema_holds_the_answer_and_not_the_reasoning(model):
    family, desk = model
    written = family.thought + family.answer.format(DOCUMENT)
    assert desk.allows(written, response_format=SCHEMA)
    assert parts(desk.reply(written, response_format=SCHEMA)) == ("Look out.", DOCUMENT, [])
    assert not desk.allows(written.replace("2", '"2"'), response_format=SCHEMA)
    assert not desk.allows(family.thought + family.answer.format("Dry."), response_format=SCHEMA)


def test_a_forced_call_is_written_in_the_familys_own_way(model):
    family, desk = model
    call, answer = family.thought + family.call, family.thought + family.answer.format("Dry.")
    strict = [{"type": "function", "function": {**TIDE["function"], "strict": True}}]
    for body in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}):
        assert desk.allows(call, **body)
        assert not desk.allows(call.replace("2", "two"), **body)
        assert not desk.allows(call.replace("days", "port"), **body)
        assert desk.allows(answer, **body) == ("tool_choice" not in body)


AWKWARD = function(
    code={"$ref": "#/$defs/Code"},
    day={"type": "string", "pattern": r"^\d{2}/\d$"},
    note={"type": ["string", "null"], "maxLength": 3},
    size={"type": "number", "minimum": 1, "maximum": 2},
    flags={"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    pair={"type": "array", "prefixItems": [{"const": "a"}, {"enum": [1, 2]}], "minItems": 2, "maxItems": 2},
    **{
        "x-id": {
            "type": "object",
            "properties": {"a": {"const": "b"}},
            "required": ["a"],
            "additionalProperties": False,
        }
    },
)
AWKWARD["function"]["parameters"]["additionalProperties"] = False


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_a_grammar_allows_is_read_as_a_call_that_fits(name):
    desk, body = desk_of(name), {"tools": [AWKWARD], "tool_choice": "required"}
    written = [text for seed in range(6) for text, end in [desk.babble(seed, **body)] if end == "stop"]
    assert written
    for text in written:
        [(_, arguments)] = parts(desk.reply(text, **body))[2]
        jsonschema.validate(arguments, AWKWARD["function"]["parameters"])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "90210", "90210"),
        ({"type": ["string", "null"]}, "1.10", "1.10"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string"}, '  "null"\n', '  "null"\n'),
        ({"type": "string", "nullable": True}, "[1]", "[1]"),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"$ref": "#/$defs/Code"}, "true", "true"),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "7", "7"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "1.10", 1.1),
        ({"$ref": "#/$defs/Node"}, '{"next": {}}', {"next": {}}),
        ({}, "NaN", "NaN"),
        ({"maxLength": 5}, "north", "north"),
        ({"anyOf": [{"format": "date"}, {"type": "null"}]}, "2020-01-02", "2020-01-02"),
    ],
)
def test_an_unquoted_argument_gets_the_type_that_the_schema_asks_for(schema, written, value):
    body = {"tools": [function(a=schema)], "tool_choice": "required"}
    for name, call in {
        "qwen3.5": "<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>",
        "qwen3.5, declared": "<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>",
        "glm": "f<arg_key>a</arg_key><arg_value>{}</arg_value>",
    }.items():
        text = f"{FAMILIES[name].thought}<tool_call>{call.format(written)}</tool_call>"
        assert parts(desk_of(name).reply(text, **body))[2] == [("f", {"a": value})]
        assert desk_of(name).allows(text, **body)


def test_gemmas_nested_values_are_held_and_read():
    tool = function(a={"$ref": "#/$defs/Node"}, b={}, c={"type": "array", "items": {"type": "string"}})
    text = '<|tool_call>call:f{a:{next:{next:{}}},b:{k:[1,null]},c:[<|"|>x:"y",<|"|>,<|"|><|"|>]}<tool_call|>'
    body, desk = {"tools": [tool], "tool_choice": "required"}, desk_of("gemma 4")
    assert desk.allows(text * 2, **body)
    values = {"a": {"next": {"next": {}}}, "b": {"k": [1, None]}, "c": ['x:"y",', ""]}
    assert parts(desk.reply(text * 2, **body))[2] == [("f", values)] * 2


def stopped(desk, text, **body):
    """The reply when the engine's watch for stop texts has had its say, and the text that it let pass."""
    prepared = desk.prepare(**body)
    (request,) = prepared.requests
    tokens, end = list(request.token_ids), "length"
    watch = StopTexts(Spellings(desk.tokenizer), request.sampling, len(tokens))
    for token in desk.ids(text):
        tokens.append(token)
        if watch.are_met(tokens):
            end = "stop"
            break
    choice = Choice(tuple(tokens[len(request.token_ids) :]), end)
    return desk.translator.reply(prepared, [Generated((choice,))]).body, desk.tokenizer.decode(
        choice.token_ids
    )


@pytest.mark.parametrize("stop", ["\n", "o", "."])
def test_stop_texts_apply_to_the_answer_alone(model, stop):
    family, desk = model
    reply, written = stopped(desk, family.thought + family.answer.format(f"Dry{stop}Wet"), stop=stop)
    assert parts(reply) == ("Look out.", "Dry", [])
    assert reply["choices"][0]["finish_reason"] == "stop" and written.endswith(f"Dry{stop}")
    assert parts(stopped(desk, family.thought + family.call, stop=stop, tools=TOOLS)[0]) == (
        "Look out.",
        None,
        CALLED,
    )


def test_a_stop_text_that_is_a_mark_ends_the_reply_there():
    reply, written = stopped(desk_of("qwen3"), "<think>Look out.</think>Dry.", stop="</think>")
    assert (parts(reply), written) == (("Look out.", "", []), "<think>Look out.</think>")


def test_the_line_break_after_reasoning_that_the_prompt_closed_is_not_the_answers():
    desk = replace(FAMILIES["glm"], header="<|assistant|>\n<think></think>").desk()
    assert parts(stopped(desk, "\nDry.\nWet.", stop="\n")[0]) == (None, "Dry.", [])
    assert desk.allows(f"\n{DOCUMENT}", response_format=SCHEMA)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (
            f" to=functions.high-tide<|channel|>commentary json<|message|>{DOCUMENT}<|call|>",
            (None, None, CALLED),
        ),
        (f"<|channel|>analysis to=functions.high-tide<|message|>{DOCUMENT}", (None, None, CALLED)),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + FAMILIES["gpt-oss"].call,
            (None, "Wait.", CALLED),
        ),
        (
            FAMILIES["gpt-oss"].thought * 2 + "<|channel|>final <|constrain|>json<|message|>{}",
            ("Look out.\nLook out.", "{}", []),
        ),
        (FAMILIES["gpt-oss"].thought + "<|channel|>fin", ("Look out.", "", [])),
        ("Dry.", (None, "Dry.", [])),
    ],
)
def test_gpt_osss_other_headers(written, expected):
    assert parts(desk_of("gpt-oss").reply(written, tools=TOOLS)) == expected


@pytest.mark.parametrize("name", ["gpt-oss", "gemma 4, declared", "qwen3"])
def test_a_continued_answer_is_read_as_the_answer(name):
    family = FAMILIES[name]
    last = family.header + family.answer.format("{{ messages[-1].content }}")
    template = "{# " + family.mention + " #}{% for m in messages[:-1] %}{{ m.content }}{% endfor %}" + last
    desk = Desk(template, special=family.marks, declared=family.declared)
    body = {"messages": [*HELLO, {"role": "assistant", "content": "It is <"}], "continue_final_message": True}
    assert parts(stopped(desk, " dry. Go.", stop=".", **body)[0]) == (None, " dry", [])
    assert desk.allows(DOCUMENT, response_format=SCHEMA, **body)


def test_continued_reasoning_stays_reasoning():
    body = {
        "messages": [*HELLO, {"role": "assistant", "content": "<think>Look"}],
        "continue_final_message": True,
    }
    assert parts(Desk().reply(" out.</think>Dry.", **body)) == ("out.", "Dry.", [])


def test_a_mark_that_the_answer_only_quotes_stays_in_it():
    text = " Write <think> and </think>, or <tool_call>.\n"
    assert parts(desk_of("qwen3").reply(text, tools=TOOLS)) == (None, text, [])


def test_a_checkpoints_template_reads_as_transformers_does_and_its_other_parts_give_a_warning():
    desk, text = (
        desk_of("known only by its declaration"),
        "<muse> Look out.</muse><cite>1</cite><say> Dry. </say>",
    )
    theirs, prepared = desk.tokenizer.parse_response(text, prefix=desk.prompt()), desk.prepare()
    reply = desk.translator.reply(prepared, [Generated((Choice(desk.ids(text), "stop"),))])
    assert parts(reply.body) == (theirs["thinking"], theirs["content"], [])
    assert [remark.code for remark in reply.remarks] == ["reply_part_unused"]
    assert parts(desk.reply("Dry, with no marks."))[1] == "Dry, with no marks."


def test_a_response_template_that_is_not_valid_is_refused_by_name():
    with pytest.raises(RequestError, match=r"response_template.*start_anchor"):
        Desk(declared={"fields": {"content": {}}}).prepare()


@pytest.mark.parametrize(("name", "codes"), [("qwen3.5", ["effort_unused"]), ("gemma 4", [])])
def test_reasoning_that_cannot_be_switched_off_gives_a_warning(name, codes):
    assert [remark.code for remark in desk_of(name).prepare(reasoning_effort="none").remarks] == codes
