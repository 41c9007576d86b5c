"""A call in a fresh Python of its own, which leads a process group and ends with this process.

multiprocessing's spawn would run the user's script again in each child, and a fork cannot use CUDA.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ...engine.model_info import ModelError
from ..errors import BatchyardError, StackError

WATCH_SECONDS = 0.1
STANDARD_ERROR = 2

Value = TypeVar("Value")


class Child:
    """`call` must survive pickling. `descriptors` stay open in the child, under the same numbers."""

    def __init__(self, name: str, call: Callable[[], object], descriptors: Sequence[int] = ()) -> None:
        self._outcome, theirs = os.pipe()
        os.set_blocking(self._outcome, False)
        path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(theirs), name],
                stdin=subprocess.PIPE,
                stdout=STANDARD_ERROR,  # standard output may be carrying results
                pass_fds=(theirs, *descriptors),
                process_group=0,  # so that Ctrl-C reaches only us, who then stop it in good order
                env=os.environ | {"PYTHONPATH": path},
            )
        finally:
            os.close(theirs)
        assert self.process.stdin
        with suppress(BrokenPipeError), self.process.stdin as pipe:  # a death shows in its exit code
            pipe.write(pickle.dumps(call))

    def outcome(self) -> Any:
        """Once it has ended: the call's value, or the error of ours that it raised. None if it crashed."""
        with suppress(BlockingIOError, EOFError, pickle.UnpicklingError):
            return pickle.loads(os.read(self._outcome, 1 << 16))
        return None

    def kill(self) -> None:
        """With whatever it has started."""
        if self._outcome >= 0:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            os.close(self._outcome)
            self._outcome = -1


def in_child(name: str, call: Callable[[], Value]) -> Value:
    """For what needs torch or a GPU, neither of which a process can let go of. The value must be small."""
    child = Child(name, call)
    try:
        exit_code, outcome = child.process.wait(), child.outcome()
    finally:
        child.kill()
    if isinstance(outcome, BatchyardError):
        raise outcome
    if exit_code:
        raise StackError(f"The {name} ended ({exit_code}).")
    return outcome  # type: ignore[no-any-return]


def _main(parent: int, outcome: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with, args=(parent,), name="orphan-watch", daemon=True).start()
    call = pickle.load(sys.stdin.buffer)
    try:
        value = call()
    except ModelError as error:
        value = StackError(str(error))
    except BatchyardError as error:
        value = error
    os.write(outcome, pickle.dumps(value))


def _die_with(parent: int) -> None:
    """A pipe's end would tell sooner, but not while a fork of the user's program holds it open."""
    while os.getppid() == parent:
        time.sleep(WATCH_SECONDS)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _main(int(sys.argv[1]), int(sys.argv[2]))
