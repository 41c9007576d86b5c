"""The order in which a worker tokenizes the rows that it has leased, a group at a time."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..settings import MIB
from ..store.leases import Lease, Leased

GROUP_ROWS = 128  # that are tokenized together
GROUP_BYTES = MIB // 2


class _Place(NamedTuple):
    """Among one owner's leases. The least goes first."""

    tier: int
    rank: int
    arrival: int
    lease: Lease


class WaitingRows:
    """The rows stay in their leases until they are taken, so emptying a lease withdraws them."""

    def __init__(self) -> None:
        self._heaps: defaultdict[str, list[_Place]] = defaultdict(list)  # by owner
        self._arrivals = itertools.count(1)

    def add(self, lease: Lease) -> None:
        self._push(lease, next(self._arrivals))

    def take(self, ready_tier: int | None) -> list[tuple[Lease, Leased]]:
        """A group for one translator. While other rows are ready, only of a tier that goes before theirs.

        Owners go by the age of their first leases, so that nobody's priorities put off another's rows.
        """
        taken: list[tuple[Lease, Leased]] = []
        size = 0
        while self._heaps and len(taken) < GROUP_ROWS and size < GROUP_BYTES:
            heap = min(self._heaps.values(), key=lambda heap: (heap[0].tier, heap[0].arrival))
            tier, _, _, lease = heap[0]
            if ready_tier is not None and tier >= ready_tier:
                break
            if taken and (tier > taken[0][0].shard.tier or lease.model != taken[0][0].model):
                break
            while lease.rows and len(taken) < GROUP_ROWS and size < GROUP_BYTES:
                taken.append((lease, leased := lease.rows.popleft()))
                size += len(leased.row.data) + len(leased.records or b"")
            if not lease.rows:
                heapq.heappop(heap)
                if not heap:
                    del self._heaps[lease.shard.owner]
        return taken

    def put_back(self, rows: Sequence[tuple[Lease, Leased]]) -> None:
        """They are the next again."""
        for lease, leased in reversed(rows):
            if not lease.rows:
                self._push(lease, -next(self._arrivals))
            lease.rows.appendleft(leased)

    def _push(self, lease: Lease, arrival: int) -> None:
        shard = lease.shard
        heapq.heappush(self._heaps[shard.owner], _Place(shard.tier, shard.rank, arrival, lease))
