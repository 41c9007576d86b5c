"""The processes of all ranks but the first, which starts and watches them. If one ends, all do.

This needs no torch, so that a follower is tied to its parent before the slow imports.
"""

import ctypes
import logging
import multiprocessing.connection
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from ..model_info import ModelError
from ..slow_imports import slow_imports

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 600  # that a rank waits for the others; a worker has its own limit on a step
_PR_SET_PDEATHSIG = 1


class RankLost(Exception):
    """A rank died, hung or fell out of step. The others cannot go on without it."""


def exit_when_a_rank_is_lost() -> None:
    """For a process that is started again when it ends. An idle one would otherwise wait for a row."""

    def hook(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is RankLost:
            log.error("%s", failure.exc_value)
            os._exit(1)
        usual(failure)

    usual, threading.excepthook = threading.excepthook, hook


class _Line(NamedTuple):
    level: int
    text: str


class Followers:
    """Each of `mains` runs in a process, given its end of a pipe. `interrupt` frees rank 0 if it waits.

    A death is also raised in the watching thread, so `threading.excepthook` hears of it while no step runs.
    """

    def __init__(self, mains: Sequence[Callable[[Connection], None]]) -> None:
        self.cause: Exception | None = None
        self.interrupt: Callable[[], None] = lambda: None
        context = multiprocessing.get_context("spawn")
        pipes = [context.Pipe() for _ in mains]
        self._pipes = [ours for ours, _ in pipes]
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in mains]
        self._processes: list[BaseProcess] = [
            context.Process(target=_main, args=(theirs, pickle.dumps(main)), name=f"rank {rank}")
            for rank, (main, (_, theirs)) in enumerate(zip(mains, pipes, strict=True), 1)
        ]
        self._ending, self._ended = threading.RLock(), threading.Event()
        threading.Thread(
            target=self._watch, args=([theirs for _, theirs in pipes],), name="ranks", daemon=True
        ).start()

    def send(self, message: object) -> None:
        if self.cause:
            raise self.cause
        data = pickle.dumps(message)
        for pipe in self._pipes:
            pipe.send_bytes(data)

    def receive(self) -> list[Any]:
        """One message from each."""
        messages = []
        for process, inbox in zip(self._processes, self._inboxes, strict=True):
            try:
                messages.append(inbox.get(timeout=PATIENCE_SECONDS))
            except queue.Empty:
                self.end(RankLost(f"{process.name} did not answer for {PATIENCE_SECONDS} seconds"))
            if self.cause:
                raise self.cause
        return messages

    def blame(self, error: Exception) -> Exception:
        """Ends them. A broken connection may show a follower's end just before the watcher sees it."""
        if not isinstance(error, ModelError):
            self._ended.wait(1)
        self.end(error)
        assert self.cause
        return self.cause

    def end(self, cause: Exception) -> bool:
        """Whether this is the first cause."""
        with self._ending:
            if self.cause:
                return False
            self.cause = cause
            for process in self._processes:
                if process.pid:
                    process.kill()
                    process.join()
            for inbox in self._inboxes:
                inbox.put(None)
        self._ended.set()
        self.interrupt()
        return True

    def _watch(self, theirs: list[Connection]) -> None:
        try:
            with self._ending:  # Linux takes this thread for their parent, and it lasts as long as they do
                for process, pipe in zip(self._processes, theirs, strict=True):
                    if not self.cause:
                        process.start()
                    pipe.close()
            self._listen()
        except ModelError as refusal:
            self.end(refusal)
        except Exception as error:
            if self.end(error):
                raise

    def _listen(self) -> None:
        while True:
            ready = multiprocessing.connection.wait(self._pipes)
            for process, pipe, inbox in zip(self._processes, self._pipes, self._inboxes, strict=True):
                if pipe not in ready:
                    continue
                try:
                    message = pipe.recv()
                except (EOFError, OSError):
                    with self._ending:
                        process.join(1)
                    raise RankLost(f"{process.name} ended with code {process.exitcode}") from None
                if isinstance(message, ModelError):
                    raise message
                if isinstance(message, _Line):
                    log.log(message.level, "%s: %s", process.name, message.text)
                else:
                    inbox.put(message)


class _Forward(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__(logging.WARNING)
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(_Line(record.levelno, self.format(record)))


def _main(pipe: Connection, main: bytes) -> None:
    # Unlike a thread that watches the parent, this also ends a process that is frozen.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    parent = multiprocessing.parent_process()
    if not (parent and parent.is_alive()):
        sys.exit()
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to a whole group, these are for the worker
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(handlers=[_Forward(pipe)], format="%(message)s", force=True)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    try:
        from tqdm import tqdm

        tqdm.set_lock(threading.RLock())  # its own is a system semaphore, which a killed process would leak
        with slow_imports():
            run = pickle.loads(main)
        run(pipe)
    except ModelError as error:
        pipe.send(ModelError(str(error)))
    except Exception:
        log.exception("it failed")
    os._exit(1)
