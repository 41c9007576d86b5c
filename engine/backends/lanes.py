"""Several steppers that take turns, for models of one engine whose rows cannot share a step."""

from collections.abc import Mapping

from ..scheduling.sequences import Pending
from .stepper import Occupancy, Stepper


def in_lanes(steppers: Mapping[str | None, Stepper]) -> Stepper:
    """`steppers` are by the adapter's name, and may repeat."""
    return steppers[None] if len(set(steppers.values())) == 1 else _Lanes(steppers)


class _Lanes:
    def __init__(self, steppers: Mapping[str | None, Stepper]) -> None:
        self._by_adapter = steppers
        self._lanes = list(dict.fromkeys(steppers.values()))
        self._stepping = self._lanes[0]

    def add(self, pending: Pending) -> None:
        self._by_adapter[pending.request.adapter].add(pending)

    def step(self) -> None:
        for lane in self._lanes:
            self._stepping = lane
            lane.step()

    def shrink(self) -> bool:
        return self._stepping.shrink()

    def grow(self) -> None:
        for lane in self._lanes:
            lane.grow()

    def occupancy(self) -> Occupancy:
        running, waiting, capacities = zip(*(lane.occupancy() for lane in self._lanes), strict=True)
        return Occupancy(sum(running), sum(waiting), max(capacities))
