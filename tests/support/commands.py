"""The `batchyard` command, run as a user runs it."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from support.servers import wait_for

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
BATCHYARD = [sys.executable, "-m", "batchyard"]


def environment(folder, **variables):
    """With a data folder of its own, and this Python's programs first on the PATH."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path, "BATCHYARD_DATA_DIR": str(folder / "data")} | variables


def execute(folder, *command, **variables):
    return subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment(folder, **variables),
        capture_output=True,
        text=True,
        timeout=600,
    )


def batchyard(folder, *arguments, **variables):
    return execute(folder, *BATCHYARD, *arguments, **variables)


def output_of(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def mistake_of(result):
    """The one line that a refused command ends with."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith("Loading ")]
    assert (result.returncode, result.stdout, len(lines)) == (2, "", 1), result.stderr
    assert lines[0].startswith("Error: ")
    return lines[0]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Running:
    """A command in a session of its own, as under a terminal, so that all its descendants can be found."""

    def __init__(self, folder, command, **variables):
        self._log = folder / f"{len(list(folder.glob('*.log')))}.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment(folder, **variables),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log(self):
        return self._log.read_text()

    def wait_for(self, condition, ignoring=()):
        def check():
            assert self.process.poll() is None, self.log()
            return condition()

        return wait_for(check, self.process.args, seconds=300, ignoring=ignoring)

    def wait_for_line(self, pattern):
        return self.wait_for(lambda: re.search(pattern, self.log()))

    def session(self):
        members = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    members.append(process)
        return members

    def signal(self, number):
        """To the whole group, as a terminal sends Ctrl-C. Returns the exit code once no process is left."""
        os.killpg(self.process.pid, number)
        return self.end()

    def end(self):
        exit_code = self.process.wait(300)
        wait_for(lambda: not self.session(), "the last process to end", seconds=30)
        return exit_code


@contextmanager
def running(folder, *command, **variables):
    started = Running(folder, command, **variables)
    try:
        yield started
    finally:
        for process in started.session():
            with suppress(psutil.Error):
                process.kill()
        started.process.wait()
