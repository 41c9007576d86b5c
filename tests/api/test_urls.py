"""`input_url` and `output_url`: the service reads and writes by itself."""

import io
import os
import shutil
import socket
from contextlib import contextmanager

import pandas
import pyarrow.parquet as pq
import pytest
from batchyard.coordinator import parts as writing
from batchyard.coordinator.parts import write_next
from batchyard.coordinator.planning import EXHAUSTED, plan_next
from batchyard.locations import s3
from batchyard.settings import Settings
from batchyard.store import parts, tables
from pyarrow.fs import AwsStandardS3RetryStrategy, S3FileSystem
from pydantic import ValidationError
from sqlalchemy import select, update
from support.buckets import InBucket, OnDisk
from support.local_api import jsonl, local_api, refusal

TEXTS = [f"passage {index}" for index in range(30)]
SHARDS = {f"in/{at:02}.jsonl": jsonl({"text": text} for text in TEXTS[at : at + 10]) for at in (0, 10, 20)}
HOOK = "https://hooks.example.com/"  # no test here sends what is owed to it


def serving(settings, place):
    return local_api(settings, storage_roots=(place.fill(SHARDS).url,), part_bytes=500)


@pytest.fixture
def disk(tmp_path):
    return OnDisk(tmp_path / "root")


@pytest.fixture
def service(settings, disk):
    with serving(settings, disk) as api:
        yield api


def submit(api, place, **request):
    urls = {"input_url": f"{place.url}/in/", "output_url": f"{place.url}/out/"}
    return api.submit(**{"model": "embed", "inputs": None} | urls | request)


def finalizing(api, place, **request):
    job = api.finished(submit(api, place, **request).raise_for_status().json()["id"])
    assert job["status"] == "finalizing", job
    return job


def written(api, job):
    while write_next(api.settings, api.database):
        pass
    return api.planned(job["id"])


def expire(api, table):
    with api.database.write() as connection:
        connection.execute(update(table).values(lease_expires_at=0))


def events(api):
    with api.database.read() as connection:
        return [event["type"] for event in connection.scalars(select(tables.deliveries.c.event))]


def exported(api, job, **query):
    return pandas.read_parquet(io.BytesIO(api.export(job, format="parquet", **query)))


@contextmanager
def server_down(monkeypatch):
    """The clients reach a port that this test holds and that takes no connection, and try only once."""

    def impatient(**options):
        return S3FileSystem(**options, retry_strategy=AwsStandardS3RetryStrategy(1))

    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setattr(s3.pyarrow.fs, "S3FileSystem", impatient)
        yield


def test_a_job_is_complete_only_once_its_parts_are_there(settings, place):
    place.fill({"in/notes.txt": b"mine", "in/30.jsonl": jsonl([{"text": "last", "late": 1}, {"text": ""}])})
    with serving(settings, place) as api:
        job = finalizing(api, place, webhook_url=HOOK)
        assert (job["input_url"], job["output_url"]) == (f"{place.url}/in/", f"{place.url}/out/")
        assert [warning["code"] for warning in job["warnings"]] == ["files_passed_over", "blank_cell"]
        assert refusal(api.post(f"/v1/jobs/{job['id']}/cancel"))["code"] == "job_finalizing"
        notices = []
        while job["status"] == "finalizing":
            assert (job["completed_at"], events(api), "_SUCCESS" in place.names("out")) == (None, [], False)
            notices.append(job["progress"]["notice"])
            assert write_next(api.settings, api.database)
            job = api.planned(job["id"])
        assert (job["status"], events(api)) == ("completed", ["batch.completed"])
        assert job["finalizing_at"] <= job["completed_at"]
        whole = exported(api, job)
    names = [name for name in place.names("out") if not name.startswith("_")]
    assert len(names) > 2
    assert f"2 of {len(names)}" in notices[3]
    assert len({pq.read_schema(io.BytesIO(place.read(f"out/{name}"))) for name in names}) == 1
    pandas.testing.assert_frame_equal(place.frame("out"), whole)
    assert whole["text"].tolist() == [*TEXTS, "last", ""]
    assert whole["error"].iloc[-1].startswith(f"{place.url}/in/30.jsonl, line 2: ")


def test_one_jobs_parts_are_the_next_ones_input_once_they_are_whole(service, disk):
    first = finalizing(service, disk)
    write_next(service.settings, service.database)
    write_next(service.settings, service.database)
    second = {"input_url": f"{disk.url}/out", "output_url": f"{disk.url}/next", "input_column": "text"}
    assert refusal(submit(service, disk, **second))["code"] == "incomplete_input"
    written(service, first)
    written(service, finalizing(service, disk, **second))
    assert disk.frame("next")["text"].tolist() == TEXTS


