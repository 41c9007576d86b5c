import pytest
from batchyard.engine.model_info import ModelError
from batchyard.protocol.errors import RequestError
from batchyard.store import jobs, models, workers
from batchyard.store.workers import Worker, WorkerStats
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
    assert len(yard.claim(worker=Worker("worker_3", "writer", HALF.fingerprint))) == 1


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
