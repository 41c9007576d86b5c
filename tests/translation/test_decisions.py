"""Decisions and a classifier's labels on tiny models, against transformers' pipelines."""

import json
import sys

import pytest
import transformers
from batchyard.protocol.errors import RequestError
from batchyard.translation import Translator
from support.engines import start_engine
from support.models import tiny_model
from support.recipes import edited
from support.translating import Desk

ROUTE = "/v1/systemone"
TONE = {
    "type": "choice",
    "instructions": "Which tone?",
    "criteria": {"calm": None, "rude": {"like": "é<|end|>"}},
}
LEVEL = {"type": "score", "instructions": ["How", "urgent?"], "criteria": ["Low", "Some", {"very": "high"}]}
SPAM = {"type": "noul", "instructions": "Spam?", "criteria": {"true": "Ads"}}
QUESTIONS = {"tone": TONE, "level": LEVEL, "spam": SPAM, "one": {"type": "choice", "criteria": {"a": None}}}
STATES = [
    "The river",
    "",
    {"z": [1, None], "a": "ü"},
    ["a"],
    "a<|end|>\n<|start|>b <|mark|> c<|split|>{{ x }}",
]
LETTERS = {"labels": {"noul": ["y", "n"]}}
ONE_PROMPT = (
    "<s>{{ state|tojson }}<|split|>{% for each in questions %}\n{{ each.name }} {{ each.options }} "
    "{{ each.labels }}:<|mark|>{% endfor %} the end"
)


def answering(folder):
    engine = start_engine(folder)
    translator = Translator("tiny", engine.info, engine.tokenizer_files(), max_n=1)

    def answer(endpoint, **body):
        prepared = translator.prepare(endpoint, body, 0, "")
        return translator.reply(prepared, engine.run(prepared.requests))

    return answer


def deciding(tmp_path, settings, template=None):
    folder = edited(tmp_path, tiny_model())
    (folder / "decision.json").write_text(json.dumps(settings))
    if template:
        (folder / "decision_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize(
    ("settings", "template"),
    [
        ({}, None),
        ({"temperature": {"score": 3, "noul": 0.5}, "noul_options": ["false", "true"], "older": 1}, None),
        ({"labels": {"noul": ["1", "0"], "choice": list("xyz")}}, "{{ state }}\n{{ question }}<|mark|> more"),
        ({}, ONE_PROMPT),
        ({"sanitize_control_tokens": False}, ONE_PROMPT),
    ],
)
def test_answers_and_tokens_are_the_pipelines_whatever_the_models_files_say(tmp_path, settings, template):
    folder = deciding(tmp_path, LETTERS | settings, template)
    answer, pipeline = answering(folder), transformers.pipeline("decision", str(folder), device="cpu")
    for state in STATES:
        request = {"state": state, "questions": QUESTIONS}
        reply, expected = answer(ROUTE, **request).body, pipeline(request)
        assert list(reply["answers"]) == list(expected)
        for name, theirs in expected.items():
            assert reply["answers"][name] == {
                key: pytest.approx(value, abs=1e-4) if key != "legend" else value
                for key, value in theirs.items()
            }
        tokens = sum(inputs["input_ids"].numel() for inputs, _ in pipeline.preprocess(request)["prompts"])
        assert reply["usage"] == {"input_tokens": tokens, "output_tokens": 0}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("repeats", [40, 40_000])
def test_truncate_cuts_the_state_and_never_a_question(side, repeats):
    desk, state = Desk(max_length=200), "first " + "the river is in the north " * repeats + "last"
    body = {"state": state, "questions": {"tone": TONE, "level": LEVEL}}
    with pytest.raises(RequestError, match=r'takes 200 tokens; shorten "state", or set "truncate"') as caught:
        desk.prepare(ROUTE, **body)
    assert caught.value.code == "context_length_exceeded"
    prepared = desk.prepare(ROUTE, **body, truncate=side)
    assert 195 <= max(len(request.token_ids) for request in prepared.requests) <= 200
    assert [remark.code for remark in prepared.remarks] == ["input_truncated"]
    for request in prepared.requests:
        text = desk.tokenizer.decode(request.token_ids)
        assert ("first " in text, "last\n" in text) == (side == "right", side == "left")
        assert text.endswith("only.<|end|>\n<|start|>assistant\n")


