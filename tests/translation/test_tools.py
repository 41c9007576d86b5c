import json

import pytest
from batchyard.protocol.errors import RequestError
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from support.models import CHAT_TEMPLATE
from support.translating import HELLO, Desk

PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PLACE}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}

ARGUMENTS = '{"city": "7", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
XML = "<function=weather>\n<parameter=city>\n7\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"


def template(hint):
    """Shows tools and earlier calls, and mentions `hint` as a real template mentions its format."""
    calls = "{% for message in messages %}{{ message.tool_calls | default('') | tojson }}{% endfor %}"
    return "{{ tools | tojson }}" + calls + "{# " + hint + " #}" + CHAT_TEMPLATE


TAGS = ["<tool_call>", "</tool_call>"]
FORMATS = {
    "no tools in the template": ({}, TAGGED),
    "hermes": ({"template": template("<tool_call>")}, TAGGED),
    "qwen": ({"template": template("<tool_call>"), "added": TAGS}, TAGGED),
    "special tags": ({"template": template("<tool_call>"), "special": TAGS}, TAGGED),
    "llama 3": ({"template": template('"parameters"')}, CALL.replace("arguments", "parameters")),
    "mistral": (
        {"template": template("[TOOL_CALLS]"), "special": ["[TOOL_CALLS]"]},
        f"[TOOL_CALLS] [{CALL}]",
    ),
    "mistral small": (
        {"template": template("[TOOL_CALLS][ARGS]"), "special": ["[TOOL_CALLS]", "[ARGS]"]},
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    ),
}


@pytest.fixture(scope="module")
def desk():
    return Desk(template("<tool_call>"))


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


def calls_in(reply):
    message = ChatCompletion.model_validate(reply).choices[0].message
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize(("setup", "text"), FORMATS.values(), ids=FORMATS)
def test_each_format_is_read_and_enforced(setup, text):
    desk = Desk(**setup)
    assert "weather" in desk.prompt(tools=TOOLS)
    reply = desk.reply(text, tools=TOOLS)
    assert calls_in(reply) == [("weather", {"city": "7", "days": 2})]
    assert reply["choices"][0]["finish_reason"] == "tool_calls"
    assert reply["choices"][0]["message"]["content"] is None

    wrong = text.replace('"7"', "7")
    assert desk.allows(text, tools=TOOLS, tool_choice="required")
    assert not desk.allows(wrong, tools=TOOLS, tool_choice="required")
    assert not desk.allows("Sunny.", tools=TOOLS, tool_choice="required")
    assert not desk.allows(text, tools=TOOLS, tool_choice=CLOCK)

    strict = [{"type": "function", "function": {**WEATHER["function"], "strict": True}}]
    assert desk.allows(text, tools=strict)
    assert desk.allows("Sunny.", tools=strict)
    assert not desk.allows(wrong, tools=strict)


@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>\n{XML}\n</tool_call>",
        f"<|python_tag|>{CALL}",
        f"<|tool_call|>[{CALL}]<|/tool_call|>",
        f"<function=weather>{ARGUMENTS}</function>",
        f"[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{ARGUMENTS}",
        json.dumps({"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}),
        deepseek(f"<|tool_calls_begin|><|tool_call_begin|>weather<|tool_sep|>{ARGUMENTS}<|tool_call_end|>"),
        deepseek(
            f"<|tool_call_begin|>function<|tool_sep|>weather\n```json\n{ARGUMENTS}\n```<|tool_call_end|>"
        ),
    ],
)
def test_formats_that_are_only_read(desk, text):
    reply = desk.reply(text, tools=TOOLS)
    assert calls_in(reply) == [("weather", {"city": "7", "days": 2})]
    assert reply["choices"][0]["message"]["content"] is None


@pytest.mark.parametrize("layout", ["<tool_call>CALL</tool_call>" * 2, "CALL; CALL", "CALLCALL"])
def test_an_argument_may_quote_marks_and_brackets(desk, layout):
    arguments = {"city": '</tool_call> "}] <tool_call>{'}
    text = layout.replace("CALL", json.dumps({"name": "weather", "arguments": arguments}))
    assert calls_in(desk.reply(text, tools=TOOLS)) == [("weather", arguments)] * 2


