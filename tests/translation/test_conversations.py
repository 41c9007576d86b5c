"""Every text, tool, call and result reaches the prompt, or the row is refused by name."""

import functools
import json
import re

import pytest
from batchyard.protocol.errors import RequestError
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import CHAT_TEMPLATE
from support.translating import HELLO, Desk


def each(turn, before=""):
    return before + "{% for m in messages %}[{{ m.role }}]" + turn + "{% endfor %}"


TEXT = "{{ m.content }}"
PARTS = "{% for part in m.content %}{% if part.text %}({{ part.text }}){% endif %}{% endfor %}"
EITHER = "{% if m.content is string %}" + TEXT + "{% else %}" + PARTS + "{% endif %}"
TOOLS = "{{ tools | tojson if tools }}"
CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
ARGUMENTS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ ARGUMENTS }}{% endfor %}"
# Each has a habit that a published template has.
TEMPLATES = {
    "prints any role": each(TEXT),
    "takes parts": each(EITHER + CALLS, TOOLS),
    "takes only parts": each(PARTS),
    "blanks parts": each("{{ m.content if m.content is string }}" + CALLS, TOOLS),
    "reads one part": each("{{ m.content if m.content is string else m.content[0].text }}"),
    "knows three roles": each("{{ m.content if m.role in ('system', 'user', 'assistant') }}"),
    "tools in a message": each(TEXT + "{{ '<tools>' + m.tools if m.role == 'system' and 'tools' in m }}"),
    "only mentions tools": each(TEXT, "{# no tools, no tool_calls, no developer #}"),
    "needs descriptions": each(
        TEXT + CALLS, "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    ),
    "adds arguments": each(TEXT + ARGUMENTS.replace("ARGUMENTS", "'' + c.function.arguments"), TOOLS),
    "prints arguments": each(TEXT + ARGUMENTS.replace("ARGUMENTS", "c.function.arguments"), TOOLS),
    "one call or a text": each(
        "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}", TOOLS
    ),
    "one instruction": each("{{ m.content if loop.first or m.role != 'system' }}"),
    "alternates": each(TEXT + "{{ raise_exception('Alternate!') if (m.role == 'user') != loop.index % 2 }}"),
}
TIDE = {"type": "function", "function": {"name": "tide", "description": "High water."}}


@functools.cache
def desk(name):
    return Desk(TEMPLATES[name])


def said(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(name, **fields):
    return {"function": {"name": name, "arguments": '{"port":"Brest"}'}, **fields}


@st.composite
def conversations(draw):
    words = (f"w{number}x" for number in range(99))

    def content():
        return draw(st.sampled_from([next(words), parts(next(words)), parts(next(words), next(words))]))

    messages = [
        said(role, content()) for role in draw(st.lists(st.sampled_from(["system", "developer"]), max_size=2))
    ]
    for _ in range(draw(st.integers(1, 2))):
        messages.append(said("user", content()))
        ids = [f"id{number}" for number in range(draw(st.integers(0, 2)))]
        calls = [{"id": id, "function": {"name": next(words), "arguments": {"a": next(words)}}} for id in ids]
        if calls:
            messages.append(said("assistant", content() if draw(st.booleans()) else None, tool_calls=calls))
            messages += [said("tool", content(), tool_call_id=id) for id in draw(st.permutations(ids))]
        messages.append(said("assistant", content()))
    functions = [{"name": next(words)}, {"name": next(words), "description": next(words)}]
    tools = [{"type": "function", "function": function} for function in functions[draw(st.integers(0, 2)) :]]
    return {"messages": messages, "tools": tools}


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(body=conversations())
def test_every_word_reaches_the_prompt_once_and_as_text(name, body):
    if name == "alternates" and body["messages"][0]["role"] != "user":
        with pytest.raises(RequestError, match="Alternate!"):
            desk(name).prepare(**body)
        return
    prompt = desk(name).prompt(**body)
    assert sorted(re.findall(r"w\d+x", prompt)) == sorted(re.findall(r"w\d+x", json.dumps(body)))
    assert "{'" not in prompt


@pytest.mark.parametrize(
    ("name", "expected"),
    [("prints any role", "Add 12\n34"), ("blanks parts", "Add 12\n34"), ("takes parts", "(Add 12)(34)")],
)
def test_parts_get_the_templates_own_rendering_or_a_newline_between(name, expected):
    assert desk(name).prompt(messages=[said("user", parts("Add 12", "34"))]) == f"[user]{expected}"
    items = [said("user", [{"type": "input_text", "text": text} for text in ("Add 12", "34")])]
    assert desk(name).prompt("/v1/responses", input=items) == f"[user]{expected}"


def test_a_conversation_that_the_template_takes_whole_is_left_as_it_is():
    calls = [{"id": id, "type": "function", "function": {"name": id, "arguments": {"a": 1}}} for id in "ab"]
    messages = [
        said("system", "A"),
        said("system", parts("B")),
        *HELLO,
        said("assistant", "C", tool_calls=calls),
    ]
    messages += [said("tool", id, tool_call_id=id) for id in "ba"]
    model = desk("takes parts")
    expected = model.tokenizer.apply_chat_template(messages, tools=[TIDE], tokenize=False)
    assert model.prompt(messages=messages, tools=[TIDE]) == expected


def test_tools_go_where_the_template_reads_them():
    declared = json.dumps([TIDE["function"]])
    assert desk("tools in a message").prompt(tools=[TIDE]) == f"[system]<tools>{declared}[user]Hello"
    assert desk("prints any role").prompt(tools=[TIDE], tool_choice="none") == "[user]Hello"


@pytest.mark.parametrize("ids", [("1", "2"), (None, None)])
def test_each_result_stays_with_its_call_where_a_turn_holds_one_call(ids):
    asked = said("assistant", tool_calls=[call("tide", id=ids[0]), call("wind", id=ids[1])])
    results = [said("tool", text, tool_call_id=id) for text, id in zip(["High", "Calm"], ids, strict=True)]
    prompt = desk("one call or a text").prompt(
        messages=[*HELLO, asked, *(results[::-1] if ids[0] else results)]
    )
    assert re.findall("tide|wind|High|Calm", prompt) == ["tide", "High", "wind", "Calm"]


@pytest.mark.parametrize("endpoint", ["/v1/chat/completions", "/v1/rewards"])
def test_what_no_form_can_show_is_refused_by_its_place(endpoint):
    model = Desk(TEMPLATES["one instruction"], kind="reward" if "rewards" in endpoint else "generation")
    with pytest.raises(RequestError, match=r'leave out "messages\[1\].content".* role system') as caught:
        model.prepare(endpoint, messages=[*HELLO, said("system", "Be brief."), *HELLO])
    assert caught.value.param == "messages[1].content"


@pytest.mark.parametrize("read", ["reasoning_content", "reasoning", "thinking"])
def test_earlier_reasoning_reaches_the_template_under_any_of_its_names(read):
    model = Desk(each("{{ m." + read + " }}/" + TEXT))
    for sent in ("reasoning_content", "reasoning", "thinking"):
        prompt = model.prompt(messages=[*HELLO, said("assistant", "Dry.", **{sent: "Look out."})])
        assert prompt.endswith("[assistant]Look out./Dry.")
    with pytest.raises(RequestError, match="differ"):
        model.prepare(messages=[*HELLO, said("assistant", "Dry.", reasoning="A", thinking="B")])


def test_what_clients_add_to_a_message_changes_nothing():
    model, plain = desk("takes parts"), said("assistant", "Dry.", tool_calls=[call("tide")])
    added = {"parsed": {"a": 1}, "provider_specific_fields": {"refusal": None}, "weight": 0, "audio": None}
    added["tool_calls"] = [{"function": {**call("tide")["function"], "parsed_arguments": {"port": "Brest"}}}]
    assert model.prompt(messages=[*HELLO, plain | added]) == model.prompt(messages=[*HELLO, plain])
    text = {"type": "output_text", "text": "Dry.", "parsed": {"a": 1}}
    assert "Dry." in model.prompt("/v1/responses", input=[*HELLO, said("assistant", [text])])


def test_a_refusal_is_part_of_what_was_said():
    for message in (
        said("assistant", "Well.", refusal="No."),
        said("assistant", [*parts("Well."), {"type": "refusal", "refusal": "No."}]),
    ):
        assert desk("prints any role").prompt(messages=[*HELLO, message]).endswith("Well.\nNo.")


def test_a_name_or_a_verbosity_that_the_template_ignores_gives_a_warning():
    def codes(model, *endpoint, **body):
        return [remark.code for remark in model.prepare(*endpoint, **body).remarks]

    named, brief = [said("user", "Hello", name="Ada")], {"input": "Hello", "text": {"verbosity": "low"}}
    assert codes(desk("prints any role"), messages=named) == ["name_unused"]
    assert codes(desk("prints any role"), "/v1/responses", **brief) == ["verbosity_unused"]
    knowing = Desk(each("{{ m.name }}" + TEXT, "{{ verbosity }}"))
    assert codes(knowing, messages=named) == codes(knowing, "/v1/responses", **brief) == []
    assert knowing.prompt("/v1/responses", **brief) == "low[user]Hello"


@pytest.mark.parametrize(
    "variables", [{"thinking": True}, {"thinking": False}, {"mood": "calm"}, {"role": "x"}]
)
def test_a_variable_that_the_template_only_seems_to_have_is_refused(variables):
    model = Desk(CHAT_TEMPLATE + "{# mood #}{{ enable_thinking }}")
    with pytest.raises(RequestError, match=f'no variable "{min(variables)}"'):
        model.prepare(chat_template_kwargs=variables)
