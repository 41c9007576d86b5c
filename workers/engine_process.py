"""The engine in a process of its own, where it has the interpreter to itself and a crash harms no lease."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NoReturn, Protocol

from ..engine.model_info import EngineOptions, ModelError, ModelInfo
from ..engine.parallel.followers import exit_when_a_rank_is_lost
from ..engine.requests import Request, Result, Stats
from ..engine.slow_imports import slow_imports
from ..processes import logs
from ..settings import Settings
from ..store.step_times import StepTimes
from . import result_sizes

REPORT_SECONDS = 0.25  # a working engine is heard from this often, or after each step if they take longer


class Engine(Protocol):
    @property
    def info(self) -> ModelInfo: ...
    @property
    def pending(self) -> int: ...
    @property
    def adapters(self) -> Mapping[str, ModelInfo]: ...
    def tokenizer_files(self, adapter: str | None = None) -> dict[str, bytes]: ...
    def add(self, key: int, request: Request, urgent: bool = False) -> None: ...
    def abort(self, key: int) -> None: ...
    def step(self) -> list[tuple[int, Result]]: ...
    def stats(self) -> Stats: ...


Loader = Callable[[EngineOptions], Engine]  # must survive pickling


def load_engine(options: EngineOptions) -> Engine:
    from tqdm import tqdm

    from ..engine.loading.files import ModelFiles

    # The API and other engines may share the cores, so a thread that is out of work should not spin for long.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    ModelFiles(options)  # names a mistyped model before the slow imports
    with slow_imports():
        from ..engine.engine import Engine  # torch belongs in the engine's process alone

    tqdm.set_lock(threading.RLock())  # its own is a system semaphore, which a killed process would leak
    return Engine.load(options)


class EngineLost(Exception):
    """The engine's process died or hung, and its requests with it."""


@dataclass(frozen=True, slots=True)
class Started:
    info: ModelInfo
    tokenizer_files: dict[str, bytes]
    adapters: Mapping[str, "Started"] = field(default_factory=dict)

    def of(self, name: str) -> "Started":
        """What is served under the name: an adapter, or else the model itself."""
        return self.adapters.get(name, self)

    def check_successor(self, other: "Started") -> None:
        """Raises unless an engine that was started again can go on with this one's rows."""
        if other.info.fingerprint != self.info.fingerprint:
            raise ModelError("the model's files changed while it was being served; start the worker again")
        if other.info.max_length < self.info.max_length:
            raise ModelError("the engine came back with less memory than it had; start the worker again")
        for name, adapter in self.adapters.items():
            adapter.check_successor(other.adapters[name])


@dataclass(frozen=True, slots=True)
class _Orders:
    add: Sequence[tuple[int, Request, bool]]  # key, request, urgent
    abort: Sequence[int]


@dataclass(frozen=True, slots=True)
class _Report:
    stats: Stats
    results: Sequence[tuple[int, Result]] = ()
    started: Started | None = None
    times: StepTimes = StepTimes()  # noqa: RUF009  # of the steps since the last report


class _Pipe:
    """Sends from a thread, so neither end ever waits for the other to read."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sender = ThreadPoolExecutor(1, "pipe")

    def send(self, message: object) -> None:
        self._sender.submit(self._connection.send_bytes, pickle.dumps(message))

    def receive(self, wait_seconds: float | None) -> list[Any]:
        """Every message that has come. EOFError or OSError once the other end is gone."""
        messages: list[Any] = []
        while self._connection.poll(0 if messages else wait_seconds):
            try:
                messages.append(self._connection.recv())
            except (EOFError, OSError):
                if not messages:
                    raise
                break
        return messages

    def close(self) -> None:
        self._sender.shutdown()
        self._connection.close()


class EngineProcess:
    """The worker's handle on one run of the engine. It starts loading at once."""

    def __init__(self, settings: Settings, options: EngineOptions, load: Loader) -> None:
        self.started: Started | None = None
        self.stats = Stats()
        self.times = StepTimes()  # of the steps that no row has been charged with yet
        self._hang_seconds = settings.hang_seconds
        self._owed: set[int] = set()
        self._heard_at = time.monotonic()
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ours, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(theirs, settings, options, load), name="engine")
        self._process.start()
        theirs.close()
        self._pipe = _Pipe(ours)

    def send(self, add: Sequence[tuple[int, Request, bool]] = (), abort: Sequence[int] = ()) -> None:
        if not self._owed:
            self._heard_at = time.monotonic()
        self._owed.update(key for key, _, _ in add)
        self._owed.difference_update(abort)
        self._pipe.send(_Orders(add, abort))

    def receive(self, wait_seconds: float) -> list[tuple[int, Result]]:
        """The results that are ready. Raises EngineLost, or ModelError if the model would not load."""
        try:
            reports = self._pipe.receive(wait_seconds)
        except (EOFError, OSError):
            self._process.join(1)
            raise EngineLost(f"ended with code {self._process.exitcode}") from None
        results = []
        for report in reports:
            if isinstance(report, ModelError):
                raise report
            self._heard_at, self.stats, self.started = (
                time.monotonic(),
                report.stats,
                self.started or report.started,
            )
            self.times = StepTimes.of([self.times, report.times])
            results += [(key, result) for key, result in report.results if key in self._owed]
            self._owed.difference_update(key for key, _ in report.results)
        if self._owed and time.monotonic() - self._heard_at > self._hang_seconds:
            raise EngineLost(f"made no step for {self._hang_seconds:g} seconds")
        return results

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _main(connection: Connection, settings: Settings, options: EngineOptions, load: Loader) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to a whole group, these are for the worker
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_die_with_worker, daemon=True).start()
    logs.configure(settings)
    exit_when_a_rank_is_lost()
    pipe = _Pipe(connection)
    try:
        engine = load(options)
    except ModelError as error:
        pipe.send(ModelError(str(error)))
        pipe.close()
        return
    gc.collect()
    gc.freeze()  # or each full collection would stall the device while it walks torch and transformers
    pipe.send(_Report(engine.stats(), started=_started(engine, options)))
    _serve(engine, pipe, settings.max_result_bytes)


def _started(engine: Engine, options: EngineOptions) -> Started:
    files, adapters = engine.tokenizer_files(), {}
    for name, _ in options.lora:
        own = engine.tokenizer_files(name)
        adapters[name] = Started(engine.adapters[name], files if own == files else own)  # pickled once
    return Started(engine.info, files, adapters)


def _serve(engine: Engine, pipe: _Pipe, max_result_bytes: int) -> NoReturn:
    reported_at, stats, times = 0.0, engine.stats(), []
    while True:
        try:
            received = pipe.receive(0 if engine.pending else None)
        except (EOFError, OSError):
            os._exit(0)
        began_at = time.monotonic()
        for orders in received:
            for key in orders.abort:
                engine.abort(key)
            for key, request, urgent in orders.add:
                engine.add(key, request, urgent)
        results = engine.step() if (working := engine.pending) else []
        before, stats = stats, engine.stats()
        if working:
            times.append(StepTimes.of_step(time.monotonic() - began_at, before, stats))
        results = [(key, result_sizes.within(result, max_result_bytes)) for key, result in results]
        if results or not engine.pending or time.monotonic() - reported_at > REPORT_SECONDS:
            pipe.send(_Report(stats, results, times=StepTimes.of(times)))
            reported_at, times = time.monotonic(), []


def _die_with_worker() -> None:
    worker = multiprocessing.parent_process()
    assert worker is not None
    worker.join()
    os._exit(0)
