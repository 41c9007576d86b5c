from collections import Counter

from batchyard.store import leases as store
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.yard import indices


def serve_one(yard):
    """The id of the job whose shard is next, or None."""
    leases = yard.claim()
    yard.answer(*leases)
    return leases[0].job.id if leases else None


def test_a_higher_priority_goes_first_whenever_it_came(yard):
    low, usual, high = (yard.submit(8, priority=priority).id for priority in (-1, 0, 5))
    assert list(iter(lambda: serve_one(yard), None)) == [high, high, usual, usual, low, low]


def test_a_small_job_overtakes_a_huge_one_midway(yard):
    huge = yard.submit(400).id
    assert {serve_one(yard) for _ in range(20)} == {huge}
    small = yard.submit(3).id
    assert small in [serve_one(yard) for _ in range(3)]


def test_an_endless_stream_of_small_jobs_does_not_starve_a_huge_one(yard):
    huge = yard.submit(400).id
    served = []
    for _ in range(40):
        yard.submit(1)
        served.append(serve_one(yard))
    assert huge in served[-10:]


def test_two_large_jobs_alternate_though_one_came_late(yard):
    early = yard.submit(200).id
    for _ in range(20):
        serve_one(yard)
    late = yard.submit(200).id
    assert Counter(serve_one(yard) for _ in range(21)) == {early: 11, late: 10}


def test_one_claim_fills_a_batch_from_many_small_jobs(yard):
    submitted = [yard.submit(1).id for _ in range(12)]
    assert [lease.job.id for lease in yard.claim(10)] == submitted[:10]


def test_a_full_worker_takes_only_what_is_more_urgent_than_its_rows(yard):
    yard.submit(8)
    held = yard.claim(8)
    yard.submit(8)
    assert yard.claim(8, held=held) == []
    urgent = yard.submit(20, priority=1)
    assert [lease.job.id for lease in yard.claim(8, held=held)] == [urgent.id] * 2


ACTIONS = st.tuples(st.integers(1, 10), st.integers(0, 2)) | st.sampled_from(["claim", "answer", "release"])


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(ACTIONS, min_size=5, max_size=20))
def test_no_row_is_leased_twice_or_ahead_of_a_higher_priority(yard, actions):
    waiting, held = {}, []  # (job, row) -> priority
    for action in actions:
        if isinstance(action, tuple):
            job = yard.submit(action[0], priority=action[1])
            waiting |= {(job.id, index): job.terms.priority for index in range(job.total)}
        elif action == "claim":
            leases = yard.claim(6)
            assert len(indices(*leases)) >= min(6, len(waiting))
            for lease in leases:
                assert lease.job.terms.priority == max(waiting.values())
                for index in indices(lease):
                    del waiting[lease.job.id, index]
            held += leases
        elif held and action == "answer":
            yard.answer(held.pop(0))
        elif held:
            lease = held.pop()
            store.release(yard.database, {lease: 0})
            waiting |= {(lease.job.id, index): lease.job.terms.priority for index in indices(lease)}
    rest = yard.claim(1000)
    assert sorted((lease.job.id, index) for lease in rest for index in indices(lease)) == sorted(waiting)
    yard.answer(*held, *rest)
