"""One rank's view of its group. Rank 0 decides, and the others repeat its calls on their slices."""

import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, distributed

from ..model_info import ModelError
from . import calls
from .followers import PATIENCE_SECONDS, Followers, RankLost

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# Ranks share a host, so nothing of theirs may listen beyond it.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket"}


class Ranks:
    """The methods, but for `everywhere`, must be called by every rank, in the same order."""

    close: Callable[[], object]  # rank 0's

    def __init__(
        self, rank: int, size: int, device: torch.device, store_path: str, others: Followers | Connection
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.in_order = False  # a sum's bits then depend on nothing but its terms
        self._store_path, self._others = store_path, others
        self._common: list[object] = [self]
        self._together = False  # within a call that every rank is making

    @classmethod
    def start(cls, size: int, first: torch.device) -> Self:
        """Makes this process rank 0. The others end with `close`, with this object, or with this process."""
        devices = _devices(size, first)
        os.environ.update(_LOOPBACK)
        # A file with no name leaves nothing behind. It stays open, since the store opens it anew to the last.
        path = f"/proc/{os.getpid()}/fd/{os.memfd_create('ranks')}"
        threads = torch.get_num_threads()
        each = threads if "OMP_NUM_THREADS" in os.environ else max(threads // size, 1)
        followers = Followers(
            [functools.partial(_follow, rank, size, devices[rank], path, each) for rank in range(1, size)]
        )
        ranks = cls(0, size, devices[0], path, followers)
        torch.set_num_threads(each)
        # Unlike `atexit`, this also runs in a child of multiprocessing, before that waits for its children.
        ranks.close = Finalize(ranks, _close, (followers, threads), exitpriority=0)
        return ranks

    def everywhere(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls it on every rank, and gives this one's result. If it fails on any, the group is over."""
        if self._together:
            return function(*arguments)
        assert isinstance(self._others, Followers)
        call, buffer = calls.pack((function, arguments), self._common, self.device)
        self._together = True
        try:
            self._others.send(call)
            self._broadcast(buffer)
            return function(*arguments)
        except Exception as error:
            # The others are part way through the step, so it cannot be taken back and tried in halves.
            full = isinstance(error, torch.OutOfMemoryError)
            lost = RankLost("rank 0 ran out of memory; lower --memory-fraction or --max-step-tokens")
            cause = self._others.blame(lost if full else error)
            self.close()
            raise cause  # noqa: B904  # which may be the error itself
        finally:
            self._together = False

    def common(self, value: T) -> T:
        """Every rank has one of its own. In the arguments of a call it stands for that, and is not sent."""
        self._common.append(value)
        return value

    def mirrored(self, function: F) -> F:
        """When rank 0 calls this, every rank calls its own `function`."""
        return cast(F, functools.partial(self.everywhere, self.common(function)))

    def exchange(self, value: T) -> list[T]:
        """Every rank's value. They travel by the pipes, so the ranks may be minutes apart."""
        if isinstance(self._others, Followers):
            values = [value, *self._others.receive()]
            self._others.send(values)
            return values
        self._others.send(value)
        return cast(list[T], self._others.recv())

    def gather(self, part: Tensor) -> Tensor:
        """[ranks, ...]"""
        parts = part.new_empty((self.size, *part.shape))
        self._group.allgather([list(parts)], [part.contiguous()]).wait()
        return parts

    def sum(self, part: Tensor) -> Tensor:
        """May overwrite `part`. A ring sums three terms or more in an order that depends on the batch."""
        if self.in_order:
            first, *others = self.gather(part)
            total: Tensor = functools.reduce(Tensor.add_, others, first.float())
            return total.to(part.dtype)
        self._group.allreduce([part := part.contiguous()]).wait()
        return part

    def follow(self) -> None:
        assert isinstance(self._others, Connection)
        self._together = True
        while True:
            call: calls.Call = self._others.recv()
            with torch.inference_mode(call.inference):
                self._broadcast(
                    buffer := torch.empty(call.buffer_bytes, dtype=torch.uint8, device=self.device)
                )
                function, arguments = calls.unpack(call, self._common, buffer)
                function(*arguments)

    def _broadcast(self, buffer: Tensor) -> None:
        if len(buffer):
            self._group.broadcast([buffer]).wait()

    @functools.cached_property
    def _group(self) -> Any:
        """Made at its first use, so that a model is refused without waiting for the others to start."""
        self.exchange(None)  # a rank that has died would be awaited to the end of our patience
        store = distributed.FileStore(self._store_path, -1)  # type: ignore[attr-defined]
        patience = timedelta(seconds=PATIENCE_SECONDS)
        store.set_timeout(patience)
        kind: Any = (
            distributed.ProcessGroupNCCL if self.device.type == "cuda" else distributed.ProcessGroupGloo
        )
        group = kind(store, self.rank, self.size, timeout=patience)
        if isinstance(self._others, Followers):
            self._others.interrupt = group.abort
        return group


def _devices(size: int, first: torch.device) -> list[torch.device]:
    if sys.platform != "linux":
        raise ModelError("--tensor-parallel runs only on Linux")
    if first.type != "cuda":
        return [torch.device(first.type)] * size
    start, count = first.index or 0, torch.cuda.device_count()
    if start + size > count:
        raise ModelError(
            f"--tensor-parallel {size} needs cuda:{start} to cuda:{start + size - 1}, "
            f"but torch sees {count} CUDA device{'s' * (count != 1)}"
        )
    return [torch.device("cuda", start + rank) for rank in range(size)]


def _follow(rank: int, size: int, device: torch.device, path: str, threads: int, pipe: Connection) -> None:
    torch.set_num_threads(threads)
    Ranks(rank, size, device, path, pipe).follow()


def _close(followers: Followers, threads: int) -> None:
    followers.end(RankLost("the ranks have been closed"))
    torch.set_num_threads(threads)
