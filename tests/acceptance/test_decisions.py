"""Decisions and labels from published checkpoints, through the service, against transformers' pipelines."""

import json
import re

import batchyard
import httpx2
import pandas as pd
import pytest
import transformers
import yaml
from support.answers import SMOL, user
from support.commands import BATCHYARD, EXAMPLES, ROOT, execute, output_of, running

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUESTIONS = json.loads((EXAMPLES / "review.questions.json").read_text())
REVIEWS = pd.read_csv(EXAMPLES / "reviews.csv")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    flags = [f"chat={SMOL}", f"sentiment={SST2}", "--port", 0, "--device", "cpu", "--dtype", "float32"]
    with running(tmp_path_factory.mktemp("serve"), *BATCHYARD, "serve", *flags) as serve:
        yield serve.wait_for_line(r"Ready. Dashboard: (\S+)")[1]


def post(url, route, body):
    return (
        httpx2.post(url.rstrip("/") + route, json=body, timeout=300, trust_env=False)
        .raise_for_status()
        .json()
    )


@pytest.fixture(scope="module")
def decide():
    return transformers.pipeline("decision", SMOL, dtype="float32", device="cpu")


def in_the_manual(route):
    return json.loads(
        re.search(f"{route} -d '(.*?)'", (ROOT / "docs/decisions.md").read_text(), re.DOTALL)[1]
    )


def test_the_manuals_request_gets_the_pipelines_answers(url, decide):
    body = in_the_manual("/v1/systemone")
    reply, expected = post(url, "/v1/systemone", body), decide(body)
    assert reply.keys() == {"model", "answers", "usage"}
    assert reply["answers"] == {
        name: {key: pytest.approx(value, abs=1e-4) for key, value in answer.items()}
        for name, answer in expected.items()
    }


def test_the_example_gives_the_pipelines_probabilities_as_columns(url, decide, tmp_path):
    output_of(execute(tmp_path, EXAMPLES / "decisions.sh", "chat", BATCHYARD_URL=url))
    rows = pd.read_parquet(tmp_path / "decisions.parquet").to_dict("records")
    assert len(rows) == len(REVIEWS)
    for row in rows:
        state = f"A review of a {row['product']}: {row['text']}"
        for name, answer in decide({"state": state, "questions": QUESTIONS}).items():
            assert row[name] == pytest.approx(answer[answer["type"]], abs=2e-4 if name == "urgency" else 1e-4)
            for option, probability in answer.get("probabilities", {}).items():
                assert row[f"{name}_p_{option}"] == pytest.approx(probability, abs=1e-4)


def test_the_example_of_two_prompts_has_the_judge_choose_as_the_pipeline_does(url, decide, tmp_path):
    output_of(execute(tmp_path, EXAMPLES / "compare_prompts.sh", BATCHYARD_URL=url))
    rows = pd.read_csv(tmp_path / "compared.csv").to_dict("records")
    judge = yaml.safe_load((EXAMPLES / "compare_prompts.yaml").read_text())[-1]
    assert [row["index"] for row in rows] == list(range(6))
    assert any(row["plain"] != row["patient"] for row in rows)
    for row in rows:
        expected = decide({"state": judge["state"].format(**row), "questions": judge["questions"]})["better"]
        assert row["better"] == expected["choice"]
        assert row["better_p_patient"] == pytest.approx(expected["probabilities"]["patient"], abs=1e-4)


def test_labels_on_a_frame_share_nothing_but_their_names_with_its_columns(url, decide):
    client, frame = batchyard.Client(url), REVIEWS[["text"]].assign(label=7, score=1)
    found = client.run(frame, model="chat", labels="good,bad", progress=False)
    assert list(found) == ["text", "label", "score", "error", "output.label", "p_good", "p_bad"]
    choice = {"q": {"type": "choice", "criteria": {"good": None, "bad": None}}}
    expected = [decide({"state": text, "questions": choice})["q"] for text in frame["text"]]
    assert list(found["p_bad"]) == pytest.approx(
        [each["probabilities"]["bad"] for each in expected], abs=1e-4
    )
    found = client.run(frame, model="chat", questions={"score": QUESTIONS["refund"]}, progress=False)
    assert list(found) == ["text", "label", "score", "error", "output.score"]


def test_a_classifier_gives_the_pipelines_labels_with_no_option(url):
    found = batchyard.Client(url).run(REVIEWS[["text"]], model="sentiment", progress=False)
    assert list(found) == ["text", "error", "score", "logits", "label", "p_NEGATIVE", "p_POSITIVE"]
    classify = transformers.pipeline("text-classification", SST2, device="cpu")
    for row, expected in zip(
        found.to_dict("records"), classify(list(found["text"]), top_k=None), strict=True
    ):
        assert row["label"] == expected[0]["label"]
        for each in expected:
            assert row[f"p_{each['label']}"] == pytest.approx(each["score"], abs=1e-4)
    assert set(found["label"]) == {"NEGATIVE", "POSITIVE"}


def test_a_generated_answer_is_held_to_a_choice_or_a_pattern(url):
    def answers(**guide):
        reply = post(
            url, "/v1/chat/completions", {"model": "chat", "messages": user("A river?"), "n": 3} | guide
        )
        return [choice["message"]["content"] for choice in reply["choices"]]

    assert set(answers(guided_choice=["Oder", "Ob", "Obra"])) <= {"Oder", "Ob", "Obra"}
    assert all(re.fullmatch(r"\d{3} km", text) for text in answers(structured_outputs={"regex": r"\d{3} km"}))
    body = in_the_manual("/v1/chat/completions")
    (choice,) = post(url, "/v1/chat/completions", body)["choices"]
    assert re.fullmatch(body["guided_regex"], choice["message"]["content"])
