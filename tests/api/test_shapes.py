"""An export's shapes and options, each checked against the job's own result lines."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batchyard.store import outputs
from support import yard
from support.local_api import envelope, jsonl, refusal
from support.stand_in import tokenizer_files

ROWS = [{"id": 7, "prompt": "One"}, {"id": 8, "prompt": None}, {"id": 9, "prompt": "Three"}]
PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]


@pytest.fixture
def settings(embedded):
    return embedded


def lines(api, job, **query):
    return [json.loads(line) for line in api.export(job, **query).splitlines()]


def table(api, job, **query):
    return pq.read_table(io.BytesIO(api.export(job, format="parquet", **query)))


def header(api, job, **query):
    return next(csv.reader(io.StringIO(api.export(job, format="csv", **query).decode())))


def texts(body):
    return [choice["message"]["content"] for choice in body["choices"]]


def test_columns_are_one_line_for_each_row_in_every_format(api):
    job = api.ran(inputs=ROWS)
    first, failed, third = api.bodies(job)
    expected = [
        ROWS[0] | {"index": 0, "error": None, "output": texts(first)[0], "finish_reason": "stop"},
        ROWS[1] | {"index": 1, "error": failed["error"]["message"], "output": None, "finish_reason": None},
        ROWS[2] | {"index": 2, "error": None, "output": texts(third)[0], "finish_reason": "stop"},
    ]
    assert lines(api, job, shape="columns") == table(api, job, shape="columns").to_pylist() == expected
    assert header(api, job, shape="columns") == list(expected[0])
    assert header(api, job) == [*ROWS[0], "index", "custom_id", "choice", "error", "output", "finish_reason"]


def test_one_row_with_several_answers_makes_every_rows_a_list(api):
    job = api.ran(inputs=[envelope("a"), envelope("b", n=3, logprobs=True), envelope("c", n=0)])
    found = table(api, job, shape="columns")
    assert found["custom_id"].to_pylist() == ["a", "b", "c"]
    assert found["output"].to_pylist() == [*map(texts, api.bodies(job)[:2]), None]
    assert found.to_pylist() == lines(api, job, shape="columns")


def test_types_do_not_hang_on_a_row_having_succeeded(api):
    job = api.ran(inputs=[{"prompt": None}], params={"n": 2})
    assert table(api, job, shape="columns").schema.field("output").type == pa.list_(pa.string())


def test_a_pair_has_two_scores_and_other_answers_a_list(api):
    job = api.ran(model="judge", inputs=[PAIR | {"chosen_score": 5}])
    scores = [item["score"] for item in api.bodies(job)[0]["data"]]
    [line] = table(api, job, shape="columns").to_pylist()
    assert [line["chosen_score"], line["output.chosen_score"], line["rejected_score"]] == [5, *scores]
    assert header(api, job, shape="columns", output_column="reward")[-2:] == [
        "chosen_reward",
        "rejected_reward",
    ]
    job = api.ran(model="judge", inputs=[{"prompt": "Q", "responses": ["good", "bad"]}])
    assert lines(api, job, shape="columns")[0]["score"] == scores


def test_a_ranking_keeps_its_documents_places(api):
    row = {"query": "Q", "documents": ["a", "b", "c", "d"]}
    job = api.ran(model="judge", endpoint="/v1/rerank", inputs=[row], params={"top_n": 2})
    scores = lines(api, job, shape="columns")[0]["score"]
    expected = {item["index"]: item["relevance_score"] for item in api.bodies(job)[0]["results"]}
    assert {place: score for place, score in enumerate(scores) if score is not None} == expected


@pytest.mark.parametrize("text", ["a", ["a", "b"]])
def test_vectors_are_the_same_in_every_format(api, text):
    job = api.ran(model="embed", inputs=[{"text": text}], output_column="vector", shape="columns")
    vectors = [each["embedding"] for each in lines(api, job, shape="results")[0]["response"]["body"]["data"]]
    [cells] = csv.DictReader(io.StringIO(api.export(job, format="csv").decode()))
    found = [lines(api, job)[0]["vector"], table(api, job)["vector"][0].as_py(), json.loads(cells["vector"])]
    assert found == [vectors[0] if text == "a" else vectors] * 3


def test_the_query_overrides_the_jobs_options(api):
    job = api.ran(inputs=ROWS, shape="columns", output_column="answer", keep=["id"])
    assert (job["shape"], job["output_column"], job["keep"]) == ("columns", "answer", ["id"])
    assert list(lines(api, job)[0]) == ["id", "index", "error", "answer", "finish_reason"]
    assert header(api, job, keep="", output_column="a") == ["index", "error", "a", "finish_reason"]
    assert header(api, job, keep="prompt,id")[:3] == ["id", "prompt", "index"]
    assert "response" in lines(api, job, shape="results")[0]


def test_a_column_with_a_comma_in_its_name_can_be_kept(api):
    job = api.ran(inputs=[{"prompt": "Q", "a,b": 1, "a": 2, "b": 3}])
    assert list(lines(api, job, keep=["a,b", "b"])[0])[:3] == ["a,b", "b", "index"]


@pytest.mark.parametrize(
    ("query", "param"),
    [
        ({"keep": "idd"}, "keep"),
        ({"output_column": "error"}, "output_column"),
        ({"shape": "wide"}, "shape"),
        ({"shape": "results", "keep": "id"}, "keep"),
    ],
)
def test_an_option_that_cannot_apply_is_refused_by_name(api, query, param):
    job = api.ran(inputs=ROWS)
    assert refusal(api.get(f"/v1/jobs/{job['id']}/export", params=query))["param"] == param


def test_a_job_is_refused_an_output_that_it_cannot_give(api):
    assert refusal(api.submit(model="embed", shape="messages"))["param"] == "shape"
    assert refusal(api.submit(output_column="index"))["param"] == "output_column"


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_one_jobs_output_feeds_the_next(api, format):
    file = api.upload(jsonl([{"custom_id": "a", "prompt": "Q"}]))
    for source, target in [("prompt", "answer"), ("answer", "critique"), ("critique", "final")]:
        job = api.ran(input_file_id=file, template=f"{{{source}}}", shape="columns", output_column=target)
        file = api.upload(api.export(job, format=format), f"rows.{format}")
    ours = ["index", "error", "final", "finish_reason"]
    assert header(api, job) == ["custom_id", "prompt", "answer", "critique", *ours]


def test_no_column_of_the_users_is_lost_to_a_name_of_ours(api):
    row = {"index": "i", "error": "e", "output": "o", "input.output": "p", "prompt": "Q"}
    [line] = lines(api, api.ran(inputs=[row]), shape="columns")
    names = ["input.index", "input.error", "input.output_2", "input.output", "prompt"]
    assert list(line.items())[:5] == list(zip(names, row.values(), strict=True))


@pytest.mark.parametrize("shape", ["columns", "messages"])
def test_an_export_reads_its_results_once(api, monkeypatch, shape):
    job, passes, read = api.ran(inputs=ROWS, params={"n": 2}), [], outputs.in_input_order
    monkeypatch.setattr(outputs, "in_input_order", lambda *args: passes.append(1) or read(*args))
    table(api, job, shape=shape)
    assert len(passes) == 1


@pytest.mark.parametrize("endpoint", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_messages_are_each_answered_conversation_and_nothing_else(api, endpoint):
    job = api.ran(inputs=ROWS, endpoint=endpoint)
    expected = [
        {
            "messages": [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row["output"]},
            ]
        }
        for row in lines(api, job, shape="columns")
        if not row["error"]
    ]
    assert len(expected) == 2
    assert lines(api, job, shape="messages") == table(api, job, shape="messages").to_pylist() == expected
    assert [line["id"] for line in lines(api, job, shape="messages", keep="id")] == [7, 9]


def test_messages_keep_a_rows_tools_and_earlier_calls(api, monkeypatch):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    turns = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "At noon."},
    ]
    template = b"{{ tools | tojson }}{% for message in messages %}{{ message | tojson }}{% endfor %}"
    monkeypatch.setattr(
        yard, "tokenizer_files", lambda: tokenizer_files() | {"chat_template.jinja": template}
    )
    monkeypatch.setattr(yard, "_stand_in", yard._stand_in.__wrapped__)
    job = api.ran(inputs=[{"messages": turns, "tools": TOOLS, "tool_choice": "none"}, {"prompt": "Hi"}])
    first, second = lines(api, job, shape="messages")
    assert (first["messages"][:-1], first["tools"], list(second)) == (turns, TOOLS, ["messages"])
    [first, second] = table(api, job, shape="messages").to_pylist()
    assert first["messages"][1]["tool_calls"] == [call]
    assert (json.loads(first["tools"]), second["tools"]) == (TOOLS, None)


def test_several_answers_are_a_conversation_each_but_best_of_n_gives_the_best(api):
    job = api.ran(params={"n": 3}, system="Be brief.")
    found = [line["messages"] for line in lines(api, job, shape="messages")]
    assert [[turn["content"] for turn in turns] for turns in found] == [
        ["Be brief.", "Hello", text] for text in texts(api.bodies(job)[0])
    ]
    job = api.ran(kind="best_of_n", params={"n": 3, "reward_model": "judge"})
    best = max(api.bodies(job)[0]["choices"], key=lambda choice: choice["score"])
    [line] = lines(api, job, shape="messages")
    assert line["messages"][-1]["content"] == best["message"]["content"]
