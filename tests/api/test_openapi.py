"""schemathesis sends what the document allows, and what it does not. Every reply must be as documented."""

import json
import os

import pytest
import schemathesis
from batchyard.api import webhooks
from batchyard.settings import Settings
from batchyard.store.deliveries import Attempt
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from support.local_api import envelope, jsonl, local_api

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "8")),  # for each route
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
CHECKS = ["status_code_conformance", "content_type_conformance", "response_schema_conformance"]


@pytest.fixture
def api(tmp_path, postgres, monkeypatch):
    """On PostgreSQL, which refuses more than SQLite. No coordinator runs, so no URL is ever called."""

    async def send_nothing(*_):
        return Attempt(200, None)

    monkeypatch.setattr(webhooks, "send", send_nothing)
    with local_api(
        Settings(
            data_dir=tmp_path,
            database_url=postgres.new_url(),
            webhook_allow="127.0.0.1",
            allowed_hosts="testserver 127.0.0.1",
        )
    ) as api:
        yield api


def existing_values(api):
    """So that requests get past their look-ups."""
    hook = {"name": "a", "url": "http://127.0.0.1:9/", "event_types": ["batch.cancelled"]}
    endpoint_id = api.post("/v1/webhook_endpoints", json=hook).json()["id"]
    job_id = api.submit().json()["id"]
    api.post(f"/v1/jobs/{job_id}/cancel")
    file_id = api.upload(jsonl([envelope("a")]))
    return {
        "model": "chat",
        "job_id": job_id,
        "file_id": file_id,
        "input_file_id": file_id,
        "endpoint_id": endpoint_id,
        "url": hook["url"],
        "upload_id": api.post("/v1/uploads", json={"filename": "a", "bytes": 100}).json()["id"],
        "delivery_id": api.get("/v1/webhook_deliveries").json()["data"][0]["id"],
    }


def test_no_request_gets_a_500_or_an_undocumented_reply(api):
    schemathesis.checks.load_all_checks()
    checks = schemathesis.checks.CHECKS.get_by_names(CHECKS)

    async def started_app(scope, receive, send):
        assert scope["type"] == "http"  # which is how an application declines a second lifespan
        await api.app(scope, receive, send)

    schema = schemathesis.openapi.from_asgi("/openapi.json", started_app)
    schema.validate()
    existing = existing_values(api)
    succeeded = set()

    def fuzz(operation):
        @seeded
        @given(
            st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]), st.booleans()
        )
        def send(case, made_up):
            for fields in (case.path_parameters, case.body):
                if isinstance(fields, dict) and not made_up:
                    fields.update({name: existing[name] for name in fields.keys() & existing.keys()})
            reply = case.call()
            case.validate_response(reply, checks=checks)
            if reply.status_code < 300:
                succeeded.add(operation.label)

        send()

    operations = [found.ok() for found in schema.get_all_operations()]
    for operation in sorted(operations, key=lambda operation: operation.method == "delete"):
        fuzz(operation)
    assert len(succeeded) > len(operations) / 2


@pytest.mark.parametrize("text", ["\ud800", "\x00"], ids=ascii)
def test_text_that_utf8_or_postgresql_cannot_hold_breaks_no_field(api, text):
    """schemathesis never sends half a surrogate pair, but JSON can hold one."""
    ids = existing_values(api)
    job = {"model": "chat", "inputs": [{"text": "Hi"}]}
    hook = {"name": "a", "url": ids["url"], "event_types": ["batch.failed"]}
    words = [
        "model",
        "input_file_id",
        "input_column",
        "system",
        "endpoint",
        "webhook_url",
        "completion_window",
    ]
    nested = [{"metadata": {text: "a"}}, {"metadata": {"a": text}}, {"params": {text: 1}}, {text: 1}]
    params = [{"stop": text}, {"user": text}, {"chat_template_kwargs": {text: text}}]
    requests = [
        *(("/v1/jobs", job | {name: text}) for name in words),
        *(("/v1/jobs", job | fields) for fields in nested),
        *(("/v1/jobs", job | {"params": fields}) for fields in params),
        ("/v1/batches", {"endpoint": "/v1/embeddings", "input_file_id": text}),
        ("/v1/uploads", {"filename": text, "bytes": 1}),
        (f"/v1/uploads/{ids['upload_id']}/complete", {"part_ids": [text], "md5": text}),
        ("/v1/webhook_endpoints", hook | {"name": text}),
        ("/v1/webhook_endpoints", hook | {"url": hook["url"] + text}),
    ]
    for path, body in requests:
        assert api.post(path, content=json.dumps(body)).status_code < 500, body
    for path in ["/v1/jobs", "/v1/files", "/v1/webhook_endpoints"]:
        assert api.get(path).status_code == 200
