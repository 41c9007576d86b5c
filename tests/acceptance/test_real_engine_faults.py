"""With the real engine in float32, a broken run gives exactly the samples of an unbroken one."""

import random
import signal
from contextlib import suppress

import psutil
import pytest
from batchyard.store import jobs
from support.models import tiny_model
from support.receiver import Receiver
from support.servers import wait_for
from support.stack import Stack
from support.trials import Trial, engine_of, is_gone

pytestmark = pytest.mark.timeout(600)

PROMPTS = [f"{'the river ' * (index % 7)}{index}" for index in range(200)]
PARAMS = {"seed": 11, "temperature": 1.0, "max_tokens": 24, "ignore_eos": True}
FLAGS = ("--dtype", "float32", "--max-sequences", "8")
SETTINGS = {"lease_seconds": 3, "sweep_seconds": 0.2, "webhook_allow": "127.0.0.1"}


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


def test_a_job_outlives_its_engine_and_its_worker(tmp_path, postgres, redis_server, receiver, fault_seed):
    with Stack(
        tmp_path, database_url=postgres.new_url(), broker_url=redis_server.new_url(), **SETTINGS
    ) as stack:
        stack.start_api()
        stack.start_coordinator()
        worker = stack.start_worker("tiny", tiny_model(), *FLAGS)
        stack.wait_until_ready("tiny")
        trial = Trial(stack, receiver, PROMPTS, model="tiny", params=PARAMS)

        job_id = trial.start(random.Random(fault_seed).randrange(1, 50))
        engine_of(worker).kill()
        stack.wait_for(lambda: "starting it again" in stack.log(), "the worker to notice")
        done = stack.get(f"/v1/jobs/{job_id}")["request_counts"]["completed"]
        stack.wait_for_job(job_id, lambda job: job["request_counts"]["completed"] > done + 16)
        stack.kill(worker)
        assert stack.get(f"/v1/jobs/{job_id}")["status"] == "in_progress"
        stack.start_worker("tiny", tiny_model(), *FLAGS)
        trial.verify(job_id)


def test_the_embedded_stack_resumes_after_every_process_is_killed(tmp_path, receiver, fault_seed):
    with Stack(tmp_path, **SETTINGS) as stack:
        command = ("batchyard", "serve", f"tiny={tiny_model()}", *FLAGS)
        serve = stack.start(*command)
        stack.wait_until_ready("tiny")
        trial = Trial(stack, receiver, PROMPTS, model="tiny", params=PARAMS)

        job_id = trial.start(random.Random(fault_seed).randrange(40, 100))
        processes = psutil.Process(serve.pid).children(recursive=True)
        serve.send_signal(signal.SIGSTOP)  # or it would restart them
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        stack.kill(serve)
        wait_for(lambda: all(map(is_gone, processes)), "the stack's end")
        assert jobs.get(stack.database, "default", job_id).status == "in_progress"
        stack.start(*command)
        trial.verify(job_id)
