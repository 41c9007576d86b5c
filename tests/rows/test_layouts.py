"""A data set's row is answered or scored whole, or its owner is told which option settles it."""

import json
import random
import re

import pytest
from batchyard.protocol.bodies import parse_body
from batchyard.rows.layouts import table
from batchyard.rows.lines import Row
from batchyard.rows.parsing import parse_row
from batchyard.rows.spec import ENDPOINTS, JobSpec
from batchyard.settings import Settings

LIMITS = Settings()
RAW = {"endpoint": "/v1/completions"}


def said(role):
    return lambda content: [{"role": role, "content": content}]


system, user, assistant = map(said, ("system", "user", "assistant"))


def shared(*texts):
    return [{"from": ("human", "gpt")[place % 2], "value": text} for place, text in enumerate(texts)]


S, Q, A, B = system("Be brief."), user("Why?"), assistant("Tides."), assistant("Wind.")
MORE = user("And then?")
FUNCTION = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "tide", "arguments": {"port": "Brest"}}
CALLS = [{"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}]
ASKED = "\n\nHuman: Why?\n\nAssistant: Tides.\n\nHuman: And then?\n\nAssistant:"
HH = {"chosen": f"{ASKED} Tides.", "rejected": f"{ASKED} Tin."}
FRENCH = "Put this into French.\n\nThe cat sleeps."
ALPACA = {"instruction": "Put this into French.", "input": "The cat sleeps."}


def parse(row, kind, **options):
    spec = JobSpec(kind, "m", **{"endpoint": ENDPOINTS[kind][0], **options})
    return parse_row(Row(0, 1, json.dumps(row).encode()), spec, LIMITS)


def read(row, kind, **options):
    """The row's body, which its route takes, and the codes of its warnings."""
    parsed = parse(row, kind, **options)
    assert parsed.error is None, parsed.error.message
    parse_body(parsed.endpoint, parsed.body, max_n=1)
    del parsed.body["model"]
    return parsed.body, [remark.code for remark in parsed.remarks]


def chat(messages, **fields):
    return {"messages": messages, **fields}


def pairs(prompt, *responses, **fields):
    return {"prompt": prompt, "responses": list(responses), **fields}


# Each layout's row, then the body that it makes for generation and the one for a reward model.
LAYOUTS = {
    "prompt-completion": ({"prompt": "Why?", "completion": "Tides."}, chat(Q), pairs("Why?", "Tides.")),
    "conversational prompt-completion": ({"prompt": S + Q, "completion": A}, chat(S + Q), pairs(S + Q, A)),
    "unpaired preference": (
        {"prompt": "Why?", "completion": "Tides.", "label": False},
        chat(Q),
        pairs("Why?", "Tides."),
    ),
    "conversational unpaired preference": (
        {"prompt": Q, "completion": A, "label": True},
        chat(Q),
        pairs(Q, A),
    ),
    "preference": (
        {"prompt": "Why?", "chosen": "Tides.", "rejected": "Wind."},
        chat(Q),
        pairs("Why?", "Tides.", "Wind."),
    ),
    "conversational preference": ({"prompt": Q, "chosen": A, "rejected": B}, chat(Q), pairs(Q, A, B)),
    "preference that repeats its prompt": (
        {"prompt": "Why?", "chosen": Q + A, "rejected": Q + B, "score_chosen": 8.0},
        chat(Q),
        chat([Q + A, Q + B]),
    ),
    "preference whose prompt is a system message": (
        {"prompt": S, "chosen": Q + A, "rejected": Q + B},
        chat(S),
        pairs(S, Q + A, Q + B),
    ),
    "preference that repeats all but its system message": (
        {"prompt": S + Q, "chosen": Q + A, "rejected": Q + B},
        chat(S + Q),
        pairs(S + Q, A, B),
    ),
    "implicit preference": (
        {
            "id": "a7",
            "sourceId": "web",
            "margin": "1.5",
            "chosen": "The sky is blue.",
            "rejected": "The sky is black.",
        },
        chat(user("The sky is")),
        {"input": ["The sky is blue.", "The sky is black."]},
    ),
    "conversational implicit preference": (
        {"id": 7, "chosen": Q + A + MORE + A, "rejected": Q + A + MORE + B, "system": "Be brief."},
        chat(S + Q + A + MORE),
        chat([S + Q + A + MORE + A, S + Q + A + MORE + B]),
    ),
    "stepwise": (
        {"prompt": "Why?", "completions": ["The moon pulls.", "So: tides."], "labels": [True, True]},
        chat(Q),
        pairs("Why?", "The moon pulls.\nSo: tides."),
    ),
    "TRL with tools and variables": (
        {
            "prompt": Q,
            "completion": CALLS,
            "tools": json.dumps(TOOLS),
            "chat_template_kwargs": {"a": 1, "b": None},
        },
        chat(Q, tools=TOOLS, chat_template_kwargs={"a": 1}),
        pairs(Q, CALLS, tools=TOOLS, chat_template_kwargs={"a": 1}),
    ),
    "OpenAI preference": (
        {
            "input": {"messages": Q, "tools": TOOLS, "parallel_tool_calls": False},
            "preferred_output": A,
            "non_preferred_output": B,
        },
        chat(Q, tools=TOOLS, parallel_tool_calls=False),
        pairs(Q, A, B, tools=TOOLS),
    ),
    "Alpaca": (
        ALPACA | {"output": "Le chat dort.", "text": f"### Task\n{ALPACA['instruction']}\n### Text\n..."},
        chat(user(FRENCH)),
        pairs(FRENCH, "Le chat dort."),
    ),
    "Alpaca with no input": (
        {"instruction": "Why?", "input": "", "output": "Tides."},
        chat(Q),
        pairs("Why?", "Tides."),
    ),
    "Alpaca with a history": (
        {
            "instruction": "And then?",
            "input": None,
            "output": 4,
            "system": "Be brief.",
            "history": [["Why?", "Tides."]],
        },
        chat(S + Q + A + MORE),
        pairs(S + Q + A + MORE, "4"),
    ),
    "Alpaca from a spreadsheet": (
        {"Instruction": "Halve it.", "input": 12, "Output": "6"},
        chat(user("Halve it.\n\n12")),
        pairs("Halve it.\n\n12", "6"),
    ),
    "Dolly": (
        {"instruction": "Put this into French.", "context": "The cat sleeps.", "response": "Le chat dort."},
        chat(user(FRENCH)),
        pairs(FRENCH, "Le chat dort."),
    ),
    "ShareGPT preference": (
        {
            "conversations": shared("Why?"),
            "chosen": {"from": "gpt", "value": "Tides."},
            "rejected": shared("", "Wind.")[1],
        },
        chat(Q),
        pairs(Q, A, B),
    ),
    "HH-RLHF": (HH | {"topic": "sea"}, chat(Q + A + MORE), {"input": [*HH.values()]}),
    "a prompt and its system message": (
        {"system_prompt": "Be brief.", "prompt": "Why?", "response": "Tides.", "answer": "Tides"},
        chat(S + Q),
        pairs(S + Q, "Tides."),
    ),
    "lists written into CSV": (
        {
            "messages": "",
            "prompt": json.dumps(Q),
            "chosen": json.dumps(A),
            "rejected": json.dumps(B),
            "system": "",
        },
        chat(Q),
        pairs(Q, A, B),
    ),
}


@pytest.mark.parametrize(("row", "generation", "reward"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_gives_its_whole_prompt_to_a_generator_and_its_answers_too_to_a_judge(
    row, generation, reward
):
    assert read(row, "generation") == (generation, [])
    assert read(row, "reward") == (reward, [])


# These end with their answer. Each row, its conversation, and the request's other fields.
CONVERSATIONS = {
    "language modelling": ({"messages": Q + A}, Q + A, {}),
    "a system column": ({"messages": Q + A, "system": "Be brief."}, S + Q + A, {}),
    "a system column that repeats": ({"messages": S + Q + A, "system": "Be brief."}, S + Q + A, {}),
    "OpenAI with tools": ({"messages": Q + CALLS, "tools": TOOLS}, Q + CALLS, {"tools": TOOLS}),
    "OpenAI with functions": (
        {"messages": [*Q, {"role": "assistant", "function_call": CALL}], "functions": [FUNCTION]},
        Q + CALLS,
        {"tools": TOOLS},
    ),
    "ShareGPT": ({"id": "a", "conversations": shared("Why?", "Tides.")}, Q + A, {}),
    "ShareGPT with tools": (
        {
            "conversations": [
                {"from": "system", "value": "Be brief.", "loss": False},
                {"from": "human", "value": "Why?", "role": None},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "High."},
                {"from": "gpt", "value": "Tides."},
            ],
            "tools": json.dumps([FUNCTION]),
        },
        S + Q + CALLS + said("tool")("High.") + A,
        {"tools": TOOLS},
    ),
}


@pytest.mark.parametrize(("row", "messages", "fields"), CONVERSATIONS.values(), ids=CONVERSATIONS)
def test_a_conversation_is_scored_whole_and_its_last_answer_is_never_passed_over_in_silence(
    row, messages, fields
):
    kept, dropped = chat(messages, **fields), chat(messages[:-1], **fields)
    assert read(row, "reward") == read(row, "generation", drop_last_answer=False) == (kept, [])
    assert read(row, "generation", drop_last_answer=True) == (dropped, [])
    assert read(row, "generation", params={"continue_final_message": True}) == (
        kept | {"continue_final_message": True},
        [],
    )
    unset = (kept, ["ends_with_answer"]) if "messages" in row else (dropped, ["last_answer_dropped"])
    assert read(row, "generation") == unset


@pytest.mark.parametrize(
    ("row", "text", "warnings"),
    [
        ({"text": "Why?", "label": 1}, "Why?", []),
        ({"prompt": Q}, "Why?", []),
        ({"input_ids": [1, 2]}, [1, 2], []),
        (ALPACA, FRENCH, []),
        ({"prompt": "Why?", "output": "Tides."}, "Why?", ["unused_column"]),
        ({"prompt": "Why?", "chosen": A, "rejected": B}, "Why?", ["unused_column"]),
    ],
)
def test_an_embedding_is_of_the_prompt_and_says_what_it_leaves_out(row, text, warnings):
    assert read(row, "embedding") == ({"input": text}, warnings)


def test_a_model_with_no_template_gets_the_same_layouts_as_text():
    assert read(ALPACA, "generation", **RAW) == ({"prompt": FRENCH}, [])
    assert read(HH, "generation", **RAW) == ({"prompt": ASKED}, [])
    rendered = {"system": "Be brief.", "prompt": "<s>Be brief. Why?"}
    assert read(rendered, "generation", **RAW) == ({"prompt": rendered["prompt"]}, [])


def test_the_responses_route_gets_tools_in_its_own_shape():
    choice = {"type": "function", "function": {"name": "tide"}}
    row = {"prompt": "Why?", "system": "Be brief.", "tools": TOOLS, "tool_choice": choice}
    assert read(row, "generation", endpoint="/v1/responses", system="Ours")[0] == {
        "input": S + Q,
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "tide"},
    }


# A row that is refused, the option that its error names, that option's value, and the body that follows.
TWO_MEANINGS = [
    ("generation", {"instruction": "Be rude.", "prompt": "Why?"}, "input_column", "prompt", chat(Q)),
    ("generation", {"messages": S + Q, "system": "Be rude."}, "input_column", "messages", chat(S + Q)),
    ("generation", {"messages": Q, "images": ["cat.png"]}, "input_column", "messages", chat(Q)),
    ("generation", {"messages": Q, "tools": "a saw"}, "input_column", "messages", chat(Q)),
    ("generation", {"messages": str(Q)}, "template", "{messages}", chat(user(str(Q)))),
    ("generation", {"q": "Why?", "chosen": "It is a", "rejected": "It is b"}, "input_column", "q", chat(Q)),
    ("embedding", {"messages": Q + A, "title": "Sea"}, "input_column", "title", {"input": "Sea"}),
    ("embedding", HH, "input_column", "chosen", {"input": HH["chosen"]}),
    ("reward", {"q": "Why?", "chosen": "a", "rejected": "b"}, "input_column", "q", pairs("Why?", "a", "b")),
    ("reward", {"note": "ok", "chosen": "a", "rejected": "b"}, "input_column", "", {"input": ["a", "b"]}),
    ("reward", {"q": "Why?", "chosen": A, "rejected": B}, "input_column", "q", pairs("Why?", A, B)),
    ("reward", {"q": "Why?", "output": "a"}, "input_column", "q", pairs("Why?", "a")),
    (
        "reward",
        {"prompt": "p", "response": "a", "output": "b"},
        "response_columns",
        ["output"],
        pairs("p", "b"),
    ),
    ("reward", {"prompt": "p", "chosen": "a"}, "response_columns", ["chosen"], pairs("p", "a")),
    ("reward", {"prompt": "p", "response": None}, "response_columns", [], {"input": "p"}),
    (
        "reward",
        {"prompt": "p", "completions": ["a", "b"]},
        "response_columns",
        ["completions"],
        pairs("p", "a", "b"),
    ),
    ("reward", {"prompt": "p", "output": {"a": 1}, "b": "b"}, "response_columns", ["b"], pairs("p", "b")),
    ("reward", {"text": "Lovely.", "output": "happy"}, "response_columns", [], {"input": "Lovely."}),
    ("reward", {"text": "A or B?", "output": "A"}, "response_columns", ["output"], pairs("A or B?", "A")),
    ("reward", {"conversations": Q + A, "output": "b"}, "response_columns", ["output"], pairs(Q, "b")),
    ("reward", HH | {"output": "b"}, "response_columns", ["output"], pairs(Q + A + MORE, "b")),
]


@pytest.mark.parametrize(("kind", "row", "option", "value", "body"), TWO_MEANINGS)
def test_the_error_names_an_option_and_that_option_settles_it(kind, row, option, value, body):
    error = parse(row, kind).error
    assert error.param == option and f"`{option}`" in error.message
    assert read(row, kind, **{option: value})[0] == body


def test_a_system_column_is_not_dropped_from_a_raw_prompt():
    row = {"prompt": "Why?", "system": "Be brief."}
    assert "'system'" in parse(row, "generation", **RAW).error.message
    assert read(row, "generation", template="{system} {prompt}", **RAW) == ({"prompt": "Be brief. Why?"}, [])


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ({"input_column": "output"}, {"input": "Tides."}),
        ({"template": "Q: {prompt} A: {output}"}, {"input": "Q: Why? A: Tides."}),
        ({"template": "Q: {prompt}"}, pairs("Q: Why?", "Tides.")),
        ({"response_columns": ["answer", "output"]}, pairs("Why?", "Moon", "Tides.")),
    ],
)
def test_an_answer_is_scored_once_however_the_prompt_is_named(options, body):
    assert read({"prompt": "Why?", "output": "Tides.", "answer": "Moon"}, "reward", **options) == (body, [])


