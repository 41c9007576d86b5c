"""How much memory a stack's processes have needed, and a limit on it. For Linux."""

import re
import threading
from contextlib import contextmanager, suppress
from pathlib import Path


def peak_bytes(process):
    """The kernel's own record, so that no short peak is missed. 0 once the process has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


@contextmanager
def killing_past(cap_bytes, processes):
    """Kills as a container's limit does, with no MemoryError to catch. Yields the peaks of those it killed.

    `processes` is a list, which may change meanwhile.
    """
    killed, done = {}, threading.Event()

    def look():
        for process in list(processes):
            if (peak := peak_bytes(process)) > cap_bytes:
                killed[process] = peak
                process.kill()

    def watch():
        while not done.wait(0.01):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield killed
    finally:
        done.set()
        watcher.join()
        look()
