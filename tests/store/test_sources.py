"""A job of several sources is the job of their rows in one file, in whatever order they are planned."""

import io
import json
import random
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
from batchyard.coordinator import planning
from batchyard.exports.downloads import export_chunks
from batchyard.exports.reading import Results
from batchyard.store import files, jobs, plans, retention, tables
from batchyard.store.sources import NewSource
from sqlalchemy import update
from support.yard import OWNER, SPEC, indices

SEEDED = replace(SPEC, params={"seed": 5})


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(planning, "PAGE_ROWS", 4)
    monkeypatch.setattr(planning, "WINDOW_ROWS", 4)


def rows(count, first=0):
    return [{"prompt": f"row {number}"} for number in range(first, first + count)]


def submit(yard, *contents, spec=SEEDED, **options):
    sources = []
    for place, content in enumerate(contents):
        data = content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode()
        file = files.save(yard.database, OWNER, files.NewFile("any"), io.BytesIO(data))
        sources.append(NewSource(f"part-{place}.jsonl", file.id))
    return yard.submit([], spec, sources=sources, **options)


def plan_only(yard, job, place):
    sources = tables.sources
    with yard.database.write() as connection:
        own = (sources.c.job == job.number) & (sources.c.place == place)
        connection.execute(update(sources).values(lease_expires_at=2**40))
        connection.execute(update(sources).where(own).values(lease_expires_at=0))
    return planning.plan_next(yard.settings, yard.database)


def export(yard, job, file_format="jsonl"):
    data = b"".join(export_chunks(Results(yard.database, yard.job(job), yard.settings), file_format))
    return (
        [*map(json.loads, data.splitlines())] if file_format == "jsonl" else pq.read_table(io.BytesIO(data))
    )


def answers(yard, *several):
    lines = [line for job in several for line in export(yard, job) if line["response"]]
    return sorted((line["index"], line["columns"], line["response"]["body"]["choices"]) for line in lines)


def on_page(monkeypatch, number, act):
    """`act` runs just before a planner stores that page."""
    store, pages = planning._store, iter(range(1, 10**6))

    def interrupted(*arguments):
        if next(pages) == number:
            act()
        return store(*arguments)

    monkeypatch.setattr(planning, "_store", interrupted)


def test_indices_and_answers_are_those_of_one_file(yard, small_pages):
    whole = answers(yard, yard.run(submit(yard, rows(19))))
    for seed in range(3):
        job = submit(yard, rows(6), rows(1, 6), rows(9, 7), rows(3, 16))
        for place in random.Random(seed).sample(range(4), 4):
            plan_only(yard, job, place)
            yard.commit(yard.work(*yard.claim(5)))
        job = yard.run(job)
        assert (job.status, job.total, answers(yard, job)) == ("completed", 19, whole)


def test_a_source_runs_as_soon_as_those_before_it_are_counted(yard):
    job = submit(yard, rows(2), rows(3), rows(4))
    plan_only(yard, job, 1)
    assert yard.claim(100) == []
    assert plan_only(yard, job, 0).status == "validating"
    claimed = yard.claim(100)
    assert sorted(indices(*claimed)) == [0, 1, 2, 3, 4]
    assert yard.answer(*claimed) == []  # all its known rows are done, but it is not
    assert plan_only(yard, job, 2).status == "in_progress"
    assert [ended.total for ended in yard.answer(*yard.claim(100))] == [9]


def test_rows_run_while_their_file_is_read_and_are_queued_once(yard, small_pages, monkeypatch):
    def work_then_die():
        yard.commit(yard.work(*yard.claim(4)))
        raise OSError

    job = submit(yard, rows(18))
    on_page(monkeypatch, 3, work_then_die)
    planning.plan_next(yard.settings, yard.database)
    assert (yard.job(job).status, yard.job(job).completed) == ("validating", 4)
    yard.expire_leases()
    yard.plan()
    claimed = yard.claim(100)
    assert sorted(indices(*claimed)) == list(range(4, 18))
    assert [ended.total for ended in yard.answer(*claimed)] == [18]


def test_no_row_of_a_batch_runs_before_its_last_line_is_checked(yard, small_pages, monkeypatch):
    lines = [{"custom_id": str(number % 17), "body": {"prompt": "Hi"}} for number in range(18)]
    seen = []
    on_page(monkeypatch, 4, lambda: seen.append(yard.claim(100)))
    job = yard.run(submit(yard, lines, spec=replace(SPEC, batch=True)))
    assert (seen, job.status, job.total, yard.count(tables.rows)) == ([[]], "failed", 0, 0)