def test_a_finished_text_or_conversation_is_scored_as_it_is_beside_a_copy_of_its_answer():
    assert read({"text": "Why? So.</s>", "output": "So."}, "reward") == ({"input": "Why? So.</s>"}, [])
    assert read({"messages": Q + A, "completion": A, "response": None}, "reward") == (chat(Q + A), [])


@pytest.mark.parametrize(
    ("kind", "row", "options", "code", "named"),
    [
        ("generation", {"prompt": "Shorten.", "text": "A tale"}, {}, "unused_column", "'text'"),
        ("generation", {"prompt": "Why?", "max_tokens": 5}, {}, "unused_column", "'max_tokens'"),
        ("generation", {"text": "It hangs.", "system": "Linux"}, {}, "unused_column", "'system'"),
        (
            "generation",
            {"q": "Why?", "system": "Be brief."},
            {"input_column": "q"},
            "unused_column",
            "'system'",
        ),
        ("generation", {"prompt": "Why?", "system": "Mine"}, {"system": "Ours"}, "own_system", "system"),
        ("generation", {"prompt": "Why?", "age": 7}, {"system": "As to {age}"}, "literal_system", "{age}"),
        ("generation", {"log": json.dumps(Q)}, {"input_column": "log"}, "messages_as_text", "'log'"),
        ("generation", {"Prompt": " "}, {}, "blank_cell", "'Prompt'"),
        ("generation", {"q": ""}, {"input_column": "q"}, "blank_cell", "'q'"),
        ("generation", {"body": chat(Q)}, {"template": "{q}"}, "unused_option", "`template`"),
        ("generation", {"body": chat(Q, model="hosted")}, {}, "other_model", "'hosted'"),
        ("reward", {"prompt": "Why?", "response": ""}, {}, "blank_cell", "'response'"),
        ("reward", {"prompt": "Why?", "solution": "Tides."}, {}, "no_answer", "--response-columns"),
        (
            "reward",
            {"q": "a", "chosen": Q + A, "rejected": Q + B},
            {"template": "{q}?"},
            "unused_option",
            "prompt",
        ),
        ("reward", {"messages": Q}, {}, "no_answer", "--response-columns"),
        ("reward", {"prompt": "How?", "chosen": Q + A, "rejected": Q + B}, {}, "unused_column", "'prompt'"),
    ],
)
def test_a_row_that_runs_but_may_not_be_what_was_meant_is_warned_of(kind, row, options, code, named):
    [remark] = parse(row, kind, **options).remarks
    assert remark.code == code and named in remark.message


