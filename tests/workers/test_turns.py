"""Which model a worker loads next: case by case, and over simulated days."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from batchyard.store.job_records import CALL_TIER
from batchyard.store.listings import Demand
from batchyard.workers.turns import Choice, Turns, Visit


def job(name, owner="ann", priority=0, tier=0, waited=10, sequences=1000, **changes):
    demand = Demand(name, ord(name), owner, tier, -priority, sequences, 0, waited, waited)
    return replace(demand, **changes)


def turns(*demands, **workers):
    return Turns(demands, dict.fromkeys("abc", 0) | workers)


def busy(seconds, load_seconds=10):
    return Visit("a", load_seconds, seconds, None)


@pytest.mark.parametrize(
    ("first", "other"),
    [
        (job("b", waited=20), job("a")),
        (job("b", priority=1), job("a", waited=99)),
        (job("b", waited=20), job("a", owner="bob", priority=9)),
        (job("b", owner="bob", tier=-1), job("a", waited=99)),
        (job("b", tier=CALL_TIER, waited=0), job("a", tier=-9)),
        (job("b", waited=1200), job("a", tier=CALL_TIER)),
    ],
    ids=["longest wait", "priority", "another's priority", "outranking key", "call", "starving"],
)
def test_a_free_worker_loads_the_most_urgent(first, other):
    assert turns(first, other).first().name == turns(other, first).first().name == "b"


def test_a_model_gets_a_second_worker_only_for_work_that_its_first_will_not_soon_take():
    assert turns(job("a"), a=1).first() == Choice("a")
    assert turns(job("a", waited=99), job("b"), a=1).first() == Choice("b")
    assert turns(job("a", sequences=1, length=9000), a=1).first() == Choice("a")
    for slight in (job("a", sequences=100), job("a", waited=1), job("a", tier=CALL_TIER)):
        assert turns(slight, a=1).first() is None
    assert turns(job("a", sequences=0)).first() is None


@pytest.mark.parametrize(
    ("rival", "workers", "load_seconds", "kept_seconds"),
    [
        (job("b"), {}, 10, 300),
        (job("b"), {}, 100, 1000),
        (job("b", priority=1), {}, 10, 40),
        (job("b", tier=CALL_TIER), {}, 100, 400),
        (job("b"), {"a": 1}, 10, 40),
        (job("b", priority=-1, waited=1200), {}, 10, 300),
    ],
)
def test_a_busy_model_stays_a_while(rival, workers, load_seconds, kept_seconds):
    waiting = turns(job("a"), rival, **workers)
    assert waiting.after(busy(kept_seconds - 1, load_seconds)) is None
    assert waiting.after(busy(kept_seconds, load_seconds)).name == "b"


@pytest.mark.parametrize(
    ("rival", "workers"),
    [
        (job("b", priority=-1), {}),
        (job("b"), {"b": 1}),
        (job("b"), {"a": 1, "b": 1}),
        (job("b", job=ord("a"), waited=9999), {}),
    ],
    ids=["less urgent", "served already", "in balance", "the same job's next stage"],
)
def test_a_busy_model_is_not_given_up_for_nothing(rival, workers):
    assert turns(job("a"), rival, **workers).after(busy(9999)) is None


def test_an_idle_model_gives_way_after_a_moment():
    waiting = turns(job("b", priority=-9))
    assert [waiting.after(Visit("a", 10, 3, idle)) for idle in (1, 2)] == [None, Choice("b")]
    assert turns().after(Visit("a", 10, 99, 99)) is None


def test_urgent_work_waits_behind_one_starving_model_at_most():
    waiting = turns(job("a"), job("b", waited=9999), job("c", tier=CALL_TIER))
    assert waiting.after(busy(40)) == Choice("b", rescue=True)
    assert waiting.after(replace(busy(40), rescue=True)) == Choice("c")


@pytest.mark.parametrize("seed", range(5))
def test_under_endless_work_of_shifting_urgency_no_model_starves_and_loading_takes_a_fifth_at_most(seed):
    dice, names = random.Random(seed), "abcdef"
    loads = {name: dice.randrange(5, 60, 5) for name in names}
    served_at, seconds = dict.fromkeys(names, 0), Counter()
    now, visit, longest_wait = 0, None, 0
    while now < 40_000:
        tiers = {name: dice.choice([0, -1, CALL_TIER]) for name in names[:3]}
        demands = [job(name, tier=tiers.get(name, 0), waited=now - served_at[name]) for name in names]
        waiting = Turns(demands, dict.fromkeys(names, 0))
        if choice := waiting.after(visit) if visit else waiting.first():
            visit = Visit(choice.name, loads[choice.name], 0, None, choice.rescue)
            now += visit.load_seconds
            seconds["loading"] += visit.load_seconds
        now, visit = now + 5, replace(visit, seconds=visit.seconds + 5)
        longest_wait = max(longest_wait, now - min(served_at.values()))
        served_at[visit.name] = now
        seconds[visit.name] += 5
    assert longest_wait < 1200 + 2 * len(names) * 300
    assert seconds["loading"] <= now / 5 + 60
    assert seconds["a"] + seconds["b"] + seconds["c"] > seconds["d"] + seconds["e"] + seconds["f"]
