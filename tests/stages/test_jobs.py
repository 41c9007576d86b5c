"""A job of stages as a whole: its flow, its failures and retries, and its exports."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batchyard.client.trials import shown_rows
from batchyard.rows import records as stored
from batchyard.store import tables
from sqlalchemy import func, select
from support.local_api import jsonl, local_api, refusal
from support.staged import ROWS, SEED, counts, embed, generate, lines, ran, records, score, split

BEST = {"op": "best", "by": "r"}
MIXED = [{"q": "a", "level": 2}, {"q": "b", "level": "high"}, {"q": "c", "level": 0}]
LEVEL = {"op": "keep", "column": "level", "at_least": 1}


@pytest.fixture
def each_database(settings):
    with local_api(settings, shard_rows=4) as api:
        yield api


def retried(api, job, **changes):
    return api.finished(api.post(f"/v1/jobs/{job['id']}/retry", json=changes).raise_for_status().json()["id"])


def test_rows_reach_the_end_while_others_wait_for_the_first_stage(each_database):
    api = each_database
    job = api.submit(stages=[generate(), score(), BEST], inputs=ROWS).json()
    assert api.work("chat", room=4) and api.work("judge")
    job = api.planned(job["id"])
    assert (job["status"], job["request_counts"]["completed"]) == ("in_progress", 1)
    assert counts(job) == [(1, 4, 0, 0), (4, 4, 0, 0), (4, 1, 3, 0)]
    assert [stage["provenance"] and stage["provenance"]["model"] for stage in job["stages"]] == [
        "chat",
        "judge",
        None,
    ]
    assert api.finished(job["id"])["request_counts"]["completed"] == 3
    with api.database.read() as connection:
        assert connection.scalar(select(func.count()).select_from(tables.records)) == 0


def test_a_row_with_no_records_left_ends_at_once_and_has_no_line(api):
    job = ran(api, {"op": "keep", "column": "id", "equals": 1}, generate(1), score())
    assert [len(body["records"]) for body in api.bodies(job)] == [0, 1, 0]
    assert [stage["completed"] for stage in job["stages"]] == [3, 3, 3]
    assert [line["index"] for line in lines(api, job)] == [1]
    assert job["stages"][1]["usage"]["input_tokens"] == len("Question 1?\n")


def test_a_failed_row_names_its_stage_and_a_retry_starts_there(each_database):
    api = each_database
    job = ran(api, generate(), LEVEL, score(), inputs=MIXED)
    error = api.bodies(job)[1]["error"]
    assert (error["stage"], error["code"]) == (2, "wrong_type")
    assert error["message"].startswith("line 2: stage 2 (keep): ")
    assert counts(job) == [(3, 12, 0, 0), (12, 4, 4, 1), (4, 4, 0, 0)]
    again = retried(api, job)
    assert counts(again) == [(0, 0, 0, 0), (4, 0, 0, 1), (0, 0, 0, 0)]

    stages = [generate(), {"op": "keep", "column": "level", "one_of": [2, "high"]}, score()]
    mended = retried(api, again, stages=stages)
    assert counts(mended) == [(0, 0, 0, 0), (4, 4, 0, 0), (4, 4, 0, 0)]
    assert lines(api, job, merged=True) == lines(api, ran(api, *stages, inputs=MIXED))
    reply = api.post(f"/v1/jobs/{job['id']}/retry", json={"stages": stages[:2]})
    assert "must add the same columns" in refusal(reply)["message"]


def test_a_retry_may_leave_out_the_last_stage(api):
    job = ran(api, generate(), LEVEL, inputs=MIXED)
    assert (
        api.bodies(retried(api, job, stages=[generate()]))
        == api.bodies(ran(api, generate(), inputs=MIXED))[1:2]
    )


def test_a_retrys_params_rerun_only_the_stages_that_they_change(api):
    job = ran(api, split(tokens=4000), generate(1, template="{chunk}{chunk}"), inputs=[{"q": "x" * 3000}])
    assert api.bodies(job)[0]["error"]["stage"] == 2
    again = retried(api, job, params={"truncate": "left", "max_tokens": 9})
    assert counts(again) == [(0, 0, 0, 0), (1, 1, 0, 0)]
    assert lines(api, job, merged=True)[0]["a_truncated_tokens"] == 6001 - (4096 - 9)


def test_the_jobs_params_go_to_each_stage_that_takes_them_and_lacks_them(api):
    stages = generate(1), generate(output="b", params={"max_completion_tokens": 5}), embed(template="{b}")
    [[record]] = records(api, *stages, inputs=ROWS[:1], params={"max_tokens": 3, "dimensions": 2})
    assert [len(record[name]) for name in "abv"] == [3, 5, 2]


def test_flat_exports_have_a_typed_line_for_each_record_and_one_for_a_failed_row(api):
    rows = [{"q": "123456", "v": "mine"}, {"v": "no text"}]
    job = ran(api, split(), embed(), inputs=rows)
    table = pq.read_table(io.BytesIO(api.export(job, format="parquet")))
    assert table.column_names == ["q", "input.v", "index", "error", "chunk", "chunk_start", "chunk_end", "v"]
    assert (table["v"].type.value_type, table["chunk_end"].type) == (pa.float32(), pa.int64())
    assert table.to_pylist() == lines(api, job)
    assert [(line["index"], line["chunk"], bool(line["error"])) for line in table.to_pylist()] == [
        (0, "1234", False),
        (0, "56", False),
        (1, None, True),
    ]
    whole = [{name: line[name] for name in line.keys() - {"index", "error"}} for line in lines(api, job)[:2]]
    assert api.bodies(job)[0] == {"records": whole}
    text = api.export(job, format="csv", keep="q", output_column="vector").decode()
    assert [json.loads(line["vector"]) for line in [*csv.DictReader(io.StringIO(text))][:2]] == [
        record["v"] for record in whole
    ]
    output = api.get(f"/v1/files/{job['output_file_id']}/content").content
    assert len(output) == api.get(f"/v1/files/{job['output_file_id']}").json()["bytes"]


def test_a_long_row_is_not_repeated_in_a_result_without_limit(api, monkeypatch):
    monkeypatch.setattr(stored, "MAX_REPEATED_BYTES", 100)
    short, long = records(api, split(), inputs=[{"q": "x" * 8}, {"q": "x" * 40}])
    assert ("q" in short[0], "q" in long[0], len(long)) == (True, False, 10)


def test_a_trial_shows_every_stages_records(api):
    job = ran(api, generate(), score(), BEST, limit=2)
    results = api.get(f"/v1/jobs/{job['id']}/results", params={"include_input": True}).json()["data"]
    body, [scored, *_] = results[0]["response"]["body"], records(api, generate(), score())
    assert [(stage["op"], len(stage["records"])) for stage in body["stages"]] == [
        ("generate", 4),
        ("score", 4),
        ("best", 1),
    ]
    assert [ROWS[0] | record for record in body["stages"][1]["records"]] == scored
    shown = list(shown_rows(results))
    assert shown[:3] == ["Row 0: q: Question 0?", "Stage 1 (generate): 4 records", f"-> a: {scored[0]['a']}"]
    assert job["estimate"]["input_tokens"] == job["usage"]["input_tokens"] * 3 // 2


def test_an_update_runs_only_the_rows_whose_read_columns_changed(api):
    def run(rows, *stages, **options):
        return ran(api, *stages, input_file_id=api.upload(jsonl(rows)), id_column="id", **options)

    stages = generate(), score(), BEST
    memo = api.upload(api.get(f"/v1/jobs/{run(ROWS, *stages)['id']}/memo").content, "memo")
    rows = [ROWS[2] | {"note": "new"}, ROWS[0] | {"q": "Other"}, ROWS[1]]
    job = run(rows, *stages, memo_file_id=memo)
    assert (job["reused"], lines(api, job)) == (2, lines(api, run(rows, *stages)))
    request = {
        "input_file_id": api.upload(jsonl(rows)),
        "id_column": "id",
        "memo_file_id": memo,
        "params": SEED,
    }
    assert refusal(api.submit(stages=[generate(2), score(), BEST], **request))["code"] == "memo_differs"