def test_urls_are_off_until_the_operator_names_roots(api, disk):
    for request in ({"output_url": None}, {"input_url": None, "inputs": ["a"]}):
        error = refusal(submit(api, disk.fill(SHARDS), **request), 403)
        assert "BATCHYARD_STORAGE_ROOTS" in error["message"]
    assert disk.names("out") == []
    with pytest.raises(ValidationError, match="storage_roots"):
        Settings(storage_roots="/data,relative")


@pytest.mark.parametrize("param", ["input_url", "output_url"])
def test_a_url_outside_the_roots_is_refused_and_not_touched(tmp_path, disk, param):
    outside = OnDisk(tmp_path / "root2").fill({"1.jsonl": b'"secret"\n'})
    (tmp_path / "root/link").symlink_to(outside.path)
    with serving(Settings(data_dir=tmp_path / "data"), disk) as api:
        for suffix in ("2", "2/new", "/../root2/new", "/link", "/link/new", "*", "/l*/../../root2"):
            error = refusal(submit(api, disk, **{param: disk.url + suffix}), 403)
            assert (error["code"], error["param"]) == ("url_not_allowed", param)
        assert api.get("/v1/jobs").json()["data"] == []
    assert os.listdir(outside.path) == ["1.jsonl"]  # noqa: PTH208


def test_a_link_that_is_made_after_the_submission_is_refused_too(service, disk, tmp_path):
    outside = OnDisk(tmp_path / "outside")
    job = finalizing(service, disk)
    shutil.rmtree(tmp_path / "root/out")
    (tmp_path / "root/out").symlink_to(outside.path)
    assert "a link that leads outside" in written(service, job)["errors"]["data"][0]["message"]
    assert outside.names() == []

    job = submit(service, disk, output_url=None).json()
    (tmp_path / "root/in").rename(tmp_path / "outside/in")
    (tmp_path / "root/in").symlink_to(tmp_path / "outside/in")
    assert service.planned(job["id"])["errors"]["data"][0]["code"] == "url_not_allowed"


def test_no_job_gets_a_folder_that_another_has_or_will_have(service, disk):
    def refused(*names):
        for name in names:
            assert (
                refusal(submit(service, disk, output_url=f"{disk.url}/{name}"), 409)["code"] == "output_taken"
            )

    first = submit(service, disk, output_url=f"{disk.url}/all/out").json()
    refused("all/out/", "all/out/below", "all", "in")
    service.post(f"/v1/jobs/{first['id']}/cancel").raise_for_status()
    assert written(service, service.planned(first["id"]))["status"] == "cancelled"
    assert disk.names("all") == []

    job = written(service, finalizing(service, disk, output_url=f"{disk.url}/all/out"))
    service.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    refused("all/out", "all/out/below", "all")
    assert disk.frame("all/out")["text"].tolist() == TEXTS


def test_parts_that_cannot_be_written_are_reported_and_lose_no_result(service, disk):
    disk.put("in/30.jsonl", b"{broken\n")
    job = finalizing(service, disk, webhook_url=HOOK)
    disk.put("out/part-00000.parquet", b"written meanwhile by somebody else")
    job = written(service, job)
    (error,) = job["errors"]["data"]
    assert (job["status"], error["code"], events(service)) == (
        "failed",
        "output_not_written",
        ["batch.failed"],
    )
    assert f"{disk.url}/out is not empty" in error["message"]
    assert disk.names("out") == ["part-00000.parquet"]
    assert exported(service, job)["text"].tolist()[:30] == TEXTS
    assert len(service.get(f"/v1/files/{job['output_file_id']}/content").content.splitlines()) == 30
    retry = service.post(f"/v1/jobs/{job['id']}/retry").raise_for_status().json()
    retry = service.finished(retry["id"])
    assert (retry["status"], retry["output_url"], retry["request_counts"]["total"]) == ("completed", None, 1)


def test_a_step_that_was_taken_over_counts_once(service, disk):
    job = finalizing(service, disk)
    while claimed := parts.claim(service.database, 60):
        _, stale = claimed
        expire(service, tables.parts)
        assert write_next(service.settings, service.database)
        parts.cut(service.database, stale, [range(1)], "stale")
        parts.written(service.database, stale)
        assert parts.end(service.database, stale) is None
    assert service.planned(job["id"])["status"] == "completed"
    assert disk.frame("out")["text"].tolist() == TEXTS


