import os
import re
import signal
import sys

import pytest
from support.commands import ROOT, running

STARTED = r"part (\d+) child (\d+)"


@pytest.fixture
def supervise(tmp_path):
    command = [sys.executable, "-c", "from support.supervised import main; main()"]
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    return lambda behaviour: running(tmp_path, *command, behaviour, PYTHONPATH=path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_outlives_the_supervisor(supervise, number):
    with supervise("works") as supervisor:
        pids = set(map(int, supervisor.wait_for_line(STARTED).groups()))
        assert pids < {process.pid for process in supervisor.session()}
        supervisor.signal(number)
        assert "Traceback" not in supervisor.log()


def test_a_second_ctrl_c_ends_a_part_that_will_not_stop(supervise):
    with supervise("stubborn") as supervisor:
        supervisor.wait_for_line(STARTED)
        supervisor.process.send_signal(signal.SIGINT)
        supervisor.wait_for_line("asked to stop")
        assert supervisor.signal(signal.SIGINT) == 0


def test_a_killed_part_is_restarted_and_its_child_is_ended(supervise):
    with supervise("works") as supervisor:
        part, child = map(int, supervisor.wait_for_line(STARTED).groups())
        os.kill(part, signal.SIGKILL)
        supervisor.wait_for_line(rf"The part was killed.*Restarting it\.\n{STARTED}")
        assert child not in {process.pid for process in supervisor.session()}


def test_a_part_that_keeps_crashing_ends_the_command(supervise):
    with supervise("crashes") as supervisor:
        assert supervisor.end() == 2
        assert len(re.findall(STARTED, supervisor.log())) == 8
        assert "Giving up" in supervisor.log()


def test_a_mistake_is_told_once_and_not_tried_again(supervise):
    with supervise("refuses") as supervisor:
        assert supervisor.end() == 2
        assert supervisor.log() == "Error: no such model\n"