@pytest.mark.parametrize(
    ("kind", "row", "body"),
    [
        ("generation", {"prompt": "How?", "messages": Q}, chat(Q)),
        ("generation", {"Input": "form", "text": "Why?"}, chat(Q)),
        ("generation", {"input_ids": [1], "conversations": 3, "Text": "Why?"}, chat(Q)),
        ("reward", {"messages": Q + A, "prompt": "Why?", "response": "Wind."}, pairs("Why?", "Wind.")),
        ("reward", {"text": "Why?", "response": ""}, pairs("Why?", "")),
    ],
)
def test_which_of_several_inputs_is_read(kind, row, body):
    assert read(row, kind)[0] == body


def test_a_batch_files_last_answers_are_dropped_on_request():
    assert read({"body": chat(Q + A)}, "generation") == (chat(Q + A), [])
    assert read({"body": chat(Q + A)}, "generation", drop_last_answer=True) == (chat(Q), [])


def test_a_system_column_cannot_multiply_a_small_row():
    row = {"system": "x" * 100_000, "responses": [Q + A] * 1000}
    assert "divide the answers" in parse(row, "reward").error.message


@pytest.mark.parametrize("content", ["[" * 900 + "]" * 900, "NaN"], ids=["deep", "nan"])
def test_json_inside_a_cell_is_held_to_the_same_rules_as_the_row(content):
    row = {"messages": f'[{{"role": "user", "content": {content}}}]'}
    assert "is not JSON" in parse(row, "generation").error.message


