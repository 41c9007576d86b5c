"""Keeps child processes running, and leaves none behind however this process ends."""

import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from ..errors import BatchyardError, StackError
from .children import Child

POLL_SECONDS = 0.05
STOP_SECONDS = 10  # a worker hands its shards back within this time
SETTLED_SECONDS = 60  # a child that lived this long was not crashing on start
MAX_EARLY_EXITS = 8  # a row that kills its worker is failed after five


@dataclass(frozen=True, slots=True)
class Role:
    call: Callable[[], None]  # must survive pickling
    listener: socket.socket | None = None  # open in the child, under the same number


@dataclass(frozen=True, slots=True)
class _Started:
    child: Child
    started_at: float
    early_exits: int  # of its predecessors, in a row


class Supervisor:
    """Runs each role in a process group of its own, and restarts it when it ends. Any thread may use it."""

    def __init__(self, roles: Mapping[str, Role], note: Callable[[str], None]) -> None:
        self._roles = roles
        self._note = note
        self._started: dict[str, _Started] = {}
        self._failure: BatchyardError | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        try:
            self._thread.join()
            processes = [started.child.process for started in self._started.values()]
            for process in processes:
                process.terminate()
            deadline = time.monotonic() + STOP_SECONDS
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:  # also on a second Ctrl-C
            self._thread.join()
            for started in self._started.values():
                started.child.kill()

    def add(self, roles: Mapping[str, Role]) -> None:
        self._roles = {**self._roles, **roles}  # a new mapping, since the thread may be reading the old one

    def pid_of(self, name: str) -> int | None:
        """None until the role has started."""
        return started.child.process.pid if (started := self._started.get(name)) else None

    def sleep(self, seconds: float = POLL_SECONDS) -> None:
        """Waits, or raises the reason why a role cannot be kept running."""
        if self._stopping.wait(seconds):
            raise self._failure or StackError("The embedded stack has stopped.")

    def _supervise(self) -> None:
        try:
            while not self._stopping.is_set():
                for name in self._roles:
                    if (started := self._started.get(name)) is None:
                        self._start(name, early_exits=0)
                    elif started.child.process.poll() is not None:
                        self._restart(name, started)
                self._stopping.wait(POLL_SECONDS)
        except BatchyardError as error:
            self._give_up(error)
        except OSError as error:
            self._give_up(StackError(str(error)))
        finally:
            self._stopping.set()

    def _start(self, name: str, early_exits: int) -> None:
        role = self._roles[name]
        child = Child(name, role.call, [role.listener.fileno()] if role.listener else [])
        self._started[name] = _Started(child, time.monotonic(), early_exits)

    def _restart(self, name: str, ended: _Started) -> None:
        exit_code, outcome = ended.child.process.returncode, ended.child.outcome()
        ended.child.kill()
        if isinstance(outcome, BatchyardError):
            raise outcome
        early_exits = ended.early_exits + 1 if time.monotonic() - ended.started_at < SETTLED_SECONDS else 0
        killed = exit_code == -signal.SIGKILL
        cause = "was killed, perhaps for lack of memory" if killed else f"ended ({exit_code})"
        if early_exits == MAX_EARLY_EXITS:
            raise StackError(
                f"The {name} {cause}, soon after each of its last {early_exits} starts. Giving up."
            )
        self._note(f"The {name} {cause}. Restarting it.")
        self._start(name, early_exits)

    def _give_up(self, failure: BatchyardError) -> None:
        self._failure = failure
        self._stopping.set()
        for role in self._roles.values():
            if role.listener:  # or a call would wait in its queue for a role that will never take it
                role.listener.close()
