"""Keeps child processes running, and leaves none behind however this process ends."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Self

import typer

from ...engine.model_info import ModelError
from ...cli.terminal import MISTAKE_EXIT_CODE, CommandError, complain, say

POLL_SECONDS = 0.25
STOP_SECONDS = 10  # a worker hands its shards back within this time
SETTLED_SECONDS = 60  # a child that lived this long was not crashing on start
MAX_EARLY_EXITS = 5

Part = Callable[[], None]  # must survive pickling


@dataclass(frozen=True, slots=True)
class Child:
    process: BaseProcess
    started_at: float
    early_exits: int  # of its predecessors, in a row


class Supervisor:
    """Runs each part in a process group of its own, and restarts it when it ends."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._parts = parts
        self._children: dict[str, Child] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)

    def __enter__(self) -> Self:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        resource_tracker.ensure_running()  # left to the first spawn, this would undo the thread's signal mask
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        try:
            self._thread.join()
            for child in self._children.values():
                child.process.terminate()
            deadline = time.monotonic() + STOP_SECONDS
            for child in self._children.values():
                child.process.join(max(deadline - time.monotonic(), 0))
        finally:  # also on a second Ctrl-C
            for child in self._children.values():
                _kill_group(child.process)

    def add(self, parts: Mapping[str, Part]) -> None:
        self._parts = {**self._parts, **parts}  # a new mapping, since the thread may be reading the old one

    def pid_of(self, name: str) -> int | None:
        """None until the part has started."""
        return child.process.pid if (child := self._children.get(name)) else None

    def sleep(self, seconds: float = POLL_SECONDS) -> None:
        """Waits, or ends the command if a part cannot be kept running. The reason has been printed."""
        if self._stopping.wait(seconds):
            raise typer.Exit(MISTAKE_EXIT_CODE)

    def _supervise(self) -> None:
        # Children inherit the mask, so Ctrl-C cannot reach one before it has left the terminal's group.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            while not self._stopping.is_set():
                for name in self._parts:
                    if (child := self._children.get(name)) is None:
                        self._start(name, early_exits=0)
                    elif child.process.exitcode is not None and not self._restart(name, child):
                        return
                self._stopping.wait(POLL_SECONDS)
        finally:
            self._stopping.set()

    def _start(self, name: str, early_exits: int) -> None:
        process = multiprocessing.get_context("spawn").Process(
            target=_run_part, args=(self._parts[name],), name=name
        )
        process.start()
        self._children[name] = Child(process, time.monotonic(), early_exits)

    def _restart(self, name: str, child: Child) -> bool:
        _kill_group(child.process)
        exit_code = child.process.exitcode
        if exit_code == MISTAKE_EXIT_CODE:
            return False
        early_exits = child.early_exits + 1 if time.monotonic() - child.started_at < SETTLED_SECONDS else 0
        cause = (
            "was killed, perhaps for lack of memory"
            if exit_code == -signal.SIGKILL
            else f"ended ({exit_code})"
        )
        if early_exits == MAX_EARLY_EXITS:
            complain(f"The {name} {cause}, soon after each of its last {early_exits} starts. Giving up.")
            return False
        say(f"The {name} {cause}. Restarting it.", "yellow")
        self._start(name, early_exits)
        return True


def _kill_group(process: BaseProcess) -> None:
    assert process.pid is not None
    process.kill()  # it may not have made its group yet
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()


def _run_part(part: Part) -> None:
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, name="orphan-watch", daemon=True).start()
    try:
        part()
    except (CommandError, ModelError) as mistake:
        complain(mistake)
        sys.exit(MISTAKE_EXIT_CODE)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)
