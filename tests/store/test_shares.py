"""What a worker is given: between owners, within its budgets, and of shards whose claims were lost."""

from collections import Counter
from dataclasses import replace

from batchyard.api.intake import tier_of
from batchyard.store import leases, shares, tables
from support.yard import SPEC, WRITER, indices, work_on


def owners(claimed):
    return Counter(lease.job.owner for lease in claimed)


def test_owners_share_a_worker_equally_whatever_their_priorities_and_numbers_of_jobs(yard):
    for _ in range(5):
        yard.submit(40, owner="loud", priority=1_000_000)
    yard.submit(40, owner="quiet", priority=-5)
    assert owners(yard.claim(32)) == {"loud": 4, "quiet": 4}


def test_owners_take_turns_on_a_worker_that_holds_one_shard(yard):
    for owner in ("a", "b", "c"):
        yard.submit(40, owner=owner)
    assert owners(lease for _ in range(9) for lease in yard.claim()) == {"a": 3, "b": 3, "c": 3}


def test_room_that_comes_free_goes_to_the_owner_who_holds_least(yard):
    yard.submit(80, owner="slow")
    held = yard.claim(16)
    yard.submit(80, owner="quick")
    assert yard.claim(16, held=held) == []
    assert owners(yard.claim(16, held=held[2:])) == {"quick": 2}


def test_a_key_that_outranks_gets_into_a_full_worker_and_can_also_give_way(yard):
    yard.submit(40, owner="usual")
    held = yard.claim(8)
    yard.submit(8, owner="patient", priority=-1, tier=tier_of(-1, outranks=True))
    yard.submit(8, owner="chief", priority=1, tier=tier_of(1, outranks=True))
    assert owners(yard.claim(8, held=held)) == {"chief": 2}
    assert [lease.job.owner for lease in yard.claim(100)] == ["usual"] * 8 + ["patient"] * 2


def test_a_claim_is_bounded_by_sequences_so_a_job_with_a_large_n_keeps_nobody_waiting(yard):
    yard.submit(30, replace(SPEC, params={"n": 8}))
    assert len(indices(*yard.claim(16))) == 2
    small = yard.submit(1)
    assert small.id in [lease.job.id for lease in yard.claim(17)]


def test_a_claim_is_bounded_by_bytes(yard):
    yard.submit([{"prompt": "Hi", "page": "x" * 600_000}] * 6)
    held = yard.claim(1000, room_bytes=1_000_000)
    assert [indices(lease) for lease in held] == [[0], [1]]
    assert yard.claim(1000, held=held, room_bytes=1_000_000) == []


def test_lost_claims_isolate_a_shard_then_its_rows_while_others_go_on(yard):
    yard.submit(8)
    for _ in range(shares.SUSPECT):
        assert indices(*yard.claim(8)) == list(range(8))
        yard.expire_leases()
    healthy = yard.submit(4)
    claimed = yard.claim(100)
    assert [(lease.job.id == healthy.id, len(lease.rows)) for lease in claimed] == [(False, 4), (True, 4)]
    assert yard.claim(100, held=claimed) == []
    yard.answer(claimed[1])
    yard.expire_leases()
    [single] = yard.claim(100)
    assert (indices(single), yard.count(tables.shards)) == ([0], 5)
    yard.expire_leases()
    yard.submit(4)
    [alone] = yard.claim(100)
    assert (indices(alone), alone.shard.attempts, yard.claim(100, held=[alone])) == ([0], shares.ALONE, [])
    yard.expire_leases()
    [alone] = yard.claim(100)  # it never started, so that did not count
    leases.count_attempt(yard.database, alone)
    yard.expire_leases()
    assert yard.claim(1)[0].shard.attempts == shares.EXHAUSTED


def test_a_short_worker_passes_on_only_the_rows_that_it_cannot_finish(yard):
    rows = [{"prompt": "fits"}, {"prompt": "x" * 50}, {"prompt": "its answer does not"}]
    spec, short = replace(SPEC, params={"seed": 1}), replace(WRITER, max_length=24)
    unbroken = yard.run(yard.submit(rows, spec))
    job = yard.submit(rows, spec)
    yard.commit(work_on(yard.settings, yard.claim(8, short), short.max_length))
    assert (yard.job(job).completed, yard.claim(8, short)) == (1, [])
    assert indices(*yard.claim(8, replace(WRITER, max_length=30))) == [2]
    yard.expire_leases()
    assert yard.run(job).tallies == unbroken.tallies
