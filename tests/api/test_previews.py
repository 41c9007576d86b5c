"""What the form is told of a job's first rows, against what the job then does."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batchyard.settings import Settings
from batchyard.store import keys
from support.local_api import envelope, jsonl, local_api, refusal
from support.staged import generate, score

ROWS = [{"id": str(number), "q": f"Où est {number}?"} for number in range(25)]
CSV = ("id,q\n" + "".join(f"{row['id']},{row['q']}\n" for row in ROWS)).encode()


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    with local_api(Settings(data_dir=tmp_path_factory.mktemp("previews"))) as api:
        yield api


def ask(api, path="jobs", headers=None, **request):
    return api.post(f"/v1/dashboard/{path}/preview", content=json.dumps(request), headers=headers)


def preview(api, path="jobs", **request):
    reply = ask(api, path, **request)
    assert reply.is_success, reply.text
    return reply.json()


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv.gz", gzip.compress(CSV)),
        ("a.jsonl", jsonl(ROWS)),
        ("a.parquet", parquet(ROWS)),
    ],
)
def test_a_file_of_any_format_shows_its_first_rows_with_no_model(lite, name, content):
    found = preview(lite, input_file_id=lite.upload(content, name))
    assert (found["columns"], found["has_more"]) == (["id", "q"], True)
    assert [row["columns"] for row in found["data"]] == ROWS[:20]


def test_each_row_has_the_request_or_the_error_that_its_job_gives_it(api):
    lines = jsonl([{"q": "Why?"}, {"p": 1}, envelope("a"), {"q": ""}]) + b"\n{broken\n"
    request = {
        "model": "chat",
        "input_file_id": api.upload(lines),
        "template": "Q:\n{q}",
        "system": "Be brief.",
    }
    found = preview(api, **request)
    assert not found["has_more"]
    assert api.get("/v1/jobs").json()["data"] == []

    job = api.ran(**request)
    results = api.get(f"/v1/jobs/{job['id']}/results", params={"include_input": True}).json()["data"]
    for row, result in zip(found["data"], sorted(results, key=lambda each: each["index"]), strict=True):
        if row["error"]:
            assert result["response"]["body"]["error"]["message"] == f"line {row['line']}: {row['error']}"
        else:
            assert (result["response"]["status_code"], result["input"]) == (200, row["input"])
    assert [row["line"] for row in found["data"] if row["error"]] == [2, 6]
    assert found["warnings"] == job["warnings"] != []


@pytest.mark.parametrize(
    "options",
    [
        {"model": "absent"},
        {"model": "chat", "params": {"temprature": 0}},
        {"model": "chat", "template": "{q"},
        {"model": "chat", "kind": "best_of_n", "params": {"n": 2, "reward_model": "embed"}},
        {"model": "chat", "stages": [generate()]},
        {"stages": [generate(), score(model="chat")]},
    ],
)
def test_it_refuses_what_the_job_would(lite, options):
    request = {"input_file_id": lite.upload(CSV, "a.csv"), **options}
    asked, submitted = ask(lite, **request), lite.submit(**request)
    assert refusal(asked, submitted.status_code) == submitted.json()["error"]


def test_stages_show_their_first_request_and_a_column_that_a_later_one_lacks(lite):
    file_id = lite.upload(jsonl(ROWS[:1]))
    [row] = preview(lite, inputs=ROWS[:1], stages=[generate(template="Q: {q}"), score()])["data"]
    assert row["input"]["messages"] == [{"role": "user", "content": "Q: Où est 0?"}]
    [row] = preview(lite, input_file_id=file_id, stages=[generate(), score(prompt="{question}")])["data"]
    assert row["error"].startswith("stage 2 (score): `prompt` names the column 'question'")


def test_a_file_that_cannot_be_read_is_refused_with_its_remedy_and_its_name(lite):
    titled, empty = lite.upload(b"Towns\nid,q\n1,Brest\n", "b.csv"), lite.upload(b"", "a.csv")
    message = refusal(ask(lite, input_file_ids=[empty, titled]))["message"]
    assert message.startswith("b.csv: line 2") and "`skip_lines` to 1" in message
    [row] = preview(lite, input_file_ids=[empty, titled], skip_lines=1)["data"]
    assert (row["line"], row["columns"]) == (3, {"id": "1", "q": "Brest"})
    assert refusal(ask(lite, input_file_id=empty))["code"] == "empty_file"


def test_large_and_odd_values_come_back_short_and_exact(lite):
    row = {"prompt": "a" * 600_000 + "end", "v": [0] * 1000, "id": 2**64 + 1, "\ud800": "\ud800\0"}
    found = preview(lite, input_file_id=lite.upload(jsonl([row] * 3)), model="chat")
    assert (len(found["data"]), found["has_more"]) == (2, True)
    assert len(json.dumps(found)) < 20_000
    assert found["data"][0]["input"]["messages"][0]["content"].endswith("aend")
    assert found["data"][0]["columns"]["id"] == 2**64 + 1


def test_a_retry_shows_only_the_rows_that_it_would_run(api):
    job = api.ran(inputs=[{"q": "Fine"}, {"p": "Other"}], template="{q}")
    path = f"jobs/{job['id']}/retry"
    assert [(row["line"], bool(row["error"])) for row in preview(api, path)["data"]] == [(2, True)]
    [row] = preview(api, path, template="P: {p}")["data"]
    assert row["input"]["messages"] == [{"role": "user", "content": "P: Other"}]
    assert refusal(ask(api, f"jobs/{api.ran()['id']}/retry"))["code"] == "nothing_to_retry"


def test_only_its_owner_sees_a_files_or_a_jobs_rows(embedded):
    with local_api(embedded) as api:
        file_id, job = api.upload(CSV, "a.csv"), api.ran(inputs=[{"p": 1}])
        other = {"Authorization": f"Bearer {keys.create(api.database, 'other')}"}
        refusal(ask(api, input_file_id=file_id), 401)
        refusal(ask(api, headers=other, input_file_id=file_id), 404)
        refusal(ask(api, f"jobs/{job['id']}/retry", headers=other), 404)
