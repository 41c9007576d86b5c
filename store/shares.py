"""Which of the waiting shards a worker takes.

Each worker gives the next shard to the owner who has the fewest sequences in it, so the owners with work
share the whole fleet equally, however long their answers are and whatever priorities they set.

A claim that is never handed back counts against its shard. The more it has, the less company it gets.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

SUSPECT = 2  # a worker holds one such shard at a time, beside others that are not
SPLIT = 3  # it becomes a shard for each row
ALONE = 4  # the row runs with no other
EXHAUSTED = 5  # it fails without being run


class Shard(NamedTuple):
    """What the choice needs of a record of `tables.shards`."""

    id: int
    job: int
    source: int
    stage: int
    owner: str
    tier: int
    rank: int
    size: int
    sequences: int
    bytes: int
    attempts: int


@dataclass(frozen=True, slots=True)
class Room:
    sequences: int
    bytes: int
    held: Sequence[Shard] = ()  # each with the sequences and bytes that are left of it
    served_at: Mapping[str, float] = field(default_factory=dict)  # by owner; it settles a tie

    @property
    def most_attempts(self) -> int:
        """Of a shard that the worker may take."""
        return SUSPECT - 1 if any(shard.attempts >= SUSPECT for shard in self.held) else 2**30


def choose(room: Room, queues: Mapping[str, Sequence[Shard]]) -> list[Shard]:
    """`queues` has each owner's next shards, in order."""
    if any(shard.attempts == ALONE for shard in room.held):
        return []
    load = _Load(room)
    waiting = {owner: deque(queue) for owner, queue in queues.items() if queue}
    chosen: list[Shard] = []
    while waiting:
        owner = min(
            waiting,
            key=lambda name: (waiting[name][0].tier, load.by_owner[name], room.served_at.get(name, 0)),
        )
        shard = waiting[owner].popleft()
        if not load.has_room_for(shard):
            waiting[owner].clear()
        elif shard.attempts < SUSPECT or not load.has_suspect:
            chosen.append(shard)
            load.add(shard)
            if shard.attempts == ALONE:
                break
        if not waiting[owner]:
            del waiting[owner]
    return chosen


class _Load:
    def __init__(self, room: Room) -> None:
        self.by_owner: Counter[str] = Counter()
        self.has_suspect = False
        self._room = room
        self._sequences: Counter[tuple[int, str, int]] = Counter()
        self._bytes: Counter[tuple[int, str, int]] = Counter()
        for shard in room.held:
            self.add(shard)

    def add(self, shard: Shard) -> None:
        self.by_owner[shard.owner] += shard.sequences
        self.has_suspect |= shard.attempts >= SUSPECT
        self._sequences[shard.tier, shard.owner, shard.rank] += shard.sequences
        self._bytes[shard.tier, shard.owner, shard.rank] += shard.bytes

    def has_room_for(self, shard: Shard) -> bool:
        """What a shard outranks takes up no room for it, so that urgent work gets into a full worker."""
        rivals = [
            (tier, owner, rank)
            for tier, owner, rank in self._sequences
            if tier < shard.tier or (tier == shard.tier and (owner != shard.owner or rank <= shard.rank))
        ]
        return (
            sum(self._sequences[rival] for rival in rivals) < self._room.sequences
            and sum(self._bytes[rival] for rival in rivals) < self._room.bytes
            and self._bytes.total() < 2 * self._room.bytes
        )
