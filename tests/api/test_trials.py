"""`limit` and `sample`, and the estimate that they give."""

import json
import random

import pytest
from batchyard.engine.requests import Stats
from batchyard.store.step_times import StepTimes
from support.local_api import jsonl, refusal

ROWS = [{"prompt": "Hello", "number": number} for number in range(60)]


@pytest.fixture
def settings(embedded):
    return embedded


def lines(api, job):
    return [*map(json.loads, api.export(job, shape="columns").splitlines())]


def inputs(api):
    shards = [ROWS[:2], ROWS[2:40], ROWS[40:]]
    yield {"inputs": ROWS}
    yield {"input_file_id": api.upload(jsonl(ROWS))}
    yield {"input_file_ids": [api.upload(jsonl(rows), f"{at}.jsonl") for at, rows in enumerate(shards)]}


@pytest.mark.parametrize("option", ["limit", "sample"])
def test_a_trial_gives_the_answers_of_the_whole_job_and_foretells_its_tokens(api, option):
    params = {"seed": 3, "temperature": 1}
    whole = api.ran(inputs=ROWS, params=params)
    expected, chosen = lines(api, whole), set()
    for given in inputs(api):
        trial = api.ran(**given, params=params, **{option: 6})
        indices = [line["index"] for line in lines(api, trial)]
        assert lines(api, trial) == [expected[index] for index in indices]
        estimate = trial["estimate"]
        assert (trial["request_counts"]["total"], estimate["rows"], estimate["cut_off"]) == (6, 60, 0)
        assert all(estimate[name] == whole["usage"][name] for name in ("input_tokens", "output_tokens"))
        chosen.add(tuple(indices))
    [indices] = chosen
    assert (indices == tuple(range(6))) == (option == "limit")
    assert whole["estimate"] is None


def test_a_sample_is_spread_evenly_and_changes_only_with_a_seed_that_is_given(api):
    jobs = [api.ran(inputs=ROWS, sample=6, params=params) for params in ({}, {"max_tokens": 3}, {"seed": 1})]
    first, second, third = ([line["index"] for line in lines(api, job)] for job in jobs)
    assert first == second != third
    assert [index // 10 for index in first] == [index // 10 for index in third] == [*range(6)]


def test_a_trial_tells_the_shares_cut_off_and_failed(api):
    bodies = [{"prompt": "a", "max_tokens": 2}] * 2 + [{"prompt": "a"}, {"prompt": "a", "n": 0}]
    estimate = api.ran(inputs=[{"body": body} for body in bodies], sample=100)["estimate"]
    assert (estimate["rows"], estimate["cut_off"], estimate["failed"]) == (4, 0.5, 0.25)


def test_an_answer_that_its_schema_needed_whole_counts_as_cut_off(api):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    estimate = api.ran(schema=schema, params={"max_tokens": 2}, limit=1)["estimate"]
    assert (estimate["cut_off"], estimate["failed"]) == (1, 1)


def test_a_retry_of_a_trial_stays_within_it(api):
    for given in inputs(api):
        job = api.planned(api.submit(**given, sample=6).json()["id"])
        api.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
        retried = api.finished(api.post(f"/v1/jobs/{job['id']}/retry").raise_for_status().json()["id"])
        assert [line["index"] for line in lines(api, retried)] == [line["index"] for line in lines(api, job)]
        assert retried["request_counts"]["completed"] == 6


@pytest.mark.parametrize("options", [{"limit": 0}, {"sample": -1}, {"limit": 1, "sample": 1}])
def test_a_trial_of_no_rows_or_of_both_kinds_is_refused(api, options):
    assert next(iter(options)) in refusal(api.submit(**options))["message"]


def simulated(lengths, capacity):
    """An engine whose step takes 10 ms, and 0.05 ms more for each sequence."""
    waiting, running, stats, steps = list(lengths), [], Stats(), []
    while waiting or running:
        while waiting and len(running) < capacity:
            running.append(waiting.pop())
        size, running = len(running), [left - 1 for left in running if left > 1]
        load = {"running": len(running), "waiting": len(waiting), "capacity": capacity}
        before, stats = stats, Stats(generated_tokens=stats.generated_tokens + size, **load)
        steps.append(StepTimes.of_step(0.01 + 0.00005 * size, before, stats))
    return StepTimes.of(steps)


@pytest.mark.parametrize("capacity", [128, 512])
def test_the_estimate_allows_for_a_trials_empty_seats_and_its_tail(capacity):
    draw = random.Random(0)
    lengths = [min(1 + int(draw.expovariate(1 / 60)), 400) for _ in range(200)]
    trial, whole = simulated(lengths, capacity), simulated(lengths * 50, capacity)
    assert trial.seconds * 50 > 2 * whole.seconds
    assert trial.seconds_for(50) == pytest.approx(whole.seconds, rel=0.05)
