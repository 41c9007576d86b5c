import re

import pytest
from batchyard.api.dependencies import Outranks
from batchyard.api.guard import is_public
from batchyard.api.server import check_exposure
from batchyard.protocol.errors import RequestError
from batchyard.store import keys, tables
from sqlalchemy import select
from support.local_api import envelope, jsonl, local_api, refusal

HOOK = {"name": "mine", "url": "http://127.0.0.1:9/", "event_types": ["batch.cancelled"]}
BODIES = {
    "/v1/uploads/{upload_id}/parts": {"files": {"data": b"{}"}},
    "/v1/uploads/{upload_id}/complete": {"json": {"part_ids": []}},
    "/v1/webhook_endpoints/{endpoint_id}": {"json": {"name": "stolen"}},
    "/v1/webhook_endpoints/{endpoint_id}/test": {"json": {"event_type": "batch.failed"}},
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def operations(api):
    paths = api.get("/openapi.json").json()["paths"]
    return [(method.upper(), path) for path in paths for method in paths[path]]


def make_one_of_everything(api):
    file_id = api.upload(jsonl([envelope("a")]))
    endpoint_id = api.post("/v1/webhook_endpoints", json=HOOK).json()["id"]
    job_id = api.submit(headers={"Idempotency-Key": "same"}).json()["id"]
    error_file_id = api.post(f"/v1/jobs/{job_id}/cancel").json()["error_file_id"]
    return {
        "file_id": [file_id, error_file_id],
        "job_id": [job_id, api.submit().json()["id"]],
        "upload_id": [api.post("/v1/uploads", json={"filename": "a", "bytes": 2}).json()["id"]],
        "endpoint_id": [endpoint_id],
        "delivery_id": [api.get("/v1/webhook_deliveries").json()["data"][0]["id"]],
    }


def test_no_route_shows_or_changes_what_belongs_to_another_owner(settings):
    with local_api(settings, webhook_allow=("127.0.0.1",)) as api:
        ada, bob = (bearer(keys.create(api.database, name)) for name in ("ada", "bob"))
        api.headers.update(ada)
        owned = make_one_of_everything(api)
        lists = [
            path for method, path in operations(api) if method == "GET" and "{" not in path and "/v1/" in path
        ]
        before = {path: api.get(path).text for path in lists}
        private = [*sum(owned.values(), []), api.get("/v1/webhook_secret").json()["secret"]]  # noqa: RUF017

        api.headers.update(bob)
        for method, path in operations(api):
            names = set(re.findall(r"{(\w+)}", path)) - {"model"}
            for name in names:  # a new kind of id is a KeyError here, until this test covers it
                for value in owned[name]:
                    reply = api.request(
                        method,
                        path.format(**{name: value}),
                        **BODIES.get(path, {}) if method == "POST" else {},
                    )
                    assert value in refusal(reply, 404)["message"], (method, path)
            if method == "GET" and not names:
                text = api.get(path, params={"job_id": owned["job_id"][0]}).text
                assert not [value for value in private if value in text], path
        batch = {"input_file_id": owned["file_id"][0], "endpoint": "/v1/chat/completions"}
        refusal(api.post("/v1/batches", json=batch), 404)
        refusal(api.submit(input_file_id=owned["file_id"][0]), 404)
        own_job = api.submit(headers={"Idempotency-Key": "same"}).json()["id"]
        assert own_job not in owned["job_id"]
        api.post(f"/v1/jobs/{own_job}/cancel").raise_for_status()

        api.headers.update(ada)
        assert {path: api.get(path).text for path in lists} == before


def test_once_a_key_exists_every_route_but_the_public_few_needs_one(embedded):
    with local_api(embedded) as api:
        assert api.get("/v1/jobs").status_code == 200
        keys.create(api.database, "ada")
        public = {path for _, path in operations(api) if is_public(path)}
        assert public == {"/health", "/ready", "/metrics"}
        for method, path in operations(api):
            for headers in [{}, bearer("sk-by-guess"), bearer(""), {"Authorization": b"Bearer \xff"}]:
                reply = api.request(method, path, headers=headers, content=b"{")
                assert reply.status_code == (200 if path in public else 401), (method, path)
        assert api.get("/").status_code == 200


def test_a_new_key_keeps_the_data_and_revoking_the_last_one_opens_nothing(api):
    old = keys.create(api.database, "ada")
    job_id = api.submit(headers=bearer(old)).json()["id"]
    assert keys.revoke(api.database, "ada") == 1
    for headers in [bearer(old), {}]:
        assert refusal(api.get("/v1/jobs", headers=headers), 401)["code"] == "invalid_api_key"
    new = keys.create(api.database, "ada")
    assert api.get(f"/v1/jobs/{job_id}", headers=bearer(new)).status_code == 200
    with api.database.read() as connection:
        assert new[6:-4] not in str(connection.execute(select(tables.keys)).all())


def test_only_the_key_that_was_made_to_outrank_does(api):
    @api.app.get("/v1/outranks")
    def route(outranks: Outranks):
        return outranks

    assert api.get("/v1/outranks").json() is False
    for outranks in (True, False):
        key = keys.create(api.database, "ada", outranks=outranks)
        assert api.get("/v1/outranks", headers=bearer(key)).json() is outranks


@pytest.mark.parametrize(
    ("settings_", "headers", "status_code"),
    [
        ({}, {"Host": "localhost:8000", "Origin": "http://localhost:8000"}, 200),
        ({}, {"Host": "[::1]:8000"}, 200),
        ({}, {"Host": "evil.example"}, 403),
        ({}, {"Host": "localhost.evil.example", "Origin": "http://localhost.evil.example"}, 403),
        ({}, {"Host": "[::1"}, 403),
        ({}, {"Origin": "https://evil.example"}, 403),
        ({}, {"Origin": "http://127.0.0.1:3000"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({"allowed_hosts": ("Yard.example",)}, {"Host": "yard.example:8000"}, 200),
        ({"allow_no_key": True}, {"Host": "yard.example"}, 200),
        ({"allow_no_key": True}, {"Origin": "https://evil.example"}, 403),
        ({"allow_no_key": True, "allowed_hosts": ("yard.example",)}, {"Host": "evil.example"}, 403),
    ],
)
def test_without_a_key_foreign_hosts_and_origins_are_refused(embedded, settings_, headers, status_code):
    with local_api(embedded, **settings_) as api:
        for path in ["/v1/jobs", "/metrics"]:
            assert api.get(path, headers=headers).status_code == status_code
        key = keys.create(api.database, "ada")
        assert api.get("/v1/jobs", headers=headers | bearer(key)).status_code == 200


def test_listening_beyond_loopback_needs_a_key_or_the_flag(settings, database):
    wide = settings.model_copy(update={"host": "0.0.0.0"})
    check_exposure(settings)
    check_exposure(wide.model_copy(update={"allow_no_key": True}))
    with pytest.raises(RequestError, match="batchyard keys create"):
        check_exposure(wide)
    keys.create(database, "ada")
    check_exposure(wide)


def test_an_owner_with_too_many_rows_queued_is_told_to_wait_and_others_are_not(embedded):
    with local_api(embedded, max_queued_rows=3) as api:
        ada, bob = (bearer(keys.create(api.database, name)) for name in ("ada", "bob"))
        rows = [{"prompt": "Hello"}] * 2
        first = api.submit(headers=ada, inputs=rows).json()["id"]
        reply = api.submit(headers=ada, inputs=rows)
        assert "BATCHYARD_MAX_QUEUED_ROWS" in refusal(reply, 429)["message"]
        assert int(reply.headers["Retry-After"]) > 0
        assert api.submit(headers=bob, inputs=rows).status_code == 202
        api.post(f"/v1/jobs/{first}/cancel", headers=ada)
        assert api.submit(headers=ada, inputs=rows).status_code == 202


def test_a_file_cannot_take_its_owner_past_the_limit_on_queued_rows(embedded):
    with local_api(embedded, max_queued_rows=3) as api:
        file_id = api.upload(jsonl([{"prompt": "Hello"}] * 2))
        accepted = [api.submit(input_file_id=file_id, dry_run=dry).json() for dry in (False, False, True)]
        first, second, dry_run = (api.planned(job["id"]) for job in accepted)
        assert [job["status"] for job in (first, second, dry_run)] == ["in_progress", "failed", "completed"]
        assert "BATCHYARD_MAX_QUEUED_ROWS" in second["errors"]["data"][0]["message"]
        api.post(f"/v1/jobs/{first['id']}/cancel")
        assert api.planned(api.submit(input_file_id=file_id).json()["id"])["status"] == "in_progress"


def test_tokenize_takes_a_long_document_whole_and_refuses_a_huge_one(embedded):
    with local_api(embedded) as api:
        assert api.post("/tokenize", json={"prompt": "x" * 10**6}).json()["count"] == 10**6
        assert "in parts" in refusal(api.post("/tokenize", json={"prompt": "x" * 10**7}), 400)["message"]


def test_no_request_can_name_a_path_or_load_a_model(embedded):
    with local_api(embedded) as api:
        database_file = str(embedded.data_dir / "batchyard.db")
        refusal(api.submit(model=str(embedded.data_dir)), 404)
        refusal(api.submit(input_file_id=database_file), 404)
        refusal(api.get("/dashboard/..%2F__init__.py"), 404)
        file_id = api.upload(b"{}", name=database_file)
        assert api.get(f"/v1/files/{file_id}/content").content == b"{}"


def test_the_operators_webhook_secret_is_shown_to_no_owner(embedded):
    with local_api(embedded, webhook_secret="whsec_c2VjcmV0") as api:
        assert "c2VjcmV0" not in refusal(api.get("/v1/webhook_secret"), 403)["message"]
