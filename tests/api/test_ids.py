"""`id_column`, and the memos that rest on it."""

import gzip
import json
import random

import pandas as pd
import pytest
from batchyard.coordinator import first_pass
from batchyard.store import models, plans, tables
from batchyard.store.attempts import Attempt
from sqlalchemy import func, select
from support.local_api import jsonl, local_api, refusal
from support.stand_in import StandIn, tokenizer_files

SEEDED = {"id_column": "key", "params": {"seed": 5, "temperature": 1}}


@pytest.fixture
def on_sqlite(embedded):
    with local_api(embedded) as api:
        yield api


def rows_of(keys):
    return [{"key": key, "prompt": "Hello"} for key in keys]


def answers(api, job):
    assert job["status"] == "completed", job["errors"]
    lines = map(json.loads, api.export(job, shape="columns").splitlines())
    return {str(line["key"]).removesuffix(".0"): line["output"] for line in lines}


def upload_all(api, *shards):
    return [api.upload(jsonl(rows), f"{number}.jsonl") for number, rows in enumerate(shards)]


def memo_of(api, job):
    return api.upload(api.get(f"/v1/jobs/{job['id']}/memo").raise_for_status().content, "memo")


def test_inserting_a_row_changes_no_other_answer(api):
    before = answers(api, api.ran(inputs=rows_of("abc"), **SEEDED))
    after = answers(api, api.ran(input_file_ids=upload_all(api, rows_of("zc"), rows_of("ab")), **SEEDED))
    assert len(set(after.values())) == 4
    assert after == before | {"z": after["z"]}


def test_a_number_is_one_id_in_every_format(api):
    frame = pd.DataFrame(rows_of([7, 8]))
    files = {
        "rows.csv": frame.to_csv(index=False).encode(),
        "rows.parquet": frame.to_parquet(),
        "floats.parquet": frame.astype({"key": "float32"}).to_parquet(),
        "texts.jsonl": jsonl(rows_of("78")),
    }
    expected = answers(api, api.ran(inputs=rows_of([7, 8]), **SEEDED))
    for name, content in files.items():
        assert answers(api, api.ran(input_file_id=api.upload(content, name), **SEEDED)) == expected, name


def test_a_repeated_id_names_both_rows_and_no_row_runs(api):
    job = api.ran(input_file_ids=upload_all(api, rows_of([1, 7]), rows_of("a"), rows_of("bc7")), **SEEDED)
    [error] = job["errors"]["data"]
    assert (job["status"], error["code"], job["usage"]["total_tokens"]) == ("failed", "duplicate_id", 0)
    assert error["message"].startswith("line 2 of 0.jsonl and line 3 of 2.jsonl both have '7' in 'key'")
    assert "line 1 and line 3 both" in refusal(api.submit(inputs=rows_of("aba"), **SEEDED))["message"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "Hi"}', "'key' is missing; the row has 'prompt'"),
        (b'{"key": null}', "is empty"),
        (b'{"key": NaN}', "is empty"),
        (b'{"key": " "}', "is empty"),
        (b'{"key": true}', "neither a text nor a number"),
        (b'{"key": [1]}', "neither a text nor a number"),
        (b'{"key": 1, ', "its id cannot be read"),
    ],
)
def test_a_row_without_an_id_refuses_the_input(on_sqlite, line, problem):
    job = on_sqlite.ran(input_file_id=on_sqlite.upload(jsonl(rows_of("a")) + line), **SEEDED)
    [error] = job["errors"]["data"]
    assert (job["status"], error["code"]) == ("failed", "invalid_id")
    assert error["message"].startswith("line 2: ") and problem in error["message"]


def test_no_other_file_is_planned_before_the_first_pass_ends(api):
    api.submit(input_file_ids=upload_all(api, rows_of("a"), rows_of("b")), **SEEDED)
    claim = plans.claim(api.database, 60)
    assert plans.claim(api.database, 60) is None
    first_pass.first_pass(api.settings, api.database, claim, Attempt(claim.source))
    assert plans.claim(api.database, 60).source.start == 1


def test_a_job_cancelled_in_its_first_pass_is_retried_whole(api, monkeypatch):
    monkeypatch.setattr(first_pass, "PAGE_ROWS", 2)
    job = api.submit(input_file_ids=upload_all(api, rows_of("abc"), rows_of("d")), **SEEDED).json()
    api.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
    assert api.planned(job["id"])["status"] == "cancelled"
    retried = api.finished(api.post(f"/v1/jobs/{job['id']}/retry").raise_for_status().json()["id"])
    assert answers(api, retried) == answers(api, api.ran(inputs=rows_of("abcd"), **SEEDED))


