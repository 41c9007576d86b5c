"""A supervisor of one part, which has a child of its own. `main` takes its behaviour as an argument."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

from batchyard import StackError
from batchyard.client.embedded.supervisor import Role, Supervisor


def part(behaviour):
    if behaviour == "refuses":
        raise StackError("no such model")
    if behaviour == "stubborn":
        signal.signal(signal.SIGTERM, lambda *_: print("asked to stop", flush=True))
    child = subprocess.Popen(["sleep", "600"])
    print(f"part {os.getpid()} child {child.pid}", flush=True)
    if behaviour == "crashes":
        os._exit(1)
    time.sleep(600)


def main():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    parts = {"part": Role(partial(part, sys.argv[1]))}
    try:
        with Supervisor(parts, partial(print, flush=True)) as supervisor:
            supervisor.sleep(600)
    except StackError as error:
        print(f"Error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(0)
