"""Accepting and refusing jobs, and what can be seen of them before any worker has run."""

import json

import openai
import pytest
from batchyard.store import standbys
from support import listed
from support.local_api import envelope, jsonl, local_api, refusal

ODD = "nul \x00, half a pair \ud800, separator \u2028"
BATCH = {"endpoint": "/v1/chat/completions", "completion_window": "24h"}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    from batchyard.settings import Settings

    limits = {
        "max_file_bytes": 1000,
        "max_request_bytes": 5000,
        "max_inline_rows": 3,
        "max_rows": 4,
        "max_n": 2,
    }
    with local_api(Settings(data_dir=tmp_path_factory.mktemp("small"), max_line_bytes=100, **limits)) as api:
        yield api


@pytest.mark.parametrize(
    ("request_", "status_code", "cause"),
    [
        ({"model": "nobody"}, 404, "chat, embed, judge"),
        ({"kind": "embedding"}, 400, "is a model for generation"),
        ({"kind": "poetry"}, 400, "kind"),
        ({"inputs": []}, 400, "inputs"),
        ({"inputs": None}, 400, "either"),
        ({"input_file_id": "file-0"}, 404, "no file"),
        ({"priorty": 1}, 400, "priorty"),
        ({"params": {"temprature": 1}}, 400, "temprature"),
        ({"params": {"seed": "soon"}}, 400, "seed"),
        ({"endpoint": "/v1/embeddings"}, 400, "takes /v1/chat/completions"),
        ({"endpoint": "/v1/completions", "system": "Be brief."}, 400, "needs a conversation"),
        ({"template": "{text", "input_column": None}, 400, "lone brace"),
        ({"template": "{text}", "input_column": "text"}, 400, "not both"),
        ({"completion_window": "0s"}, 400, "24h"),
        ({"metadata": {"size": 1}}, 400, "metadata"),
        ({"webhook_url": "http://127.0.0.1:9/"}, 400, "BATCHYARD_WEBHOOK_ALLOW"),
        ({"kind": "best_of_n", "params": {"n": 2}}, 400, "reward_model"),
        ({"kind": "best_of_n", "params": {"reward_model": "judge"}}, 400, "`n`"),
        ({"kind": "best_of_n", "params": {"n": 2, "reward_model": "embed"}}, 400, "needs one for reward"),
        ({"inputs": [{}] * 4}, 400, "BATCHYARD_MAX_INLINE_ROWS"),
        ({"inputs": [{"text": "x" * 100}]}, 400, "BATCHYARD_MAX_LINE_BYTES"),
        ({"params": {"n": 3}}, 400, "BATCHYARD_MAX_N"),
        ({"system": "x" * 5000}, 413, "BATCHYARD_MAX_REQUEST_BYTES"),
        ({"inputs": json.loads("[" * 70 + "]" * 70)}, 400, "BATCHYARD_MAX_JSON_DEPTH"),
        ({"inputs": [{"x": float("nan")}]}, 400, "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_job_is_refused_with_its_cause(small, request_, status_code, cause):
    assert cause in refusal(small.submit(**request_), status_code)["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"7", b"null", b"\xff\xfe", b"[" * 4000, b'{"model": 1' + b"0" * 4500 + b"}"], ids=len
)
@pytest.mark.parametrize("path", ["/v1/jobs", "/v1/batches", "/v1/files", "/v1/chat/completions"])
def test_a_body_that_makes_no_sense_gets_the_envelope(small, path, body):
    refusal(small.post(path, content=body))


def test_unknown_routes_bad_queries_and_broken_forms_get_the_envelope(small):
    assert "/v1/nothing" in refusal(small.get("/v1/nothing"), 404)["message"]
    refusal(small.put("/v1/jobs"), 405)
    assert refusal(small.get("/v1/jobs?limit=0"))["param"] == "limit"
    refusal(
        small.post(
            "/v1/files",
            content=b"--x\r\nnonsense",
            headers={"content-type": "multipart/form-data; boundary=x"},
        )
    )
    assert (
        refusal(small.post("/v1/files", files={"file": b"{}"}, data={"purpose": "vision"}))["param"]
        == "purpose"
    )


def test_a_file_past_the_limit_is_refused_however_it_is_sent(small):
    form = {"content-type": "multipart/form-data; boundary=x"}
    start = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    for reply in [
        small.post("/v1/files", files={"file": b"x" * 1001}),
        small.post("/v1/files", content=b"", headers={**form, "content-length": str(10**12)}),
        small.post("/v1/files", content=iter([start, b"x" * 100_000]), headers=form),
        small.post("/v1/uploads", json={"filename": "a", "bytes": 1001}),
    ]:
        assert "BATCHYARD_MAX_FILE_BYTES" in refusal(reply, 413)["message"]
    assert small.upload(b"x" * 1000)


@pytest.mark.parametrize(
    ("content", "setting"), [(b"{}\n" * 5, "MAX_ROWS"), (b"x" * 101, "MAX_LINE_BYTES")], ids=len
)
def test_a_file_with_too_many_rows_or_too_long_a_line_fails_its_job(small, content, setting):
    job = small.planned(small.submit(input_file_id=small.upload(content)).json()["id"])
    assert job["status"] == "failed"
    assert f"BATCHYARD_{setting}" in job["errors"]["data"][0]["message"]


def test_a_database_that_is_down_gives_503_while_health_still_answers(embedded):
    with local_api(embedded) as api:
        api.app.state.service.database.close()
        api.database.close()
        (embedded.data_dir / "batchyard.db").unlink()
        (embedded.data_dir / "batchyard.db").mkdir()
        for path in ["/ready", "/v1/jobs"]:
            assert refusal(api.get(path), 503)["code"] == "unavailable"
        assert api.get("/health").status_code == 200


def test_any_text_is_kept_in_every_field(api):
    fields = {"metadata": {"note": "\x00\u2028"}, "system": ODD, "template": ODD + "{text}"}
    row = {"text": ODD, "custom_id": ODD, ODD: 1}
    job_id = api.submit(inputs=[row], params={"stop": ["\x00"]}, **fields).raise_for_status().json()["id"]
    assert api.post(f"/v1/jobs/{job_id}/cancel").json().items() >= fields.items()
    assert api.get(f"/v1/jobs/{job_id}/export").json()["columns"] == row
    for format in ["csv", "parquet"]:
        api.get(f"/v1/jobs/{job_id}/export", params={"format": format}).raise_for_status()
    refusal(api.get("/v1/jobs/%00"), 404)
    refusal(api.submit(model=ODD), 404)


def test_a_repeated_request_with_its_idempotency_key_makes_no_second_job(api):
    key = {"Idempotency-Key": "once"}
    assert api.submit(headers=key).json()["id"] == api.submit(headers=key).json()["id"]
    assert refusal(api.submit(headers=key, priority=1))["code"] == "idempotency_key_reused"
    batch = {"input_file_id": api.upload(jsonl([envelope("a")])), "extra_headers": {"Idempotency-Key": "too"}}
    first = api.sdk().batches.create(**batch, **BATCH)
    api.sdk().files.delete(batch["input_file_id"])
    assert api.sdk().batches.create(**batch, **BATCH).id == first.id
    assert len(api.sdk().batches.list().data) == 2


def test_a_job_with_no_live_worker_waits_and_says_so(api):
    job = api.submit().json()
    assert job["status"] == "in_progress"
    assert "No worker is live for chat" in job["progress"]["notice"]
    assert {"model": "chat", "rows": 1, "live_workers": 0} in api.get("/v1/workers").json()["backlog"]
    assert 'batchyard_backlog_rows{model="chat"} 1.0' in api.get("/metrics").text
    assert api.get("/ready").status_code == 200
    refusal(api.get("/ready?model=chat"), 503)


def test_batches_are_listed_newest_first_across_pages_and_deletions(api):
    made = [api.submit().json()["id"] for _ in range(5)]
    assert "cancel it" in refusal(api.delete(f"/v1/jobs/{made[0]}"))["message"]
    seen = []
    for batch in api.sdk().batches.list(limit=2):
        seen.append(api.sdk().batches.cancel(batch.id).id)
        api.delete(f"/v1/jobs/{batch.id}").raise_for_status()
    assert seen == made[::-1]
    assert not api.sdk().batches.list().data
    assert not api.sdk().files.list().data


def test_a_batch_with_malformed_lines_fails_with_the_number_of_each(api):
    good = jsonl([envelope("a")])
    content = b"7\n" + good + b"\n{oops\n" + good + jsonl([envelope("b", model="embed"), {"prompt": "Hi"}])
    batch = api.sdk().batches.create(input_file_id=api.upload(content), **BATCH)
    api.planned(batch.id)
    batch = api.sdk().batches.retrieve(batch.id)
    assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (1, "invalid_row"),
        (4, "invalid_json"),
        (5, "duplicate_custom_id"),
        (6, "mismatched_model"),
        (7, "invalid_row"),
    ]
    assert api.get(f"/v1/jobs/{batch.id}/export").content == b""


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "no rows"), (b'{"body": {}}', "no `model`"), ("{}".encode("utf-16"), "UTF-16")],
)
def test_a_batch_whose_file_names_no_model_fails_with_the_reason(small, content, cause):
    batch = small.sdk().batches.create(input_file_id=small.upload(content), **BATCH)
    assert cause in small.planned(batch.id)["errors"]["data"][0]["message"]