@pytest.mark.parametrize(
    "options",
    [
        {"params": {"temperature": 1, "n": 2, "logprobs": True}},
        {"model": "embed"},
        {"model": "judge", "input_column": "prompt", "response_columns": []},
        {"kind": "best_of_n", "params": {"n": 3, "reward_model": "judge"}},
    ],
    ids=lambda options: options.get("kind") or options.get("model", "chat"),
)
def test_a_job_with_a_memo_equals_a_fresh_one_and_runs_only_what_changed(api, options, monkeypatch):
    monkeypatch.setattr(first_pass, "PAGE_ROWS", 4)
    draw, options = random.Random(0), {"id_column": "key", **options}
    rows = [{"key": key, "prompt": f"row {key}", "note": 0} for key in range(12)]
    job = api.ran(input_file_id=api.upload(jsonl(rows)), **options)
    seed = job["seed"]
    for turn in range(1, 3):
        rows = [row | {"note": turn} for row in draw.sample(rows, len(rows) - 2)]
        rows[3]["prompt"] += " changed"
        rows.insert(draw.randrange(len(rows)), {"key": f"new {turn}", "prompt": "Hello", "note": turn})
        files = upload_all(api, rows[:5], rows[5:])
        job = api.ran(input_file_ids=files, memo_file_id=memo_of(api, job), **options)
        seeded = {"params": options["params"] | {"seed": seed}} if "params" in options else {}
        fresh = api.ran(input_file_ids=files, **options | seeded)
        assert (job["seed"], job["reused"], fresh["request_counts"]["failed"]) == (seed, len(rows) - 2, 0)
        assert 0 < job["usage"]["total_tokens"] < fresh["usage"]["total_tokens"] / 3
        for query in ({"format": "csv"}, {"format": "parquet"}, {"shape": "columns", "keep": ""}):
            assert api.export(job, **query) == api.export(fresh, **query)
    with api.database.read() as connection:
        assert connection.scalar(select(func.count()).select_from(tables.records)) == 0


def test_a_failed_row_is_not_in_the_memo(api):
    file = api.upload(jsonl([*rows_of("a"), {"key": "b", "prompt": "x" * 5000}]))
    job = api.ran(
        input_file_id=file, memo_file_id=memo_of(api, api.ran(input_file_id=file, **SEEDED)), **SEEDED
    )
    assert (job["reused"], job["request_counts"]["failed"]) == (1, 1)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": "embed", "params": {}}, '`model` "chat", and now it is "embed"'),
        ({"params": {"temperature": 0.5}}, "`temperature` 1, and now it is 0.5"),
        ({"params": {}}, "`temperature` 1, and now it is unset"),
        ({"params": {"temperature": 1, "seed": 6}}, "`seed` 5, and now it is 6"),
        ({"system": "Be brief."}, '`system` unset, and now it is "Be brief."'),
        ({"id_column": "prompt"}, '`id_column` "key"'),
        ({"endpoint": "/v1/completions"}, "`endpoint`"),
    ],
)
def test_a_memo_is_refused_with_the_option_that_differs(on_sqlite, change, named):
    file = on_sqlite.upload(jsonl(rows_of("a")))
    memo = memo_of(on_sqlite, on_sqlite.ran(input_file_id=file, **SEEDED))
    assert (
        named
        in refusal(on_sqlite.submit(input_file_id=file, memo_file_id=memo, **SEEDED | change))["message"]
    )


def test_a_memo_is_refused_once_its_name_stands_for_another_model(api):
    file = api.upload(jsonl(rows_of("a")))
    memo = memo_of(api, api.ran(input_file_id=file, **SEEDED))
    models.register(api.database, "chat", StandIn(dtype="bfloat16").info, tokenizer_files())
    message = refusal(api.submit(input_file_id=file, memo_file_id=memo, **SEEDED))["message"]
    assert 'the dtype of chat was "float32", and now it is "bfloat16"' in message


def test_a_damaged_memo_is_refused(api):
    file = api.upload(jsonl(rows_of(range(50))))
    whole = api.get(f"/v1/jobs/{api.ran(input_file_id=file, **SEEDED)['id']}/memo").content
    assert len(gzip.decompress(whole).splitlines()) == 51
    for memo in (file, api.upload(whole[:-20], "memo")):
        assert refusal(api.submit(input_file_id=file, memo_file_id=memo, **SEEDED))["code"] == "invalid_memo"