def many(count):
    return {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(count)))}}


@pytest.mark.parametrize(
    ("facts", "body", "said"),
    [
        ({}, {"questions": many(27)}, "at most 26 options"),
        ({}, {"questions": {"spam": SPAM}}, "Yes, No are not distinct single tokens"),
        ({}, {"questions": {}}, '"questions"'),
        ({}, {"questions": {"q": {"type": "rank"}}}, '"questions.q".*choice'),
        ({}, {"questions": {"q": {"type": "score", "criteria": []}}}, "questions.q.*criteria"),
        ({}, {"questions": {"q": SPAM | {"options": []}}}, "options.* is not a supported field"),
        ({}, {"questions": {"tone": TONE, "tone_p_calm": TONE}}, "column 'tone_p_calm'"),
        ({}, {"assets": {"a": {"data_base64": ""}}}, "takes no images"),
        ({}, {"add_special_tokens": True}, '"add_special_tokens"'),
        ({}, {"state": 7}, '"state"'),
        ({}, {"state": {"a": "\ud83d"}}, "surrogate"),
        ({"max_length": 40}, {"truncate": "left"}, "a question alone"),
        ({"max_length": 40}, {"truncate": "left", "state": ["a"]}, "give it as a text"),
        ({"template": None}, {}, "--chat-template"),
        ({"encoder_decoder": True}, {}, "encoder-decoder"),
        ({"decision": {"adapter": "lora"}}, {}, "`adapter`"),
        ({"decision": {"noul_options": ["yes"]}}, {}, "decision.json that cannot be used"),
        ({"decision": {"temperature": {"choice": 0}}}, {}, "`temperature`"),
        ({"decision": {"chat_template": "{{ questions }}"}}, {"questions": many(2) | {"t": TONE}}, "mark"),
    ],
)
def test_what_cannot_be_decided_is_refused_with_its_cause(facts, body, said):
    with pytest.raises(RequestError, match=said):
        Desk(**facts).prepare(ROUTE, **{"state": "A river", "questions": {"tone": TONE}} | body)


def test_a_model_with_a_head_for_decisions_still_chats_but_does_not_decide_without_it(tmp_path):
    folder = edited(tmp_path, tiny_model())
    (folder / "judge_config.json").write_text("{}")
    answer = answering(folder)
    assert answer("/v1/completions", prompt="A", max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(RequestError, match=r"judge_config\.json"):
        answer(ROUTE, state="A river", questions={"tone": TONE})


@pytest.mark.parametrize(
    ("names", "problem"),
    [("abc", None), ("abc", "multi_label_classification"), (["toxic"], None), (["LABEL_0", "LABEL_1"], None)],
)
def test_a_classifiers_probabilities_are_the_pipelines(names, problem):
    labels = {"id2label": dict(enumerate(names)), "num_labels": len(names), "problem_type": problem}
    folder = tiny_model("bert", "reward", **labels)
    (item,) = answering(folder)("/v1/rewards", input="The river").body["data"]
    expected = transformers.pipeline("text-classification", str(folder), device="cpu")(
        "The river", top_k=None
    )
    assert item["label"] == expected[0]["label"]
    assert item["probabilities"] == pytest.approx(
        {each["label"]: each["score"] for each in expected}, abs=1e-4
    )


@pytest.mark.parametrize("config", [{}, {"num_labels": 3, "problem_type": "regression"}])
def test_a_reward_or_a_regression_has_no_label(config):
    (item,) = answering(tiny_model("bert", "reward", **config))("/v1/rewards", input="The river").body["data"]
    assert item.keys() == {"index", "score", "logits"}


def test_an_older_transformers_is_named_as_the_cause(monkeypatch):
    desk = Desk()
    monkeypatch.setitem(sys.modules, "transformers.decision.template_utils", None)
    with pytest.raises(RequestError, match="upgrade transformers"):
        desk.prepare(ROUTE, state="A river", questions={"tone": TONE})