INPUTS = [*table.PROMPT_COLUMNS, *table.SYSTEM_COLUMNS, "history", "context"]


@pytest.mark.parametrize("kind", ["generation", "embedding", "reward"])
def test_in_any_mix_of_columns_each_reaches_the_model_or_is_named_and_nothing_raises(kind):
    dice, ran = random.Random(0), 0
    shapes = [
        *[lambda word: word] * 6,
        *[user] * 2,
        assistant,
        shared,
        lambda word: user(word) + assistant(word),
        lambda word: json.dumps(user(word)),
        lambda word: [word, word],
        lambda word: [[word, word]],
        lambda word: dice.choice([None, "", [], {}, 7, True, [7], [{}], [{"role": 7}, 7], {"messages": 7}]),
    ]
    for _ in range(4000):
        names = dice.sample(INPUTS, dice.randint(1, 3)) + dice.sample(
            table.ANSWER_COLUMNS, dice.randint(0, 2)
        )
        names += dice.choice([[], [], ["chosen", "rejected"]])
        row = {name: dice.choice(shapes)(f"<{name}>") for name in names}
        parsed = parse(row, kind, **dice.choice([{}, RAW] if kind == "generation" else [{}]))
        if parsed.error:
            continue
        ran += 1
        told = json.dumps(parsed.body) + " ".join(remark.message for remark in parsed.remarks)
        for name in set(re.findall(r"<(\w+)>", json.dumps(row))):
            is_held_back = kind == "generation" and name in table.ANSWER_COLUMNS
            assert is_held_back or f"<{name}>" in told or f"'{name}'" in told or "left out" in told, (
                row,
                told,
            )
    assert ran > 1000
