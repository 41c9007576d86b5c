import base64
import json
import subprocess
import sys
from contextlib import closing

import pytest
from batchyard.processes.tickets import PLAN_QUEUE, Tickets, celery_app, model_queue, task_queue
from batchyard.settings import Settings
from redis import Redis


@pytest.fixture(params=["embedded", "redis"])
def settings(request, tmp_path):
    url = request.getfixturevalue("redis_server").new_url() if request.param == "redis" else None
    return Settings(data_dir=tmp_path, broker_url=url)


def offer(settings, queue, count):
    with closing(Tickets(settings)) as tickets:
        tickets.offer(queue, count)


def queued(settings, queue):
    with celery_app(settings).connection_for_write() as connection:
        return connection.default_channel.queue_declare(queue).message_count


def test_a_queue_that_nobody_reads_stays_short(settings):
    for _ in range(5):
        offer(settings, PLAN_QUEUE, 3)
    assert queued(settings, PLAN_QUEUE) == 3


def test_a_ticket_is_json_and_names_only_its_task(redis_server):
    settings = Settings(broker_url=redis_server.new_url())
    for queue, task in [(PLAN_QUEUE, "plan"), (task_queue("send"), "send"), (model_queue("plan"), "drain")]:
        offer(settings, queue, 1)
        message = json.loads(Redis.from_url(settings.broker_url).lpop(queue))
        assert (message["content-type"], message["headers"]["task"]) == ("application/json", task)
        assert json.loads(base64.b64decode(message["body"]))[:2] == [[], {}]


CONSUMER = """
import os, sys, threading
from batchyard.processes.tickets import consume
from batchyard.settings import Settings

settings, release = Settings.model_validate_json(sys.argv[1]), threading.Event()
long = consume(settings, ["batchyard.long"], lambda: (os.write(1, b"L"), release.wait()), slots=2)
consume(settings, ["batchyard.short"], lambda: (long.run_without_tickets(1), os.write(1, b"s")))
input()
release.set()
sys.stdin.read()
"""


@pytest.mark.timeout(120)
def test_a_full_pool_leaves_tickets_to_others_and_holds_up_no_other_queue(settings):
    offer(settings, "batchyard.long", 5)
    command = [sys.executable, "-c", CONSUMER, settings.model_dump_json()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as consumer:
        assert consumer.stdout.read(2) == b"LL"
        for _ in range(3):
            offer(settings, "batchyard.short", 1)
            assert consumer.stdout.read(1) == b"s"
        assert queued(settings, "batchyard.long") == 3
        consumer.stdin.write(b"\n")
        consumer.stdin.flush()
        assert consumer.stdout.read(3) == b"LLL"
