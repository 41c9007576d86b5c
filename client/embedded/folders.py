"""The folder of a private stack. That of a run outlives a crash, and is named for the job."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ...engine.model_info import EngineOptions
from ..errors import StackError, writing
from ..orders import Order

DATABASE = "batchyard.db"
SPARE_BYTES = 16 << 20  # a run stops with this much left, before its processes begin to fail
PROBE_BYTES = 256 << 10
LOOK_SECONDS = 0.4
STARTED = "started"  # a folder with this file holds a job whose results are not saved

# These always count, and any other option only when it is set, so that a new one renames no folder.
_FIRST_OPTIONS = {"params": {}, "dry_run": False} | dict.fromkeys(
    ("kind", "input_column", "template", "system", "endpoint")
)
_FIRST_FLAGS = ("revision", "dtype", "backend", "max_model_len", "chat_template", "stop_token_ids")
_ORDERED = ("questions", "schema", "stages")  # the order of their keys changes the answers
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
    facts += [{"quantize": flags.quantize}] if flags.quantize else []
    facts += [{"lora": sorted(flags.lora)}] if flags.lora else []
    facts += [json.dumps(request[name]) for name in _ORDERED if request.get(name)]
    facts += [order.memo.heading.model_dump()] if order.memo else []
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
        for database in folder.parent.glob(f"*/{DATABASE}"):  # which is made only once the folder is held
            with suppress(StackError, OSError), _held(data_dir, "served", database.parent.name):
                pass
        yield folder


class Room:
    """The stack's processes wait for a full disk to be cleared, but whoever started them should be told."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._looked_at = 0.0

    def check(self) -> None:
        if time.monotonic() - self._looked_at < LOOK_SECONDS:
            return
        remedy = "Finished rows are kept. Make room there, and the same run resumes."
        with writing(f"in {self._folder.parent}", remedy), tempfile.TemporaryFile(dir=self._folder) as probe:
            if shutil.disk_usage(self._folder).free < SPARE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            # As if the largest file grew, which also meets a quota or a limit on a file's size.
            probe.seek(max(map(_size, self._folder.iterdir())))
            probe.write(bytes(PROBE_BYTES))
            probe.flush()
        self._looked_at = time.monotonic()


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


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
