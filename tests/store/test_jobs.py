from concurrent.futures import ThreadPoolExecutor

import pytest
from batchyard.coordinator.planning import plan_next
from batchyard.protocol.errors import RequestError
from batchyard.store import bulk, jobs, retention, tables
from batchyard.store.errors import Conflict, NotFound
from support.yard import OWNER, Yard, indices

JOB_TABLES = (
    tables.jobs,
    tables.sources,
    tables.rows,
    tables.results,
    tables.files,
    tables.deliveries,
    tables.shards,
)


def finished_job(yard, rows=4):
    job = yard.submit(rows, webhook_url="http://127.0.0.1/")
    yard.answer(*yard.claim(rows))
    return job


def test_any_text_comes_back_as_it_went_in(yard):
    text = "nul \0, half a pair \ud800, \\u0041, é and \U0001f600"
    job = yard.job(yard.submit(1, idempotency_key=text, metadata={text: text}))
    assert (yard.records(tables.jobs)[0].idempotency_key, job.terms.metadata) == (text, {text: text})


def test_requests_that_race_with_one_idempotency_key_make_one_job(yard):
    with ThreadPoolExecutor(4) as threads:
        made = list(threads.map(lambda _: yard.submit(2, idempotency_key="k", request_hash="a"), range(8)))
    assert len({job.id for job in made}) == 1
    assert yard.count(tables.rows) == 2
    with pytest.raises(Conflict, match="different request"):
        yard.submit(2, idempotency_key="k", request_hash="b")


def test_an_owner_past_the_limit_on_queued_rows_is_told_to_wait(settings, database):
    yard = Yard(settings, database, max_queued_rows=10)
    yard.submit(8)
    with pytest.raises(RequestError, match="BATCHYARD_MAX_QUEUED_ROWS") as refusal:
        yard.submit(3)
    assert (refusal.value.status_code, list(refusal.value.headers)) == (429, ["Retry-After"])
    yard.answer(*yard.claim())
    assert yard.submit(3).total == 3


def test_only_an_overdue_job_expires_and_it_keeps_its_results(yard):
    overdue = yard.submit(8, window_seconds=-1)
    yard.submit(8, window_seconds=3600)
    yard.submit(8)
    yard.answer(*yard.claim())
    assert [(job.id, job.status, job.completed) for job in jobs.expire(yard.database)] == [
        (overdue.id, "expired", 4)
    ]
    assert jobs.expire(yard.database) == []


def test_retry_takes_the_failed_and_unfinished_rows_with_their_indices_and_seed(yard):
    old = yard.submit(6, priority=2)
    yard.answer(*yard.claim(), failing={1})
    with pytest.raises(RequestError, match="in_progress"):
        yard.intake.retry(OWNER, old.id)
    jobs.cancel(yard.database, OWNER, old.id)
    new = yard.intake.retry(OWNER, old.id)
    jobs.delete(yard.database, OWNER, old.id)
    retention.purge(yard.database)
    plan_next(yard.settings, yard.database)
    leases = yard.claim(10)
    assert indices(*leases) == [1, 4, 5]
    assert (new.terms.retry_of, new.seed, new.terms.priority) == (old.id, old.seed, 2)
    yard.answer(*leases)
    with pytest.raises(RequestError, match="no failed or unfinished row"):
        yard.intake.retry(OWNER, new.id)


def test_a_deleted_job_is_gone_at_once_and_its_space_is_freed(yard, monkeypatch):
    monkeypatch.setattr(bulk, "PAGE_ROWS", 3)
    job = finished_job(yard, 10)
    jobs.delete(yard.database, OWNER, job.id)
    with pytest.raises(NotFound, match="there is no job"):
        yard.job(job)
    retention.purge(yard.database)
    assert [yard.count(table) for table in JOB_TABLES] == [0] * len(JOB_TABLES)
    with pytest.raises(Conflict, match="cancel it before"):
        jobs.delete(yard.database, OWNER, yard.submit(1).id)


def test_retention_removes_only_jobs_that_ended_long_enough_ago(yard):
    finished_job(yard)
    yard.change(tables.jobs, ended_at=1)
    kept = [finished_job(yard).id, yard.submit(4).id]
    for retention_seconds, left in [(None, 3), (3600, 2)]:
        retention.retire(yard.database, retention_seconds)
        retention.purge(yard.database)
        assert (yard.count(tables.jobs), yard.count(tables.rows)) == (left, 4 * left)
    assert [job.id for job in yard.records(tables.jobs)] == kept
