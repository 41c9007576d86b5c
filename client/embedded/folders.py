"""The folder of a private stack. That of a run outlives a crash, and is named for the job."""

import hashlib
import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...engine.model_info import EngineOptions
from ..errors import StackError, writing
from ..orders import Order

STARTED = "started"  # a folder with this file holds a job whose results are not saved

# These always count, and any other option only when it is set, so that a new one renames no folder.
_FIRST_OPTIONS = {"params": {}, "dry_run": False} | dict.fromkeys(
    ("kind", "input_column", "template", "system", "endpoint")
)
_FIRST_FLAGS = ("revision", "dtype", "backend", "max_model_len", "chat_template", "stop_token_ids")
_LABELS = ("name", "metadata")


def run_name(order: Order, flags: EngineOptions) -> str:
    """Covers what decides the answers. A job that ran out of memory can resume with other tuning."""
    digest = hashlib.sha256()
    request = {name: value for name, value in order.options.request.items() if name not in _LABELS}
    facts = [
        order.source.identify(digest),
        _FIRST_OPTIONS | request,
        [getattr(flags, name) for name in _FIRST_FLAGS],
    ]
    facts += [flags.route] if flags.route else []
    digest.update(json.dumps(facts, sort_keys=True).encode())
    return digest.hexdigest()[:24]


@contextmanager
def run_folder(data_dir: Path, name: str, restart: bool) -> Iterator[Path]:
    with _held(data_dir, "runs", name) as folder:
        if restart:
            for path in folder.iterdir():
                if path.name != "lock":
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        yield folder


@contextmanager
def passing_folder(data_dir: Path) -> Iterator[Path]:
    """One that nothing resumes. Making it clears away those of programs that were killed."""
    with _held(data_dir, "served", uuid.uuid4().hex) as folder:
        for database in folder.parent.glob("*/batchyard.db"):  # which is made only once the folder is held
            with suppress(StackError, OSError), _held(data_dir, "served", database.parent.name):
                pass
        yield folder


@contextmanager
def _held(data_dir: Path, purpose: str, name: str) -> Iterator[Path]:
    """For this caller alone. It is removed afterwards, unless it holds a job that can be resumed."""
    folder = data_dir.expanduser().absolute() / purpose / name
    with writing(f"in {data_dir}", "Make room there, or set BATCHYARD_DATA_DIR."):
        data_dir.expanduser().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            (lock := FileLock(folder / "lock", thread_local=False)).acquire(blocking=False)
        except Timeout:
            raise StackError("Another run is working on this very job.") from None
    try:
        yield folder
    finally:
        if not (folder / STARTED).exists():
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()
