import io
import json
from dataclasses import replace
from itertools import groupby

import pytest
from batchyard.coordinator.planning import plan_next
from batchyard.store import files, jobs, plans, tables
from batchyard.store.plans import LeaseLost, Plan
from batchyard.store.sources import NewSource
from support.yard import OWNER, SPEC, indices


def submit_file(yard, lines, spec=SPEC, **options):
    content = "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines).encode()
    file = files.save(yard.database, OWNER, files.NewFile("in.jsonl"), io.BytesIO(content))
    return yard.submit([], spec, sources=[NewSource("in.jsonl", file.id)], **options)


def plan(yard):
    return plan_next(yard.settings, yard.database)


def prompts(texts):
    return [{"prompt": text} for text in texts]


def test_rows_with_a_common_prefix_run_together_across_shards(yard):
    shots = [f"{'Answer as in the examples. ' * 20}{f'Example {number}. ' * 30}" for number in range(4)]
    submit_file(yard, prompts(f"{shots[index % 4]}Question {index}" for index in range(40)))
    plan(yard)
    order = indices(*yard.claim(40))
    assert sorted(order) == list(range(40))
    assert [len(list(run)) for _, run in groupby(index % 4 for index in order)] == [10] * 4


def test_rows_keep_their_input_order_except_that_copies_join_the_first(yard):
    yard.submit(prompts(["z", "y", "x", "z", "w", "y"]))
    assert indices(*yard.claim(10)) == [0, 3, 1, 5, 2, 4]


def test_a_malformed_line_is_a_row_of_a_job_but_fails_a_batch(yard):
    lines = [
        {"custom_id": "a", "body": {"prompt": "x"}},
        "{oops",
        {"custom_id": "a", "body": {"prompt": "y"}},
    ]
    submit_file(yard, lines, replace(SPEC, batch=True))
    batch = plan(yard)
    assert (batch.status, [error.line for error in batch.errors]) == ("failed", [2, 3])
    assert yard.count(tables.rows) == 0
    submit_file(yard, lines)
    job = plan(yard)
    assert (job.status, job.total) == ("in_progress", 3)


def test_a_file_that_cannot_be_read_fails_its_job_with_the_cause(yard):
    submit_file(yard, [""])
    job = plan(yard)
    assert (job.status, job.errors[0].code) == ("failed", "empty_file")


def test_a_plan_is_made_again_after_a_crash_and_the_first_planner_is_fenced_out(yard):
    submit_file(yard, prompts("abcdef"))
    stale = plans.claim(yard.database, 60)
    assert plan(yard) is None
    yard.expire_leases()
    plans.claim(yard.database, 0)
    with pytest.raises(LeaseLost), yard.database.write() as connection:
        plans.finish(connection, stale, Plan(1))
    yard.expire_leases()
    assert plan(yard).total == 6
    assert indices(*yard.claim(100)) == list(range(6))


def test_a_job_cancelled_before_its_plan_still_accounts_for_every_row(yard):
    job = submit_file(yard, prompts("abc"))
    assert jobs.cancel(yard.database, OWNER, job.id).status == "cancelling"
    job = plan(yard)
    assert (job.status, job.total, yard.count(tables.rows), yard.claim()) == ("cancelled", 3, 3, [])


def test_a_dry_run_counts_tokens_and_names_bad_lines_without_queueing_a_row(yard):
    submit_file(yard, [*prompts(["four", "x" * 5000]), "", "{oops", {"prompt": "seven.."}], dry_run=True)
    job = plan(yard)
    assert (job.status, job.total, job.completed, job.failed, job.tallies[0].input_tokens) == (
        "completed",
        4,
        2,
        2,
        11,
    )
    assert [(error.line, error.code) for error in job.errors] == [
        (2, "context_length_exceeded"),
        (4, "invalid_json"),
    ]
    assert (yard.count(tables.shards), yard.count(tables.rows)) == (0, 0)