def test_a_batch_for_an_unknown_model_is_refused_with_the_known_ones(api):
    with pytest.raises(openai.NotFoundError, match="chat, embed, judge"):
        api.sdk().batches.create(input_file_id=api.upload(jsonl([envelope("a", model="gpt-4o")])), **BATCH)


def test_a_dry_run_reports_bad_lines_and_tokens_and_runs_nothing(api):
    file_id = api.upload(b'{"text": "abc"}\n\n{"text": "de"}\nnonsense\n' + jsonl([{"text": "x" * 5000}]))
    job = api.planned(
        api.submit(input_file_id=file_id, endpoint="/v1/completions", dry_run=True).json()["id"]
    )
    assert (job["status"], job["usage"]["input_tokens"]) == ("completed", len("abcde"))
    assert [error["line"] for error in job["errors"]["data"]] == [4, 5]
    assert api.get(f"/v1/jobs/{job['id']}/results").json() == {
        "object": "list",
        "data": [],
        "has_more": False,
        "first_id": None,
        "last_id": None,
    }
    assert sum(model["rows"] for model in api.get("/v1/workers").json()["backlog"]) == 0


def test_models_are_listed_with_their_kinds(small):
    kinds = {model.id: model.kind for model in small.sdk().models.list()}
    assert kinds == {"chat": "generation", "embed": "embedding", "judge": "reward"}
    assert small.sdk().models.retrieve("chat").max_model_len == 4096


def test_stages_that_name_no_model_go_to_one_that_a_worker_will_load(embedded):
    with local_api(embedded) as api:  # whose own models have no worker
        listed.add(api.database, "listed")
        standbys.beat(api.database, "standby", None, 0, 60)
        job = api.submit(stages=[{"op": "keep", "column": "q", "equals": "a"}], inputs=[{"q": "a"}]).json()
    assert job["model"] == "listed"
