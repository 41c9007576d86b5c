from dataclasses import replace

import pytest
from batchyard.engine.model_info import EngineOptions, ModelError
from batchyard.protocol.errors import RequestError
from batchyard.store import jobs, models, workers
from batchyard.store.workers import Worker, WorkerStats
from support.releases import record_as_first_release
from support.stand_in import StandIn
from support.yard import OWNER, WRITER

HALF = StandIn(dtype="bfloat16").info


def test_another_dtype_is_refused_while_the_model_has_unfinished_jobs(yard):
    yard.submit(1)
    models.register(yard.database, "writer", StandIn().info, {})
    with pytest.raises(ModelError, match="unfinished jobs that began with dtype float32"):
        models.register(yard.database, "writer", HALF, {})


def test_best_of_n_pins_its_reward_model_from_the_start(yard):
    yard.best_of_n(1)
    with pytest.raises(ModelError, match="unfinished jobs"):
        models.register(yard.database, "judge", StandIn("reward", dtype="bfloat16").info, {})


def test_a_worker_whose_model_was_replaced_gets_no_more_rows(yard):
    assert workers.beat(yard.database, WRITER, WorkerStats(), 60)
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
    with pytest.raises(RequestError, match="live worker"):
        models.remove(yard.database, "writer")
    workers.leave(yard.database, WRITER)
    with pytest.raises(RequestError, match="unfinished jobs"):
        models.remove(yard.database, "writer")
    jobs.cancel(yard.database, OWNER, job.id)
    models.remove(yard.database, "writer")
    with pytest.raises(RequestError, match=r"the served models are: judge$") as refusal:
        yard.submit(1)
    assert refusal.value.status_code == 404


def test_options_left_open_stay_as_they_were_only_while_jobs_are_unfinished(yard):
    options = EngineOptions("folder", dtype="float16")
    job = yard.submit(1)
    kept = replace(options, backend="packed", max_model_len=4096)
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
    with pytest.raises(ModelError, match=next(iter(reading))):
        models.register(yard.database, "writer", after, {})
    record_as_first_release(yard.database, "writer")
    models.register(yard.database, "writer", after, {})
    assert ", ".join(reading) in caplog.text
    assert len(yard.claim(worker=Worker("worker_3", "writer", after.fingerprint, 4096))) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"revision": "other"},
        {"backend": "padded"},
        {"max_length": 9},
        {"route": "query"},
        {"template_hash": "other"},
        {"stop_token_ids": [1]},
    ],
)
def test_an_upgrade_does_not_let_another_model_into_a_job(yard, change):
    yard.submit(1)
    record_as_first_release(yard.database, "writer")
    with pytest.raises(ModelError, match=f"began with {next(iter(change))} "):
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
