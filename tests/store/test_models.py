from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest
from batchyard.engine.model_info import EngineOptions
from batchyard.store import jobs, models, workers
from batchyard.store.errors import Conflict, NotFound
from batchyard.store.workers import Worker, WorkerStats
from support.releases import record_as_first_release
from support.stand_in import StandIn, tokenizer_files
from support.yard import OWNER, WRITER

HALF = StandIn(dtype="bfloat16").info


def test_another_dtype_is_refused_while_the_model_has_unfinished_jobs(yard):
    yard.submit(1)
    models.register(yard.database, "writer", StandIn().info, {})
    with pytest.raises(Conflict, match="unfinished jobs that began with dtype float32"):
        models.register(yard.database, "writer", HALF, {})


def test_best_of_n_pins_its_reward_model_from_the_start(yard):
    yard.best_of_n(1)
    with pytest.raises(Conflict, match="unfinished jobs"):
        models.register(yard.database, "judge", StandIn("reward", dtype="bfloat16").info, {})


def test_a_worker_whose_model_was_replaced_gets_no_more_rows(yard):
    assert workers.beat(yard.database, WRITER, WorkerStats(), -1)
    models.register(yard.database, "writer", HALF, {"tokenizer.json": b"new"})
    job = yard.submit(1)
    assert job.provenance["writer"]["dtype"] == "bfloat16"
    assert models.tokenizer_files(yard.database, "writer") == {"tokenizer.json": b"new"}
    assert yard.claim() == []
    assert not workers.beat(yard.database, WRITER, WorkerStats(), 60)
    assert models.require(yard.database, "writer").live_workers == 0
    assert len(yard.claim(worker=Worker("worker_3", "writer", HALF.fingerprint, 4096))) == 1


def test_a_model_is_removed_only_when_nothing_uses_it(yard):
    job = yard.submit(1)
    workers.beat(yard.database, WRITER, WorkerStats(), 60)
    with pytest.raises(Conflict, match="live worker"):
        models.remove(yard.database, "writer")
    workers.leave(yard.database, [WRITER])
    with pytest.raises(Conflict, match="unfinished jobs"):
        models.remove(yard.database, "writer")
    jobs.cancel(yard.database, OWNER, job.id)
    models.remove(yard.database, "writer")
    with pytest.raises(NotFound, match=r"the served models are: judge$") as refusal:
        yard.submit(1)
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")


def test_options_left_open_stay_as_they_were_only_while_jobs_are_unfinished(yard):
    options, begun = EngineOptions("folder", dtype="float16"), replace(StandIn().info, set_length=4096)
    models.register(yard.database, "writer", begun, tokenizer_files())
    job = yard.submit(1)
    kept = replace(options, max_model_len=4096)
    assert models.resuming(yard.database, "writer", EngineOptions("folder")) == replace(kept, dtype="float32")
    assert models.resuming(yard.database, "writer", EngineOptions("folder"), begun) == EngineOptions("folder")
    assert models.resuming(yard.database, "writer", options) == kept
    assert models.resuming(yard.database, "judge", options) == options
    assert models.resuming(yard.database, "unheard-of", options) == options
    jobs.cancel(yard.database, OWNER, job.id)
    assert models.resuming(yard.database, "writer", options) == options


@pytest.mark.parametrize(
    "reading",
    [
        {"stop_texts": ["\n\n"]},
        {"sampling_defaults": {"top_k": 5}},
        {"input_format": "flat", "add_special_tokens": False},
        {"template_hash": "found"},
    ],
)
def test_an_earlier_versions_job_goes_on_when_more_of_the_models_files_is_read(yard, reading, caplog):
    before = replace(StandIn().info, template_hash=None)
    after = replace(before, **reading)
    models.register(yard.database, "writer", before, {})
    yard.submit(1)
    with pytest.raises(Conflict, match=next(iter(reading))):
        models.register(yard.database, "writer", after, {})
    record_as_first_release(yard.database, "writer")
    models.register(yard.database, "writer", after, {})
    assert ", ".join(reading) in caplog.text
    assert len(yard.claim(worker=Worker("worker_3", "writer", after.fingerprint, 4096))) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"revision": "other"},
        {"dtype": "float16"},
        {"max_length": 9},
        {"route": "query"},
        {"template_hash": "other"},
        {"stop_token_ids": [1]},
    ],
)
def test_an_upgrade_does_not_let_another_model_into_a_job(yard, change):
    yard.submit(1)
    record_as_first_release(yard.database, "writer")
    with pytest.raises(Conflict, match=f"began with (no )?{next(iter(change))}[ ,]"):
        models.register(yard.database, "writer", replace(StandIn().info, **change), {})


