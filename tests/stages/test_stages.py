"""A row's way from stage to stage, with best-of-n as the recipe."""

import hashlib
import json
from dataclasses import replace

from batchyard.exports.lines import result_lines
from batchyard.exports.reading import Results
from batchyard.stages.operations import seed_of
from batchyard.store import jobs, models, tables
from support.stand_in import StandIn
from support.yard import BEST_OF_N, JUDGE, OWNER, SPEC, WRITER, indices

SEEDED = replace(BEST_OF_N, params={"n": 2, "seed": 1})


def choices(yard, job):
    lines = map(json.loads, result_lines(Results(yard.database, yard.job(job), yard.settings)))
    return {line["index"]: line["response"]["body"].get("choices") for line in lines if line["response"]}


def test_the_first_stage_has_the_seeds_of_a_plain_job_and_each_other_its_own():
    assert seed_of(7, 3, 0, 0) == int.from_bytes(hashlib.sha256(b"7:3").digest()[:8]) >> 1
    assert len({seed_of(7, 3, stage, ask) for stage in range(3) for ask in range(3)}) == 9


def test_records_wait_on_the_next_models_queue_through_a_crash_of_either_stage(yard):
    job = yard.submit([{"prompt": "a"}, {"other": 1}, {"prompt": "c"}], SEEDED)
    first_stage = yard.work(*yard.claim(100))
    for _ in range(2):
        assert yard.commit(first_stage) == []
    assert yard.claim() == []
    yard.claim(worker=JUDGE)
    yard.expire_leases()
    scoring = yard.claim(100, JUDGE)
    assert indices(*scoring) == [0, 2]
    [job] = yard.commit(yard.work(*scoring))
    assert (job.status, job.completed, job.failed, yard.count(tables.records)) == ("completed", 2, 1, 0)
    assert [tally[:2] for tally in job.tallies] == [(2, 1), (2, 0), (2, 0)]


def test_each_stage_counts_the_tokens_that_it_would_as_a_job_of_its_own(yard):
    best, sampled = (
        yard.run(yard.submit(3, replace(SEEDED, kind=kind))) for kind in ("best_of_n", "generation")
    )
    rows = [
        {"prompt": f"row {index}", "responses": [choice["text"] for choice in found]}
        for index, found in choices(yard, sampled).items()
    ]
    scored = yard.run(yard.submit(rows, replace(SPEC, kind="reward", model="judge", endpoint="/v1/rewards")))
    assert best.tallies[:2] == [*sampled.tallies, *scored.tallies]
    assert best.tallies[1].input_tokens > 0


def test_rows_that_come_one_by_one_fill_the_next_stages_shards(yard):
    yard.submit(6, SEEDED)
    for outcome in yard.work(*yard.claim(100)):
        yard.commit([outcome])
    assert [indices(lease) for lease in yard.claim(100, JUDGE)] == [[0, 1], [2, 3], [4, 5]]


def test_a_retry_starts_each_row_at_the_stage_that_it_had_reached(yard):
    unbroken = choices(yard, yard.run(yard.submit(6, SEEDED)))
    old = yard.submit(6, SEEDED)
    yard.commit(yard.work(*yard.claim(8)))
    yard.answer(*yard.claim(4, JUDGE), failing={0, 1})
    jobs.cancel(yard.database, OWNER, old.id)
    new = yard.intake.retry(OWNER, old.id)
    yard.plan()
    assert (indices(*yard.claim(100)), indices(*yard.claim(100, JUDGE))) == ([4, 5], [0, 1, 2, 3])
    yard.expire_leases()
    assert choices(yard, yard.run(new)) == unbroken


def test_a_retry_keeps_no_work_of_a_model_that_has_been_replaced(yard):
    old = yard.submit(2, SEEDED)
    yard.commit(yard.work(*yard.claim(8)))
    jobs.cancel(yard.database, OWNER, old.id)
    half = StandIn(dtype="bfloat16").info
    models.register(yard.database, "writer", half, {})
    yard.intake.retry(OWNER, old.id)
    yard.plan()
    assert yard.claim(100, JUDGE) == []
    assert indices(*yard.claim(100, replace(WRITER, fingerprint=half.fingerprint))) == [0, 1]
