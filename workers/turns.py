"""Which listed model a worker loads, and when it gives one up for another. Nothing here reads a clock.

Work is as urgent as it is within one model's queue: by tier, and within an owner's own jobs by priority.
Models that are equally urgent share the workers equally, and take turns if there are too few.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..store.job_records import CALL_TIER
from ..store.listings import Demand

TURN_SECONDS = 300.0
TURN_LOADS = 10  # a turn lasts at least this many of the model's loads
LEAST_LOADS = 4  # and this many, if more urgent work cuts it short
STARVED_TURNS = 4  # a model that has waited this long goes ahead of more urgent ones
LINGER_SECONDS = 2.0  # an idle model's next rows may be on their way
HELP_SEQUENCES = 256  # for each of a model's workers: with more waiting, it is worth loading it once more
HELP_SECONDS = 5.0  # if they have waited this long


@dataclass(frozen=True, slots=True)
class Visit:
    """A worker's time with the model that it has."""

    name: str
    load_seconds: float
    seconds: float  # since the load
    idle_seconds: float | None  # None while it holds rows
    rescue: bool = False  # it was loaded because it starved


@dataclass(frozen=True, slots=True)
class Choice:
    name: str
    rescue: bool = False


class _Standing(NamedTuple):
    """The least goes first."""

    tier: int
    outranked: bool  # each of its jobs' owners has a job of higher priority
    workers: int


@dataclass(frozen=True, slots=True)
class Turns:
    demands: Sequence[Demand]  # of the models that this worker can load, and of the one that it has
    workers: Mapping[str, int]  # of each, beside this one
    turn_seconds: float | None = None

    def first(self) -> Choice | None:
        """For a worker with no model."""
        return self._choose(self._wanting(self.demands), may_rescue=True)

    def after(self, visit: Visit) -> Choice | None:
        """None while the worker should keep its model."""
        own = [demand for demand in self.demands if demand.name == visit.name]
        rivals = self._wanting([demand for demand in self.demands if demand.name != visit.name])
        if visit.idle_seconds is not None:
            lingers = visit.idle_seconds < min(LINGER_SECONDS, visit.load_seconds)
            return None if lingers else self._choose(rivals, may_rescue=True)
        if not self.workers[visit.name]:  # a job that needs both models gains nothing by an early change
            begun = {demand.job for demand in own}
            rivals = [demand for demand in rivals if demand.job not in begun]
        if not (own and rivals) or visit.seconds < self.least_seconds(visit):
            return None
        standings = self._standings([*own, *rivals])
        present, best = standings.pop(visit.name), min(standings.values())
        if visit.seconds < self._whole_seconds(visit):
            # Never two rescues in a row, or urgent work could wait behind every model that starves.
            return self._choose(rivals, may_rescue=not visit.rescue) if best < present else None
        yields = best < present or (best == present and not best.workers) or self._starved(rivals)
        return self._choose(rivals, may_rescue=True) if yields else None

    def least_seconds(self, visit: Visit) -> float:
        """Before then, a busy model is never given up."""
        return min(LEAST_LOADS * visit.load_seconds, self._whole_seconds(visit))

    def _whole_seconds(self, visit: Visit) -> float:
        return self.turn_seconds or max(TURN_SECONDS, TURN_LOADS * visit.load_seconds)

    def _wanting(self, demands: Sequence[Demand]) -> list[Demand]:
        """Leaves out the work that a model's other workers will soon have taken."""
        waiting = [demand for demand in demands if demand.sequences]
        backlog = dict.fromkeys(self.workers, 0)
        for demand in waiting:
            if demand.tier != CALL_TIER and demand.age_seconds >= HELP_SECONDS:
                backlog[demand.name] += demand.sequences
        return [
            demand
            for demand in waiting
            if not (workers := self.workers[demand.name])
            or demand.length  # which one of them could not hold
            or (demand.tier != CALL_TIER and backlog[demand.name] > HELP_SEQUENCES * workers)
        ]

    def _choose(self, demands: Sequence[Demand], may_rescue: bool) -> Choice | None:
        standings = self._standings(demands)
        longest_first = sorted(demands, key=lambda demand: (-demand.unserved_seconds, demand.job))
        if (best := min(longest_first, key=lambda demand: standings[demand.name], default=None)) is None:
            return None
        starved = self._starved(longest_first) if may_rescue else None
        return Choice(starved.name, True) if starved and starved.name != best.name else Choice(best.name)

    def _starved(self, demands: Sequence[Demand]) -> Demand | None:
        limit = STARVED_TURNS * (self.turn_seconds or TURN_SECONDS)
        unserved = (demand for demand in demands if not self.workers[demand.name])
        return next((demand for demand in unserved if demand.unserved_seconds >= limit), None)

    def _standings(self, demands: Sequence[Demand]) -> dict[str, _Standing]:
        in_order = sorted(demands, key=lambda demand: (demand.tier, demand.rank))
        highest: dict[str, tuple[int, int]] = {}
        standings: dict[str, _Standing] = {}
        for demand in in_order:
            place = demand.tier, demand.rank
            outranked = highest.setdefault(demand.owner, place) < place
            standing = _Standing(demand.tier, outranked, self.workers[demand.name])
            standings[demand.name] = min(standing, standings.get(demand.name, standing))
        return standings
