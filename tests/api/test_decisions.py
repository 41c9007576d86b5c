"""A job's `questions` and `labels`, on the stand-in. Its tokens are bytes, so it cannot say Yes or No."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.local_api import envelope, jsonl, refusal

ROUTE = "/v1/systemone"
TONE = {"type": "choice", "instructions": "Which tone?", "criteria": {"rude": "Shouts", "calm": None}}
QUESTIONS = {"tone": TONE, "index": {"type": "score", "criteria": ["Low", "High"]}}
ROWS = [{"text": "Hello", "label": 1}, {"text": None, "label": 2}, {"text": "Go away", "label": 3}]


@pytest.fixture
def settings(embedded):
    return embedded


def table(api, job, **query):
    return pq.read_table(io.BytesIO(api.export(job, format="parquet", **query)))


def states(api, job):
    page = api.get(f"/v1/jobs/{job['id']}/results", params={"include_input": True}).json()["data"]
    return [result["input"]["state"] for result in sorted(page, key=lambda result: result["index"])]


def test_each_question_has_typed_columns_with_its_probabilities_in_every_format(api):
    job = api.ran(inputs=ROWS, questions=QUESTIONS)
    assert (job["endpoint"], job["params"]) == (ROUTE, {"questions": QUESTIONS})
    found, bodies = table(api, job, shape="columns"), api.bodies(job)
    numbers = ["tone_p_rude", "tone_p_calm", "output.index", "index_p_0", "index_p_1"]
    assert found.column_names == ["text", "label", "index", "error", "tone", *numbers]
    assert found.schema.types[4:] == [pa.string(), *[pa.float64()] * 5]
    rows = found.to_pylist()
    for row, body in zip(rows[::2], bodies[::2], strict=True):
        tone, level = body["answers"].values()
        shares = [*tone["probabilities"].values(), level["score"], *level["probabilities"].values()]
        assert [row[name] for name in ("tone", *numbers)] == [tone["choice"], *shares]
    assert (rows[1]["tone"], "'text' is null" in rows[1]["error"]) == (None, True)
    assert [*map(json.loads, api.export(job, shape="columns").splitlines())] == rows
    lines = csv.DictReader(io.StringIO(api.export(job, format="csv").decode()))
    assert [line["tone_p_calm"] for line in lines] == [str(row["tone_p_calm"] or "") for row in rows]
    assert (
        table(api, api.ran(inputs=ROWS[1:2], questions=QUESTIONS), shape="columns").schema.types[2:]
        == (found.schema.types[2:])
    )


def test_labels_are_one_choice_and_leave_the_users_column_its_name(api):
    job = api.ran(inputs=ROWS, labels=["yes", "no"])
    found = table(api, job)
    assert found.column_names[-4:] == ["error", "output.label", "p_yes", "p_no"]
    assert (found["label"].to_pylist(), job["labels"]) == ([1, 2, 3], ["yes", "no"])
    assert table(api, job, output_column="mood").column_names[-3:] == ["mood", "p_yes", "p_no"]
    choice = {"q": {"type": "choice", "criteria": {"yes": None, "no": None}}}
    assert table(api, api.ran(inputs=ROWS, params={"questions": choice}))["q_p_no"] == found["p_no"]


@pytest.mark.parametrize(
    ("row", "options", "state"),
    [
        ({"state": {"a": 1}}, {}, {"a": 1}),
        ({"state": "Ohio", "text": "Hello"}, {}, "Hello"),
        ({"state": "Ohio", "text": "Hello"}, {"template": "{text}, {state}"}, "Hello, Ohio"),
        ({"order": {"id": 7}, "questions": "other"}, {"input_column": "order"}, {"id": 7}),
    ],
)
def test_the_state_is_the_rows_input(api, row, options, state):
    job = api.ran(inputs=[row], labels=["a", "b"], **options)
    assert (states(api, job), job["request_counts"]["completed"]) == ([state], 1)


def test_rows_and_envelopes_may_bring_their_own_questions(api):
    asks = [{"state": "Hello", "questions": {name: TONE}} for name in ("first", "second")]
    envelopes = [
        {"custom_id": str(at), "url": ROUTE, "body": {"model": "chat", **each}}
        for at, each in enumerate(asks)
    ]
    request = {"input_file_id": api.upload(jsonl(envelopes)), "endpoint": ROUTE, "completion_window": "24h"}
    jobs = [
        api.ran(inputs=[asks[0], asks[1] | {"questions": json.dumps(asks[1]["questions"])}], endpoint=ROUTE),
        api.finished(api.post("/v1/batches", json=request).raise_for_status().json()["id"]),
        api.ran(inputs=[*envelopes, envelope("chat")]),
    ]
    for job in jobs:
        first, second = table(api, job).to_pylist()[:2]
        assert first["first_p_calm"] == second["second_p_calm"] > 0
        assert first["second"] is second["first"] is None
    assert len(api.export(jobs[-1], shape="messages").splitlines()) == 1


def test_a_dry_run_counts_every_questions_tokens(api):
    real, dry = (api.ran(inputs=ROWS, questions=QUESTIONS, dry_run=each) for each in (False, True))
    assert dry["usage"]["input_tokens"] == real["usage"]["input_tokens"] > 0


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"labels": ["a", "b"]}, "not both"),
        ({"questions": None, "labels": ["a", "a"]}, "labels"),
        ({"questions": {"q": {"type": "choice"}}}, "criteria"),
        ({"params": {"questions": QUESTIONS}}, "not both"),
        ({"questions": {"\ud83d": TONE}}, "surrogate"),
        ({"params": {"max_tokens": 1}}, "max_tokens"),
        ({"endpoint": "/v1/completions"}, "`endpoint`"),
        ({"model": "judge"}, "need a chat model"),
        ({"system": "Be fair."}, "`system`"),
        ({"schema": {"type": "object"}}, "`schema`"),
        ({"shape": "messages"}, "`shape`"),
        ({"output_column": "answer"}, "`output_column`"),
    ],
)
def test_what_does_not_go_with_questions_is_refused(api, options, said):
    assert said in refusal(api.submit(**{"questions": QUESTIONS} | options))["message"]
