"""The client against the real API, through a proxy that loses, cuts and refuses what a test tells it to."""

import io
import os
import re
import resource
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import batchyard
import pyarrow.parquet as pq
import pytest
from batchyard.client import connection, transfers
from batchyard.settings import Settings
from batchyard.store import keys
from support.commands import write_rows
from support.local_api import local_api, refusal
from support.servers import free_port

ROWS = [{"prompt": f"Question {number}"} for number in range(40)]


class Proxy(BaseHTTPRequestHandler):
    """Each of `server.faults` is a pattern of a call, and strikes the next call that matches it."""

    def relay(self):
        call, faults = f"{self.command} {self.path}", self.server.faults
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        at = next((at for at, (pattern, _) in enumerate(faults) if re.search(pattern, call)), None)
        fault = None if at is None else faults.pop(at)[1]
        if fault == "busy":
            return self.send_error(503)
        reply = self.server.api.request(self.command, self.path, content=body, headers=dict(self.headers))
        sent = reply.content[: len(reply.content) // 3] if fault == "cut" else reply.content
        self.server.calls.append((call, len(sent)))
        if callable(fault):
            fault()
            sent = sent[:10]
        if fault != "lost":
            self.send_response(reply.status_code)
            for name, value in (dict(reply.headers) | {"content-length": len(reply.content)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(sent)
        return None

    do_GET = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(home, monkeypatch):
    monkeypatch.setattr(connection, "FIRST_PAUSE_SECONDS", 0.001)
    with (
        local_api(Settings(data_dir=home / "api")) as api,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server,
    ):
        server.api, server.faults, server.calls = api, [], []
        monkeypatch.setenv("BATCHYARD_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        assert not server.faults, "every fault has struck"


@pytest.fixture
def client(proxy):
    with batchyard.Client() as client:
        yield client


@pytest.fixture
def job(proxy, client):
    job = client.submit(ROWS, model="chat", max_tokens=4)
    proxy.api.finished(job.id)
    return job.wait()


def listed(proxy, what):
    return proxy.api.get(f"/v1/{what}").json()["data"]


@pytest.mark.parametrize("fault", ["lost", "cut", "busy"])
def test_a_fault_at_every_step_of_a_submit_makes_one_job_of_the_same_bytes(
    proxy, client, home, monkeypatch, fault
):
    path = write_rows(home / "rows.jsonl", ROWS)
    monkeypatch.setattr(transfers, "PART_BYTES", path.stat().st_size // 5 + 1)
    proxy.faults += [(step, fault) for step in ("uploads$", "parts", "parts", "complete", "POST /v1/jobs")]
    job = client.submit(path, model="chat")
    assert [each["id"] for each in listed(proxy, "jobs")] == [job.id]
    (file,) = listed(proxy, "files")
    assert proxy.api.get(f"/v1/files/{file['id']}/content").content == path.read_bytes()
    assert sum("parts" in call for call, _ in proxy.calls) == (5 if fault == "busy" else 7)


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet"])
def test_a_broken_download_goes_on_and_no_byte_is_sent_twice(proxy, job, home, format):
    proxy.faults += [("export", "cut"), ("export", "busy"), ("export", "cut")]
    job.save(home / f"out.{format}")
    whole = proxy.api.export({"id": job.id}, format=format)
    assert (home / f"out.{format}").read_bytes() == whole
    sizes = [size for call, size in proxy.calls if "export" in call]
    assert (len(sizes), sum(sizes)) == (3, len(whole))


def test_a_download_is_not_pieced_together_from_results_that_changed(proxy, client):
    job = client.submit(ROWS, model="chat")
    path = f"/v1/jobs/{proxy.api.finished(job.id)['id']}/export"
    for had in ("10,1", "999999999,0"):
        assert (
            refusal(proxy.api.get(path, headers={"Batchyard-Resume": had}), 409)["code"] == "download_changed"
        )
    assert "BYTES,CRC32" in refusal(proxy.api.get(path, headers={"Batchyard-Resume": "ten"}))["message"]
    assert proxy.api.get("/v1/jobs/none/export", headers={"Batchyard-Resume": "1,1"}).status_code == 404


def test_an_earlier_output_outlives_a_download_that_fails(proxy, job, home):
    (home / "out.jsonl").write_text("earlier")
    proxy.faults.append(("export", lambda: proxy.api.delete(f"/v1/jobs/{job.id}")))
    with pytest.raises(batchyard.ServiceError, match=job.id):
        job.save("out.jsonl")
    assert [(path.name, path.read_text()) for path in home.glob("*out*")] == [("out.jsonl", "earlier")]


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_one_line_and_loses_neither_the_earlier_output_nor_the_results(client, job, home):
    (home / "out.jsonl").write_text("earlier")
    with (
        pytest.raises(batchyard.StorageError, match=r"^Cannot write out.jsonl: .*kept"),
        files_limited_to(100),
    ):
        job.save("out.jsonl")
    assert [(path.name, path.read_text()) for path in home.glob("*out*")] == [("out.jsonl", "earlier")]
    with pytest.raises(batchyard.StorageError, match="No space left"):
        job.save("/dev/full")
    with pytest.raises(batchyard.StorageError, match="TMPDIR"), files_limited_to(100):
        client.submit(ROWS, model="chat")
    job.save("out.jsonl")
    assert len((home / "out.jsonl").read_text().splitlines()) == len(ROWS)


def test_a_wait_outlasts_an_outage_and_a_timeout_leaves_the_job_running(proxy, client):
    job = client.submit(ROWS, model="chat")
    with pytest.raises(TimeoutError):
        job.wait(0.01)
    proxy.faults += [("GET", "busy"), ("GET", "lost"), ("GET", lambda: proxy.api.finished(job.id))]
    assert job.wait().status == "completed"


def test_a_cancelled_jobs_rows_have_an_error_and_its_retry_finishes_them(proxy, client):
    job = client.submit(ROWS, model="chat")
    proxy.api.planned(job.id)
    proxy.faults.append(("cancel", "lost"))
    with pytest.warns(batchyard.FailedRowsWarning, match="40 of 40 rows.*cancelled"):
        assert job.cancel().to_pandas()["error"].notna().all()
    proxy.faults.append(("retry", "lost"))
    again = job.retry()
    proxy.api.finished(again.id)
    assert again.to_pandas()["prompt"].tolist() == [row["prompt"] for row in ROWS]
    assert [each.id for each in client.jobs()] == [again.id, job.id]


def test_a_delete_whose_reply_is_lost_succeeds(proxy, client, job):
    proxy.faults.append(("DELETE", "lost"))
    job.delete()
    with pytest.raises(batchyard.ServiceError) as refused:
        job.delete()
    assert refused.value.status_code == 404


def test_a_wrong_key_is_one_line_and_is_not_tried_again(proxy, monkeypatch):
    key = keys.create(proxy.api.database, "me")
    with pytest.raises(batchyard.AuthenticationError, match=r"^the API key is unknown.*BATCHYARD_API_KEY\)$"):
        batchyard.Client(api_key=key[:-1]).submit(ROWS, model="chat")
    assert len(proxy.calls) == 1
    monkeypatch.setenv("BATCHYARD_API_KEY", f"{key}\n")
    assert list(batchyard.Client(os.environ["BATCHYARD_URL"] + "/v1/").jobs()) == []


def test_a_service_that_is_absent_or_stays_busy_is_given_up(proxy, client, monkeypatch):
    monkeypatch.setattr(connection, "ABSENT_PATIENCE_SECONDS", 0.01)
    with pytest.raises(batchyard.UnavailableError, match="batchyard serve"):
        batchyard.Client(f"127.0.0.1:{free_port()}").job("any")
    proxy.faults.append(("GET", "busy"))
    with pytest.raises(batchyard.UnavailableError, match="503"):
        connection.Connection(os.environ["BATCHYARD_URL"]).call("GET", "jobs", patience=0)


def test_a_refused_job_leaves_no_file(proxy, client):
    with pytest.raises(batchyard.ServiceError, match="absent"):
        client.submit(ROWS, model="absent")
    assert listed(proxy, "files") == []


def test_an_input_that_the_service_refuses_whole_is_raised(proxy, client, home):
    (home / "rows.csv").write_text("text\n" + "fine\n" * 1500 + "one,too many\n")
    job = client.submit("rows.csv", model="embed")
    proxy.api.planned(job.id)
    with pytest.raises(batchyard.InputError, match=r"no row ran: .*1,?502"):
        job.to_arrow()


def test_keywords_reach_the_job_and_its_params(client, home):
    import numpy as np

    options = {"system": "Be brief.", "priority": 3, "stop_token_ids": (2, 3), "params": {"top_k": 5}}
    info = client.submit(ROWS, model="chat", max_tokens=np.int64(4), seed=None, **options).info
    assert (info.system, info.priority) == ("Be brief.", 3)
    assert info.params == {"max_tokens": 4, "stop_token_ids": [2, 3], "top_k": 5}


def test_a_job_is_titled_by_its_name_or_else_by_its_input(proxy, client, home):
    path = write_rows(home / "rows.jsonl", ROWS)
    assert client.submit(path, model="chat").info.metadata == {"name": "rows.jsonl"}
    named = client.submit(ROWS, model="chat", name="Trial 2", metadata={"team": "a"})
    assert named.info.metadata == {"name": "Trial 2", "team": "a"}
    assert proxy.api.submit(name="Trial 3").json()["metadata"] == {"name": "Trial 3"}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"max_tokns": 4}, r"`max_tokns` is not an option here. Did you mean `max_tokens`\?"),
        ({"dtype": "float32"}, "`dtype` is for `batchyard.run`"),
        ({"output": "out.csv"}, "Job.save"),
        ({"priority": "high"}, "`priority`: .*integer"),
        ({"template": "{a}", "input_column": "a"}, "not both"),
        ({"n": 2, "params": {"n": 3}}, "`n` is given both"),
        ({"temperature": float("nan")}, "`temperature` cannot be sent"),
        ({"stop": io.BytesIO}, "`stop` cannot be sent"),
    ],
)
def test_a_wrong_keyword_is_refused_by_name_before_any_call(proxy, client, keywords, cause):
    with pytest.raises(batchyard.OptionError, match=cause):
        client.submit(ROWS, model="chat", **keywords)
    assert proxy.calls == []


def test_an_exports_options_are_checked_and_applied(job, home):
    with pytest.raises(batchyard.OptionError, match="`fromat`"):
        job.save("out.data", fromat="parquet")
    job.save("out.data", format="parquet")
    assert pq.read_metadata(home / "out.data").num_rows == len(ROWS)