def test_text_around_several_calls_is_kept(desk):
    text = f"Let me look.\n{TAGGED}\n{TAGGED}"
    reply = desk.reply(text, tools=TOOLS)
    assert len(calls_in(reply)) == 2
    assert reply["choices"][0]["message"]["content"] == "Let me look."
    assert len(calls_in(desk.reply(text, tools=TOOLS, parallel_tool_calls=False))) == 1
    assert desk.allows(f"{TAGGED}\n{TAGGED}", tools=TOOLS, tool_choice="required")
    assert not desk.allows(
        f"{TAGGED}\n{TAGGED}", tools=TOOLS, tool_choice="required", parallel_tool_calls=False
    )


@pytest.mark.parametrize(
    "text", [TAGGED[:40], TAGGED.replace("weather", "launch"), ARGUMENTS, "[] is empty", "[1]"]
)
def test_what_is_no_call_stays_text(desk, text):
    assert desk.reply(text, tools=TOOLS)["choices"][0]["message"]["content"] == text


def test_no_call_is_read_when_none_is_allowed(desk):
    assert calls_in(desk.reply(TAGGED, tools=TOOLS, tool_choice="none")) == []


def test_a_reply_can_be_sent_back_and_its_arguments_reach_the_template_as_an_object(desk):
    said = ChatCompletion.model_validate(desk.reply(TAGGED, tools=TOOLS)).choices[0].message
    output = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": "Rain."}
    for model in (desk, Desk()):
        prompt = model.prompt(messages=[*HELLO, said.model_dump(), output], tools=TOOLS)
        assert f'"arguments": {ARGUMENTS}' in prompt
        assert "Rain." in prompt


def test_responses_carry_a_call_there_and_back(desk):
    tools = [{"type": "function", **WEATHER["function"]}]
    response = Response.model_validate(desk.reply(TAGGED, "/v1/responses", input="Hello", tools=tools))
    (call,) = response.output
    assert (call.name, call.arguments) == ("weather", ARGUMENTS)
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    said = {"role": "assistant", "tool_calls": [{"id": call.call_id, "function": json.loads(CALL)}]}
    expected = desk.prompt(messages=[*HELLO, said, {"role": "tool", "content": "Rain."}], tools=[WEATHER])
    assert desk.prompt("/v1/responses", input=[*HELLO, call.model_dump(), output], tools=tools) == expected


def test_a_schema_admits_its_documents_and_no_endless_whitespace(desk):
    assert desk.allows(ARGUMENTS, response_format=SCHEMA)
    assert desk.allows(json.dumps(json.loads(ARGUMENTS), indent=2), response_format=SCHEMA)
    assert not desk.allows('{"days": 2}', response_format=SCHEMA)
    assert not desk.allows('{\n\n\n"city": "7"}', response_format=SCHEMA)
    assert desk.allows('{"any": [1]}', "/v1/completions", prompt="a", response_format={"type": "json_object"})
    assert not desk.allows("[1]", response_format={"type": "json_object"})
    assert desk.allows(TAGGED, response_format=SCHEMA, tools=TOOLS)


THINKS = CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}"
OPENS = CHAT_TEMPLATE + "<think>\n"


@pytest.mark.parametrize("tokens", ["none", "added", "special"])
@pytest.mark.parametrize(("source", "start"), [(THINKS, "<think>\n"), (OPENS, "")])
def test_reasoning_is_kept_apart_and_precedes_a_schema(source, start, tokens):
    desk = Desk(source, **{} if tokens == "none" else {tokens: ["<think>", "</think>"]})
    thought = f"{start}Is 1 < 2?\n</think>"
    reply = desk.reply(f"{thought}\n\n{ARGUMENTS}")
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("Is 1 < 2?", ARGUMENTS)
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(desk.ids(thought))
    assert desk.allows(f"{thought}\n\n{ARGUMENTS}", response_format=SCHEMA)
    assert not desk.allows(f"{thought}\n\nYes.", response_format=SCHEMA)

    cut_off = desk.reply(f"{start}Is 1", finish_reason="length")["choices"][0]["message"]
    assert (cut_off["reasoning_content"], cut_off["content"]) == ("Is 1", "")


def test_reasoning_effort_reaches_the_template_or_is_refused(desk):
    thinker = Desk(THINKS)
    assert thinker.prompt(reasoning_effort="none").endswith("</think>")
    assert not thinker.prompt(reasoning_effort="high").endswith("</think>")
    assert not thinker.allows(f"<think></think>{ARGUMENTS}", response_format=SCHEMA, reasoning_effort="none")
    with pytest.raises(RequestError, match="reasoning_effort"):
        desk.prepare(reasoning_effort="high")
