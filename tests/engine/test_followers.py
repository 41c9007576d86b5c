"""Rank 0 hears what becomes of each other rank, and none is left running."""

import os
import queue
import signal
import threading
from pathlib import Path

import pytest
from batchyard.engine.model_info import ModelError
from batchyard.engine.parallel import followers
from batchyard.engine.parallel.followers import Followers, RankLost
from support.followers import fail, refuse, tell_pid, warn


@pytest.fixture
def raised(monkeypatch):
    """What the watching thread raises."""
    errors = queue.SimpleQueue()
    monkeypatch.setattr(threading, "excepthook", lambda failure: errors.put(failure.exc_value))
    return errors


def running(pids):
    return [pid for pid in pids if Path(f"/proc/{pid}").exists()]


def test_one_death_ends_the_others_even_if_frozen_and_frees_rank_0(raised):
    group, freed = Followers([tell_pid, tell_pid]), threading.Event()
    group.interrupt = freed.set
    pids = group.receive()
    os.kill(pids[0], signal.SIGSTOP)
    os.kill(pids[1], signal.SIGKILL)
    assert str(raised.get(timeout=60)) == "rank 2 ended with code -9"
    assert freed.is_set()
    assert not running(pids)
    with pytest.raises(RankLost, match="rank 2"):
        group.send("a step")


def test_a_refusal_on_one_rank_is_the_groups_and_no_crash(raised):
    group = Followers([refuse])
    group.send("load")
    with pytest.raises(ModelError, match="no room on this device"):
        group.receive()
    assert isinstance(group.blame(RuntimeError("connection closed by peer")), ModelError)
    assert raised.empty()


def test_warnings_and_tracebacks_reach_the_log_of_rank_0(raised, caplog):
    group = Followers([warn])
    group.receive()
    group.end(RankLost())
    assert "rank 1: the kernel `attend` disagrees" in caplog.text
    Followers([fail]).send("a step")
    assert str(raised.get(timeout=60)) == "rank 1 ended with code 1"
    assert "ZeroDivisionError" in caplog.text


def test_a_rank_that_stays_silent_is_given_up(monkeypatch):
    group = Followers([tell_pid])
    pids = group.receive()
    os.kill(pids[0], signal.SIGSTOP)
    monkeypatch.setattr(followers, "PATIENCE_SECONDS", 0.1)
    with pytest.raises(RankLost, match="rank 1 did not answer"):
        group.receive()
    assert not running(pids)