def test_cancel_stops_the_reading_and_retries_read_the_rest(yard, small_pages, monkeypatch):
    whole = answers(yard, yard.run(submit(yard, rows(40))))
    made = [submit(yard, rows(30), rows(10, 30))]

    def work_then_cancel():
        yard.commit(yard.work(*yard.claim(4)))
        jobs.cancel(yard.database, OWNER, made[-1].id)

    for page, total in ((3, 12), (2, 8)):  # the second is cancelled as it copies the first
        with monkeypatch.context() as patch:
            on_page(patch, page, work_then_cancel)
            job = yard.run(made[-1])
        assert (job.status, job.total, len(export(yard, job))) == ("cancelled", total, total)
        assert [warning.code for warning in job.warnings] == ["input_not_read"]
        made.append(yard.intake.retry(OWNER, job.id))
    assert yard.run(made[-1]).status == "completed"
    assert answers(yard, *made) == whole


def test_a_deleted_jobs_rows_stay_until_its_retry_has_copied_them(yard):
    old = yard.submit(3)
    jobs.cancel(yard.database, OWNER, old.id)
    new = yard.intake.retry(OWNER, old.id)
    jobs.delete(yard.database, OWNER, old.id)
    retention.purge(yard.database)
    assert yard.run(new).completed == 3
    retention.purge(yard.database)
    assert (yard.count(tables.jobs), yard.count(tables.rows)) == (1, 3)


def test_errors_and_warnings_name_the_file_and_its_own_line(yard):
    job = yard.run(submit(yard, rows(2), [{"prompt": " "}, {"other": 1}]))
    assert export(yard, job)[3]["response"]["body"]["error"]["message"].startswith("part-1.jsonl, line 2: ")
    assert [(each.message[:14], each.first_line) for each in job.warnings] == [("part-1.jsonl: ", 1)]


def test_a_file_that_is_refused_fails_the_job_and_finished_rows_stay(yard):
    job = submit(yard, rows(6), b"%PDF-1.7\n")
    plan_only(yard, job, 0)
    yard.commit(yard.work(*yard.claim(4)))
    job = plan_only(yard, job, 1)
    message = "part-1.jsonl: the file is a PDF document, which cannot be read; put its text in JSONL or CSV"
    assert (job.status, job.errors[0].message) == ("failed", message)
    assert ([line["index"] for line in export(yard, job)], yard.claim()) == ([0, 1, 2, 3], [])


def test_the_columns_of_all_sources_are_joined_in_input_order(yard):
    job = submit(yard, [{"prompt": "a", "x": 1}], [{"late": [1], "prompt": "b", "x": 2.5}])
    plan_only(yard, job, 1)
    plan_only(yard, job, 0)
    table = export(yard, yard.run(job), "parquet")
    assert table.select(range(3)).to_pydict() == {"prompt": ["a", "b"], "x": [1.0, 2.5], "late": [None, [1]]}


def test_the_limit_on_rows_is_for_the_whole_job(yard):
    yard.settings = yard.settings.model_copy(update={"max_rows": 5})
    job = yard.run(submit(yard, rows(3), rows(3)))
    assert (job.status, job.errors[0].code) == ("failed", "too_many_rows")


def test_a_dry_run_sums_its_sources(yard):
    job = yard.run(submit(yard, rows(2), [{"other": 1}, *rows(1)], dry_run=True))
    assert (job.status, job.total, job.failed, job.tallies[0].input_tokens) == ("completed", 4, 1, 15)
    assert job.errors[0].message.startswith("part-1.jsonl, line 1: ")


def test_a_source_whose_planners_keep_dying_fails_its_job(yard):
    job = submit(yard, rows(2))
    for _ in range(planning.EXHAUSTED):
        assert plans.claim(yard.database, 60)
        yard.expire_leases()
    job = yard.run(job)
    assert (job.status, job.errors[0].code) == ("failed", "coordinator_crashed")


def test_a_retry_goes_on_from_the_results_of_a_job_whose_planners_kept_dying(yard, small_pages, monkeypatch):
    whole = answers(yard, yard.run(submit(yard, rows(18))))
    job = submit(yard, rows(18))

    def work_then_die():
        yard.commit(yard.work(*yard.claim(4)))
        raise plans.LeaseLost

    with monkeypatch.context() as patch:
        on_page(patch, 3, work_then_die)
        planning.plan_next(yard.settings, yard.database)
    yard.change(tables.sources, strikes=planning.EXHAUSTED)
    yard.expire_leases()
    job = yard.run(job)
    assert (job.status, job.completed) == ("failed", 4)
    assert answers(yard, job, yard.run(yard.intake.retry(OWNER, job.id))) == whole


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_key_that_comes_twice_is_named_and_its_row_runs(yard, dry_run):
    lines = [
        b'{"prompt": "a", "x": {"prompt": 1}}',
        b'{"prompt": "b", "x": 1, "pro\\u006dpt": "c"}',
        b'{"prompt": "d", "y": NaN, "x": [{"deep": 1, "deep": 2}]}',
    ]
    job = yard.run(submit(yard, b"\n".join(lines), dry_run=dry_run))
    [warning] = [each for each in job.warnings if each.code == "duplicate_key"]
    assert (job.completed, warning.count, warning.first_line) == (3, 2, 2)
    assert "the key 'prompt' more than once" in warning.message
