import hashlib
import io
import json
import random

import openai
import pytest
from batchyard.store import bulk, files, jobs, outputs, tables
from batchyard.store.errors import NotFound
from sqlalchemy import func, select, update
from support.local_api import envelope, jsonl, local_api, refusal

CONTENT = random.Random(0).randbytes(2 * files.CHUNK_BYTES + 5)


def stored_chunks(api):
    with api.database.read() as connection:
        return connection.scalar(select(func.count()).select_from(tables.file_chunks))


def finished_job(api, rows, failing=()):
    inputs = [{"other" if index in failing else "text": "H\u00e9llo"} for index in range(rows)]
    content = "\n".join(json.dumps(row, ensure_ascii=False) for row in inputs).encode()
    return jobs.get(api.database, "default", api.ran(input_file_id=api.upload(content))["id"])


@pytest.mark.parametrize(("setting", "line_counts"), [(False, [2, 1]), (True, [3, None])])
def test_a_setting_puts_refused_rows_in_the_output_file(embedded, setting, line_counts):
    with local_api(embedded, refused_rows_in_output=setting) as api:
        job = finished_job(api, 3, failing=[1])
    with local_api(embedded, refused_rows_in_output=not setting) as api:
        views = [job.output_file_id, job.error_file_id]
        assert [
            view and api.get(f"/v1/files/{view}/content").text.count("\n") for view in views
        ] == line_counts


@pytest.mark.parametrize("setting", [False, True])
def test_a_completed_jobs_files_have_their_sizes_before_anyone_reads_them(embedded, setting):
    with local_api(embedded, refused_rows_in_output=setting) as api:
        job = finished_job(api, 30, failing=[1, 20])
        for view in filter(None, [job.output_file_id, job.error_file_id]):
            size = files.get(api.database, job.owner, view).size
            assert size == len(api.get(f"/v1/files/{view}/content").content)


def test_the_download_of_a_job_that_is_deleted_meanwhile_does_not_end_as_if_whole(api, monkeypatch):
    monkeypatch.setattr(bulk, "PAGE_ROWS", 16)
    job = finished_job(api, 40)
    pages = outputs.in_input_order(api.database, job, set(outputs.Fate))
    assert next(pages).result.index == 0
    api.delete(f"/v1/jobs/{job.id}").raise_for_status()
    with pytest.raises(NotFound, match="no job"):
        list(pages)


def test_a_file_comes_back_byte_for_byte(api):
    sdk = api.sdk()
    lifetime = {"anchor": "created_at", "seconds": 3600}
    file = sdk.files.create(file=("donn\u00e9es.jsonl", CONTENT), purpose="batch", expires_after=lifetime)
    assert (file.bytes, file.filename, file.status) == (len(CONTENT), "donn\u00e9es.jsonl", "processed")
    assert file.expires_at == file.created_at + 3600
    assert sdk.files.retrieve(file.id) == file
    assert sdk.files.content(file.id).read() == CONTENT


def test_deleting_files_while_paging_through_them_misses_none(api):
    sdk = api.sdk()
    made = [sdk.files.create(file=b"{}", purpose="batch").id for _ in range(5)]
    other = sdk.files.create(file=b"{}", purpose="user_data").id
    assert [file.id for file in sdk.files.list(limit=2, order="asc")] == [*made, other]
    assert [sdk.files.delete(file.id).id for file in sdk.files.list(limit=2, purpose="batch")] == made[::-1]
    assert [file.id for file in sdk.files.list()] == [other]
    with pytest.raises(openai.NotFoundError):
        sdk.files.retrieve(made[0])


def test_a_deleted_file_keeps_its_bytes_until_its_job_has_read_them(api):
    file_id = api.upload(jsonl([envelope("a"), envelope("b")]))
    job_id = api.submit(input_file_id=file_id).json()["id"]
    api.delete(f"/v1/files/{file_id}").raise_for_status()
    files.sweep(api.database, None)
    assert api.planned(job_id)["request_counts"]["total"] == 2
    files.sweep(api.database, None)
    assert stored_chunks(api) == 0


def test_the_sweep_frees_expired_old_and_abandoned_files_and_no_others(api, monkeypatch):
    monkeypatch.setattr(files, "SWEEP_CHUNKS", 2)
    kept, old, expired, abandoned = (api.upload(CONTENT) for _ in range(4))
    changes = {
        old: {"created_at": 0},
        expired: {"expires_at": 0},
        abandoned: {"created_at": 0, "ready": False},
    }
    with api.database.write() as connection:
        for file_id, values in changes.items():
            connection.execute(update(tables.files).where(tables.files.c.id == file_id).values(values))
    refusal(api.get(f"/v1/files/{expired}"), 404)
    for retention_seconds, left in [(None, [old, kept]), (3600, [kept])]:
        files.sweep(api.database, retention_seconds)
        files.sweep(api.database, retention_seconds)
        assert [file.id for file in api.sdk().files.list()] == left
        assert stored_chunks(api) == 3 * len(left)


def test_an_upload_is_its_parts_in_the_order_of_their_ids(api):
    sdk = api.sdk()
    upload = sdk.uploads.create(
        bytes=len(CONTENT), filename="a.jsonl", mime_type="text/jsonl", purpose="batch"
    )
    pieces = [CONTENT[7:], b"sent twice", CONTENT[:7]]
    last, spare, first = (sdk.uploads.parts.create(upload.id, data=io.BytesIO(piece)).id for piece in pieces)
    assert not sdk.files.list().data
    for mistake, cause in [
        ({"part_ids": [first]}, "opened for"),
        ({"part_ids": [first, "part_0"]}, "no part"),
        ({"part_ids": [spare, spare]}, "twice"),
        ({"part_ids": [last, first], "md5": hashlib.md5(CONTENT).hexdigest()}, "md5"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            sdk.uploads.complete(upload.id, **mistake)
    done = sdk.uploads.complete(upload.id, part_ids=[first, last], md5=hashlib.md5(CONTENT).hexdigest())
    assert (done.status, done.file.bytes) == ("completed", len(CONTENT))
    assert sdk.files.content(done.file.id).read() == CONTENT
    assert stored_chunks(api) == 3


def test_parts_may_cut_a_line_in_half(api):
    content = jsonl(envelope(str(number)) for number in range(5))
    upload = api.sdk().uploads.upload_file_chunked(
        file=content,
        filename="a.jsonl",
        bytes=len(content),
        mime_type="text/jsonl",
        purpose="batch",
        part_size=100,
    )
    batch = api.sdk().batches.create(
        input_file_id=upload.file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    assert api.planned(batch.id)["request_counts"] == {"total": 5, "completed": 0, "failed": 0}


def test_a_cancelled_upload_takes_no_more_parts_and_leaves_nothing(api):
    sdk = api.sdk()
    upload = sdk.uploads.create(bytes=4, filename="a.jsonl", mime_type="text/jsonl", purpose="batch")
    sdk.uploads.parts.create(upload.id, data=b"{}")
    assert sdk.uploads.cancel(upload.id).status == "cancelled"
    with pytest.raises(openai.BadRequestError, match="already cancelled"):
        sdk.uploads.parts.create(upload.id, data=b"{}")
    files.sweep(api.database, None)
    assert stored_chunks(api) == 0