def test_a_fact_that_changes_no_answer_is_recorded_and_stops_no_worker(yard):
    yard.submit(1)
    workers.beat(yard.database, WRITER, WorkerStats(), 60)
    models.register(yard.database, "writer", replace(StandIn().info, unapplied=["num_beams"]), {})
    model = models.require(yard.database, "writer")
    assert (model.info.unapplied, model.live_workers) == (["num_beams"], 1)


def test_a_model_is_as_long_as_its_longest_live_worker(yard):
    def lengths():
        with yard.database.read() as connection:
            pinned = models.pin(connection, "writer")
        return {pinned.max_length, models.require(yard.database, "writer").info.max_length}

    workers.beat(yard.database, replace(WRITER, id="dead", max_length=9000), WorkerStats(), -1)
    assert lengths() == {StandIn().info.max_length}
    workers.beat(yard.database, replace(WRITER, id="small", max_length=100), WorkerStats(), 60)
    assert lengths() == {100}
    workers.beat(yard.database, replace(WRITER, id="large", max_length=8000), WorkerStats(), 60)
    assert lengths() == {8000}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dtype": "float16"}, "dtype float32, but this worker has dtype float16;"),
        ({"set_length": 99}, "no --max-model-len, but this worker has --max-model-len 99;"),
        ({"own_code": True}, "no --trust-remote-code, but this worker has --trust-remote-code;"),
        ({"revision": "new", "stop_texts": ["."]}, "revision stand-in, but this worker has revision new;"),
    ],
)
def test_the_first_workers_identity_stands_from_the_moment_that_it_registers(yard, change, named):
    models.register(yard.database, "writer", StandIn().info, {}, (WRITER, 60))
    with pytest.raises(models.Taken, match=named):
        models.register(yard.database, "writer", replace(StandIn().info, **change), {})
    assert models.require(yard.database, "writer").info == StandIn().info
    assert models.tokenizer_files(yard.database, "writer") == tokenizer_files()
    assert workers.beat(yard.database, WRITER, WorkerStats(), 60)


def test_of_unlike_workers_that_register_at_once_exactly_one_stands(yard):
    def join(length):
        info = replace(StandIn().info, set_length=length)
        worker = Worker(f"worker_{length}", "new", info.fingerprint, length)
        with suppress(models.Taken):
            models.register(yard.database, "new", info, {"tokenizer.json": b"%d" % length}, (worker, 60))
            return length

    with ThreadPoolExecutor(6) as pool:
        (winner,) = filter(None, pool.map(join, range(1, 7)))
    assert models.require(yard.database, "new").info.set_length == winner
    assert models.tokenizer_files(yard.database, "new") == {"tokenizer.json": b"%d" % winner}


def test_a_worker_of_another_capacity_joins_a_running_job(yard):
    yard.submit(1)
    workers.beat(yard.database, WRITER, WorkerStats(), 60)
    small = replace(StandIn().info, backend="padded", max_length=256)
    models.register(yard.database, "writer", small, {}, (Worker("s", "writer", small.fingerprint, 256), 60))
    model = models.require(yard.database, "writer")
    assert (model.live_workers, model.info.max_length) == (2, 4096)
    assert len(yard.claim()) == 1


def test_a_first_release_job_needs_a_worker_that_holds_its_length(yard):
    yard.submit(1)
    record_as_first_release(yard.database, "writer", revision="old", backend="padded")
    options = models.resuming(yard.database, "writer", EngineOptions("folder"))
    assert options == EngineOptions("folder", dtype="float32", former_revision="old")
    short = replace(StandIn().info, max_length=256, former_revision="old")
    with pytest.raises(Conflict, match="began with max_length 4096, but this worker has max_length 256;"):
        models.register(yard.database, "writer", short, {})
    assert models.resuming(yard.database, "writer", options, short) == replace(options, max_model_len=4096)
    models.register(yard.database, "writer", replace(short, max_length=4096, set_length=4096), {})
    assert models.require(yard.database, "writer").info.revision == "stand-in"
