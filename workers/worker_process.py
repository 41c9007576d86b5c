"""A worker of one model in a process of its own, whose end gives back all that the model took."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from ..engine.model_info import EngineOptions, ModelError
from ..settings import Settings
from ..store.workers import Worker
from .engine_process import Loader
from .load_errors import AdapterError
from .worker import run_worker

STOP_SECONDS = 8  # less than its own process is given, after a signal


class Fault(NamedTuple):
    """Why a model cannot be served."""

    message: str
    adapter: str | None = None  # that is to blame, if one is


class WorkerProcess:
    """It starts loading at once."""

    def __init__(self, settings: Settings, name: str, options: EngineOptions, load: Loader) -> None:
        self.started_at = time.monotonic()
        self.loaded_at: float | None = None
        self.workers: Sequence[Worker] = ()  # once it has loaded
        self.idle_seconds: float | None = None  # None while it loads, or holds rows
        self.fault: Fault | None = None
        self.leaving = False
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(theirs, settings, name, options, load), name=name)
        self._process.start()
        theirs.close()

    def poll(self) -> int | None:
        """Takes in its news, and gives its exit code once it has ended."""
        exit_code = self._process.exitcode
        with suppress(EOFError, OSError):
            while self._pipe.poll():
                if isinstance(news := self._pipe.recv(), Fault):
                    self.fault = news
                else:
                    self.workers, self.idle_seconds = news
                    self.loaded_at = self.loaded_at or time.monotonic()
        return exit_code

    def leave(self) -> None:
        """It takes no more rows, and ends once it has finished those that it holds."""
        self.leaving = True
        with suppress(OSError):
            self._pipe.send(None)

    def close(self) -> None:
        """It hands back the rows that it holds."""
        self._process.terminate()
        self._process.join(STOP_SECONDS)
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _main(pipe: Connection, settings: Settings, name: str, options: EngineOptions, load: Loader) -> None:
    def is_dismissed(workers: Sequence[Worker], idle_seconds: float | None) -> bool:
        with suppress(OSError):
            pipe.send((workers, idle_seconds))
            return pipe.poll()
        return True

    threading.Thread(target=_stop_with_parent, daemon=True).start()
    try:
        run_worker(settings, name, options, load, leaves=is_dismissed, on_demand=True)
    except ModelError as error:
        pipe.send(Fault(str(error), error.adapter if isinstance(error, AdapterError) else None))


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