def test_a_part_that_keeps_killing_its_coordinator_ends_the_job(service, disk):
    job = finalizing(service, disk)
    for _ in range(writing.MAX_ATTEMPTS):
        assert parts.claim(service.database, 60)
        assert not write_next(service.settings, service.database)
        expire(service, tables.parts)
    assert "never ended" in written(service, job)["errors"]["data"][0]["message"]
    assert len(exported(service, job)) == len(TEXTS)


def test_a_file_that_changes_before_it_is_read_fails_the_job_by_name(service, disk):
    job = submit(service, disk).json()
    disk.put("in/10.jsonl", b'"other"\n')
    (error,) = service.planned(job["id"])["errors"]["data"]
    assert error["code"] == "input_changed"
    assert error["message"].count(f"{disk.url}/in/10.jsonl") == 1
    assert submit(service, disk).status_code == 202


def test_a_retry_reads_the_files_that_a_cancelled_job_never_did(service, disk):
    job = submit(service, disk).json()
    service.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
    service.planned(job["id"])
    retry = service.finished(service.post(f"/v1/jobs/{job['id']}/retry").raise_for_status().json()["id"])
    assert exported(service, retry)["text"].tolist() == TEXTS


def test_a_missing_bucket_and_wrong_keys_are_refused_before_the_work(
    tmp_path, bucket, s3_server, monkeypatch
):
    place = InBucket(s3_server, bucket).fill(SHARDS)
    with local_api(Settings(data_dir=tmp_path, storage_roots=(bucket, "s3://never-made"))) as api:
        for param in ("input_url", "output_url"):
            error = refusal(submit(api, place, **{param: "s3://never-made/a/"}))
            assert (error["param"], error["message"][-25:]) == (param, "the bucket does not exist")
        for name, value in s3_server.environment("reader").items():
            monkeypatch.setenv(name, value)
        assert refusal(submit(api, place))["param"] == "output_url"
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
        assert refusal(submit(api, place))["code"] == "access_denied"


def test_a_server_that_is_down_is_waited_for_but_not_for_ever(tmp_path, bucket, s3_server, monkeypatch):
    place = InBucket(s3_server, bucket)
    with serving(Settings(data_dir=tmp_path), place) as api:
        job = submit(api, place).json()
        with server_down(monkeypatch):
            assert api.planned(job["id"])["status"] == "validating"
        expire(api, tables.sources)
        assert api.finished(job["id"])["status"] == "finalizing"
        with server_down(monkeypatch):
            assert "the server does not answer" in written(api, job)["progress"]["notice"]
        expire(api, tables.parts)
        assert written(api, job)["status"] == "completed"
        assert place.frame("out")["text"].tolist() == TEXTS

        unwritten = finalizing(api, place, output_url=f"{bucket}/other")
        unread = submit(api, place, input_url=f"{bucket}/in/00.jsonl", output_url=None).json()
        with server_down(monkeypatch):
            for _ in range(max(writing.MAX_ATTEMPTS, EXHAUSTED)):
                plan_next(api.settings, api.database)
                write_next(api.settings, api.database)
                expire(api, tables.sources)
                expire(api, tables.parts)
        for job in (unwritten, unread):
            assert "the server does not answer" in api.planned(job["id"])["errors"]["data"][0]["message"]


def test_an_export_takes_the_ranges_that_cut_a_job_into_parts(service, disk):
    job = submit(service, disk, output_url=None).json()
    assert refusal(service.get(f"/v1/jobs/{job['id']}/parts"), 409)["code"] == "job_unfinished"
    service.finished(job["id"])
    ranges = service.get(f"/v1/jobs/{job['id']}/parts").json()["data"]
    assert len(ranges) > 2
    assert [text for each in ranges for text in exported(service, job, **each)["text"]] == TEXTS


def test_a_dry_run_checks_the_folder_and_writes_nothing(service, disk):
    assert service.planned(submit(service, disk, dry_run=True).json()["id"])["status"] == "completed"
    assert disk.names("out") == []
    refusal(submit(service, disk, dry_run=True, output_url=f"{disk.url}/in"), 409)


def test_the_services_own_parts_have_the_jobs_shape(embedded, disk):
    with serving(embedded, disk) as api:
        written(api, finalizing(api, disk, shape="columns", output_column="vector", keep=[]))
    frame = pandas.read_parquet(disk.url.removeprefix("file://") + "/out")
    assert (list(frame), list(frame["index"])) == (["index", "error", "vector"], list(range(len(TEXTS))))
