"""One job on a stack of its own, in a folder that outlives a crash and is named for the job."""

import hashlib
import json
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..engine.model_info import EngineOptions
from ..protocol.jobs import JobObject
from ..settings import Settings
from ..store import shards
from ..store.database import Database
from ..store.models import register, resuming
from ..cli import report
from .client import Client
from .destinations import Output
from .embedded.parts import embedded_stack, open_database
from ..cli.progress import done, follow
from ..cli.terminal import CommandError, say


def run(
    file: Path,
    request: dict[str, Any],
    options: EngineOptions,
    output: Output,
    settings: Settings,
    restart: bool,
) -> JobObject:
    models = _models(request, options)
    with _own_folder(settings, _identity(file, request, options), restart) as folder:
        private = {"data_dir": folder, "database_url": None, "broker_url": None, "retention_days": None}
        trust = {"trust_remote_code": True} if options.trust_remote_code else {}
        quiet = {} if "log_level" in settings.model_fields_set else {"log_level": "WARNING"}
        settings = settings.model_copy(update=private | trust | quiet)
        with open_database(settings) as database:
            shards.release_all(database)  # whoever held them is dead, or we would not have the folder
            if request["dry_run"]:
                _register_without_weights(database, models)
                models = {}

        with _private_socket() as listener, embedded_stack(settings, listener, models) as supervisor:
            client = Client("http://localhost", unix_socket=Path(listener.getsockname()))
            interrupted = next(client.jobs(), None)
            job = interrupted or client.submit(file, request)
            (folder / "started").touch()
            try:
                if interrupted:
                    say(f"Resuming: {done(job):,} of {job.request_counts.total:,} rows are done.")
                job = follow(client, job, supervisor.sleep)
                report.finish(client, job, output)
            except KeyboardInterrupt:
                say("Stopping. The same command resumes the job.", "yellow")
                raise
        (folder / "started").unlink()
    return job


def _models(request: dict[str, Any], options: EngineOptions) -> dict[str, EngineOptions]:
    model, kind = request["model"], request["kind"]
    if kind != "best_of_n":
        return {model: replace(options, model=model, kind=kind)}
    judge = request["params"].get("reward_model")
    if not isinstance(judge, str) or judge == model:
        raise CommandError("best_of_n needs a second model to score the answers: --param reward_model=MODEL.")
    # Of the flags, only those about the machine apply to the reward model too.
    machine = {name: getattr(options, name) for name in ("device", "dtype", "memory_fraction", "eager")}
    machine["ignore_weights"] = options.ignore_weights
    return {
        model: replace(options, model=model, kind="generation"),
        judge: EngineOptions(judge, kind="reward", trust_remote_code=options.trust_remote_code, **machine),
    }


def _register_without_weights(database: Database, models: dict[str, EngineOptions]) -> None:
    from ..engine.loading.devices import (
        claim_device,  # these load torch, which any other run leaves to the engine
    )
    from ..engine.loading.loader import describe
    from ..engine.loading.tokenizer_files import saved_files

    for name, options in models.items():
        found = describe(resuming(database, name, options), claim_device(options.device))
        register(database, name, found.info, saved_files(found.tokenizer))


def _identity(file: Path, request: dict[str, Any], options: EngineOptions) -> str:
    """Covers what decides the answers. A job that ran out of memory can resume with other tuning."""
    with file.open("rb") as data:
        digest = hashlib.file_digest(data, "sha256")
    deciding = ("revision", "dtype", "backend", "max_model_len", "chat_template", "stop_token_ids")
    facts = [file.suffixes, request, [getattr(options, name) for name in deciding]]
    facts += [options.route] if options.route else []  # a run without one keeps its folder's name
    digest.update(json.dumps(facts, sort_keys=True).encode())
    return digest.hexdigest()[:24]


@contextmanager
def _own_folder(settings: Settings, name: str, restart: bool) -> Iterator[Path]:
    """Keeps the folder only while it holds a job that has started and whose results are not saved."""
    folder = settings.data_dir.expanduser() / "runs" / name
    settings.data_dir.expanduser().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / "lock").acquire(blocking=False)
    except Timeout:
        raise CommandError("Another `batchyard run` is working on this very job.") from None
    with lock:
        if restart:
            for path in folder.iterdir():
                if path.name != "lock":
                    path.unlink()
        try:
            yield folder
        finally:
            if not (folder / "started").exists():
                shutil.rmtree(folder)


@contextmanager
def _private_socket() -> Iterator[socket.socket]:
    """Unlike a port, it is closed to the machine's other users and never taken."""
    with (
        tempfile.TemporaryDirectory(prefix="batchyard-") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        listener.bind(f"{folder}/api")
        listener.listen()
        yield listener
