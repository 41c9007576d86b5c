"""The worker's loop, run in the test's own thread around a stand-in engine's process."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
from batchyard.api.calls import Calls
from batchyard.engine.model_info import EngineOptions
from batchyard.processes.tickets import Tickets
from batchyard.protocol.errors import RequestError
from batchyard.rows.results import unpack
from batchyard.settings import Settings
from batchyard.store import results, tables, workers
from batchyard.store.workers import WorkerStats
from batchyard.translation import Translator
from batchyard.workers.drain import Drain
from batchyard.workers.engine_process import EngineProcess
from batchyard.workers.held_rows import FROZEN_SECONDS, HeldRows
from sqlalchemy import event
from support.servers import wait_for
from support.stand_in import StandIn, tokenizer_files
from support.yard import JUDGE, OWNER, SPEC, WRITER


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path)


@contextmanager
def serving(yard, worker=WRITER, stand_in=None, **changes):
    """Gives the task that a ticket would start, and the batch."""
    settings, stand_in = yard.settings.model_copy(update=changes), stand_in or StandIn()
    start_engine = partial(EngineProcess, settings, EngineOptions(worker.model), stand_in)
    engine = start_engine()
    wait_for(lambda: engine.receive(0) or engine.started, "the engine")
    translator = Translator(worker.model, stand_in.info, tokenizer_files(), max_n=8)
    batch, stopping = HeldRows(settings, translator, engine, start_engine), threading.Event()
    try:
        yield partial(Drain(settings, yard.database, Tickets(settings), [worker], batch).run, stopping), batch
    finally:
        stopping.set()
        batch.close()


def bodies(yard, job):
    own = [result for result in yard.records(tables.results) if result.job == job.number]
    return [json.loads(unpack(result.body)) for result in own]


def texts(body):
    return [choice["text"] for choice in body["choices"]]


def test_the_batch_stays_full_across_shards_and_one_row_jobs(yard):
    for rows in [1] * 30 + [66]:
        yard.submit(rows)
    with serving(yard, stand_in=StandIn(capacity=16, step_seconds=0.2)) as (drain, batch):
        drain()
    assert yard.count(tables.results) == 96
    assert batch.engine.stats.steps <= 9  # 6 if all were full; a shard at a time would take 47


def test_a_jobs_seed_gives_copies_different_answers_and_a_rerun_the_same(yard):
    rows = [{"prompt": "same"}] * 3 + [{"body": {"prompt": "same", "seed": 5}}] * 2
    jobs = [yard.submit(rows, replace(SPEC, params=params)) for params in ({"seed": 1}, {"seed": 1}, {})]
    with serving(yard) as (drain, _):
        drain()
    first, again, unseeded = ([texts(body)[0] for body in bodies(yard, job)] for job in jobs)
    assert first == again
    assert len({*first[:3], *unseeded[:3]}) == 6
    assert len({*first[3:], *unseeded[3:]}) == 1


def test_bad_rows_and_one_that_hangs_the_engine_fail_alone(yard):
    job = yard.submit([{"prompt": "fine"}, 7, {"prompt": "x" * 5000}, {"prompt": "HANG"}])
    with serving(yard, hang_seconds=1) as (drain, batch):
        drain()
    codes = [body.get("error", {}).get("code") for body in bodies(yard, job)]
    assert codes == [None, "invalid_row", "context_length_exceeded", "engine_crashed"]
    assert batch.engine_restarts == 3  # twice with its neighbour, then alone


def test_a_result_too_large_to_store_fails_alone_and_large_ones_are_committed_apart(yard, monkeypatch):
    monkeypatch.setattr("batchyard.workers.drain.COMMIT_BYTES", 500)
    commit, sizes = results.commit, []

    def measured(database, outcomes, *rest):
        sizes.append(sum(outcome.size for outcome in outcomes))
        return commit(database, outcomes, *rest)

    monkeypatch.setattr(results, "commit", measured)
    job = yard.submit([{"body": {"prompt": ["fine"] * count}} for count in (1, 40, *[1] * 10)])
    with serving(yard, stand_in=StandIn(capacity=64), max_result_bytes=2000) as (drain, _):
        drain()
    assert (yard.job(job).completed, yard.job(job).failed) == (11, 1)
    assert "BATCHYARD_MAX_RESULT_BYTES" in bodies(yard, job)[1]["error"]["message"]
    assert max(sizes) <= 500 < sum(sizes)


def test_best_of_n_outlives_its_first_worker_and_picks_what_two_separate_jobs_pick(yard):
    rows, params = [{"prompt": f"question {index}"} for index in range(5)], {"n": 4, "seed": 3}
    best = yard.submit(rows, replace(SPEC, kind="best_of_n", params=params))
    sampled = yard.submit(rows, replace(SPEC, params=params))
    with serving(yard) as (drain, _):
        drain()
    assert (yard.job(best).status, bodies(yard, best)) == ("in_progress", [])

    candidates = list(map(texts, bodies(yard, sampled)))
    pairs = [row | {"responses": answers} for row, answers in zip(rows, candidates, strict=True)]
    scored = yard.submit(pairs, replace(SPEC, kind="reward", model="judge", endpoint="/v1/rewards"))
    with serving(yard, JUDGE, StandIn("reward")) as (drain, _):
        drain()
    for ranked, answers, scores in zip(bodies(yard, best), candidates, bodies(yard, scored), strict=True):
        expected = sorted(
            zip([entry["score"] for entry in scores["data"]], answers, strict=True), reverse=True
        )
        assert [(choice["score"], choice["message"]["content"]) for choice in ranked["choices"]] == expected
    assert yard.job(best).tallies[0].output_tokens == yard.job(sampled).tallies[0].output_tokens > 0


def test_results_wait_while_sqlite_has_no_room(yard, caplog):
    job = yard.submit(300)
    most_pages = 1  # SQLite takes this as the file's present size

    @event.listens_for(yard.database.engine, "checkout")
    def limit_size(connection, *_):
        connection.execute(f"PRAGMA max_page_count = {most_pages}")

    with ThreadPoolExecutor(1) as thread, serving(yard) as (drain, _):
        draining = thread.submit(drain)
        wait_for(lambda: any("disk is full" in getattr(record, "error", "") for record in caplog.records))
        assert yard.job(job).status == "in_progress"
        most_pages = 10**6
        draining.result(60)
    assert yard.job(job).completed == len(bodies(yard, job)) == 300


def test_a_worker_keeps_its_leases_while_a_row_is_slow_to_tokenize_and_gives_up_if_it_is_stuck(
    yard, monkeypatch
):
    yard.submit(1)
    let_go, stolen = threading.Event(), []

    def stuck(_, orders):
        yard.expire_leases()
        wait_for(lambda: yard.records(tables.shards)[0].lease_expires_at > 1, "the renewal")
        stolen.append(yard.claim())
        let_go.wait()

    monkeypatch.setattr(Translator, "prepare_all", stuck)
    with serving(yard, hang_seconds=3) as (drain, _), pytest.raises(TimeoutError, match="held the worker up"):
        drain()
    let_go.set()
    assert stolen == [[]]


def test_a_row_is_not_blamed_for_the_time_that_its_whole_worker_was_frozen(yard, monkeypatch):
    yard.submit(1)
    begun, let_go = threading.Event(), threading.Event()
    monkeypatch.setattr(Translator, "prepare_all", lambda *_: begun.set() or let_go.wait())
    with serving(yard, hang_seconds=0.5) as (_, held):
        held.add(*yard.claim())
        begun.wait()
        time.sleep(FROZEN_SECONDS + 0.1)  # in which nothing looks at the row
        held.check()
        with pytest.raises(TimeoutError, match="held the worker up"):
            wait_for(held.check)
    let_go.set()


def call(yard, prompt):
    return Calls(yard.intake).call(OWNER, "writer", "/v1/completions", {"prompt": prompt})


def test_a_call_goes_ahead_of_a_full_batch_and_leaves_nothing_behind(yard):
    job = yard.submit(1000, priority=1_000_000)
    workers.beat(yard.database, WRITER, WorkerStats(), 600)
    with ThreadPoolExecutor(1) as thread, serving(yard, stand_in=StandIn(step_seconds=0.3)) as (drain, _):
        thread.submit(drain)
        status_code, body = asyncio.run(call(yard, "now"))
        assert (status_code, len(texts(body)), yard.job(job).status) == (200, 1, "in_progress")
        wait_for(
            lambda: (yard.count(tables.jobs), yard.count(tables.rows)) == (1, 1000), "the call's removal"
        )


def test_a_call_that_nobody_answers_is_refused_or_times_out_and_is_removed(yard):
    yard.intake.settings = yard.settings.model_copy(update={"call_timeout_seconds": 0.3})
    for status_code in (503, 504):
        with pytest.raises(RequestError) as refusal:
            asyncio.run(call(yard, "anyone?"))
        assert refusal.value.status_code == status_code
        workers.beat(yard.database, WRITER, WorkerStats(), 600)
    wait_for(
        lambda: not any(map(yard.count, (tables.jobs, tables.rows, tables.shards))), "the call's removal"
    )
