"""A worker whose model is split loses no row when a rank dies or hangs, and leaves no rank behind."""

import random

import psutil
import pytest
from support.forking import ForkedStack
from support.models import tiny_model
from support.receiver import Receiver
from support.trials import Trial, engine_of, is_gone

pytestmark = pytest.mark.timeout(600)

PROMPTS = [f"{'the river ' * (index % 7)}{index}" for index in range(96)]
PARAMS = {"seed": 11, "temperature": 1.0, "max_tokens": 10, "ignore_eos": True}
FLAGS = ("--device", "cpu", "--dtype", "float32", "--max-sequences", "4", "--tensor-parallel", "2")
SETTINGS = {"hang_seconds": 3, "sweep_seconds": 0.2, "webhook_allow": "127.0.0.1"}


def ranks_of(worker):
    first = engine_of(worker)
    return first, engine_of(first)


def listening(process):
    return {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}


def wait_for_restart(stack, ranks, reason):
    stack.wait_for(lambda: reason in stack.log(), reason)
    stack.wait_for(lambda: all(map(is_gone, ranks)), "the old ranks' end")


def test_a_job_outlives_a_killed_rank_and_a_frozen_one(tmp_path, fault_seed):
    with Receiver() as receiver, ForkedStack(tmp_path, **SETTINGS) as stack:
        stack.start_api()
        stack.start_coordinator()
        worker = stack.start_worker("tiny", tiny_model(), *FLAGS)
        stack.wait_until_ready("tiny")
        trial = Trial(stack, receiver, PROMPTS, model="tiny", params=PARAMS)
        assert [listening(rank) for rank in ranks_of(worker)] == [{"127.0.0.1"}] * 2

        ranks = ranks_of(worker)
        job_id = trial.start(random.Random(fault_seed).randrange(1, 10))
        ranks[1].kill()
        wait_for_restart(stack, ranks, "rank 1 ended with code -9")
        done = stack.get(f"/v1/jobs/{job_id}")["request_counts"]["completed"]
        stack.wait_for_job(job_id, lambda job: job["request_counts"]["completed"] > done + 12)
        ranks = ranks_of(worker)
        ranks[1].suspend()
        wait_for_restart(stack, ranks, "made no step for 3 seconds")
        assert stack.get(f"/v1/jobs/{job_id}")["status"] == "in_progress"
        trial.verify(job_id)

        first, second = ranks_of(worker)  # with no work, too, the group does not wait for a row to find out
        second.kill()
        stack.wait_for(lambda: is_gone(first), "the first rank's end")
