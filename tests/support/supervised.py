"""A supervisor of one part, which has a child of its own: python -m support.supervised BEHAVIOUR"""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import typer
from batchyard.client.embedded.supervisor import Supervisor
from batchyard.cli.terminal import CommandError


def part(behaviour):
    if behaviour == "refuses":
        raise CommandError("no such model")
    if behaviour == "stubborn":
        signal.signal(signal.SIGTERM, lambda *_: print("asked to stop", flush=True))
    child = subprocess.Popen(["sleep", "600"])
    print(f"part {os.getpid()} child {child.pid}", flush=True)
    if behaviour == "crashes":
        os._exit(1)
    time.sleep(600)


if __name__ == "__main__":
    try:
        with Supervisor({"part": partial(part, sys.argv[1])}) as supervisor:
            supervisor.sleep(600)
    except typer.Exit as end:
        sys.exit(end.exit_code)
    except KeyboardInterrupt:
        sys.exit(0)
