"""Nothing here leaves loopback: other addresses only ever go to the guard, which opens no connection."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from batchyard.coordinator import webhooks
from batchyard.coordinator.planning import plan_next
from batchyard.locations import addresses
from batchyard.protocol.errors import RequestError
from batchyard.settings import Settings
from batchyard.store import deliveries, endpoints, jobs, tables
from batchyard.store.sources import NewSource
from support.receiver import Receiver
from support.servers import free_port
from support.yard import OWNER, SPEC

LOCAL = Settings(webhook_allow="127.0.0.1")


@pytest.fixture
def answers(monkeypatch):
    """A fake resolver: the name hooks.test gets the next of these lists of addresses."""
    answers, real = [], socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        if host != "hooks.test":
            return real(host, *arguments, **options | {"flags": socket.AI_NUMERICHOST})
        return [(0, 0, 0, "", (address, 0)) for address in answers.pop(0)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return answers


def resolve(url, allow=()):
    return addresses.resolve(addresses.check_url(url, allow), allow)


def send(url, settings=LOCAL):
    return asyncio.run(webhooks.send(settings, url, {"id": "evt_1"}, [deliveries.new_secret()]))


def send_due(yard):
    webhooks.send_due(LOCAL, yard.database)


def unwrap(call, secret):
    return openai.OpenAI(api_key="unused").webhooks.unwrap(call.body, call.headers, secret=secret)


def ended_job(yard, url):
    return jobs.cancel(yard.database, OWNER, yard.submit(1, webhook_url=url).id)


INTERNAL = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.0.1 100.64.0.1 224.0.0.1
:: ::1 fe80::1 fd00::1 fec0::1 ff02::1 ::ffff:10.1.2.3 ::10.1.2.3 64:ff9b::10.1.2.3 2002:a01:203::1"""
PUBLIC = "100.128.0.1"  # the first address past a shared range


@pytest.mark.parametrize("address", INTERNAL.split())
def test_an_internal_address_is_refused_by_name_and_as_a_literal(answers, address):
    answers.append([PUBLIC, address])
    for host in ("hooks.test", f"[{address}]" if ":" in address else address):
        with pytest.raises(RequestError, match="BATCHYARD_WEBHOOK_ALLOW"):
            resolve(f"http://{host}/")


@pytest.mark.parametrize(
    ("address", "allow"), [(PUBLIC, []), ("10.1.2.3", ["10.0.0.0/8"]), ("10.1.2.3", ["HOOKS.test"])]
)
def test_public_and_allowed_addresses_pass(answers, address, allow):
    answers.append([address])
    assert resolve("https://hooks.test/", allow) == [address]


@pytest.mark.parametrize(
    "url", ["ftp://hooks.test", "hooks.test", "http://", "http://a..b", "http://a:99999", "\0"]
)
def test_a_malformed_url_is_refused(url):
    with pytest.raises(RequestError, match="URL"):
        addresses.check_url(url, [])


@pytest.mark.parametrize("host", ["hooks.test", "localhost", "2130706433", "0x7f.1"])
def test_loopback_gets_nothing_unless_it_is_allowed(answers, host):
    answers.append(["127.0.0.1"])
    with Receiver() as receiver:
        assert "not a public address" in send(f"http://{host}:{receiver.port}/", Settings()).error
        assert receiver.calls == []


def test_the_name_is_resolved_once_and_no_redirect_or_proxy_is_followed(answers, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    answers.append(["127.0.0.1"])  # a second look-up would find no answer
    with Receiver(307) as receiver:
        assert send(f"http://hooks.test:{receiver.port}/hook").error == "the receiver answered 307"
    assert [(call.path, call.headers["host"]) for call in receiver.calls] == [
        ("/hook", f"hooks.test:{receiver.port}")
    ]


def test_a_silent_or_absent_receiver_is_a_failed_attempt():
    with Receiver() as receiver:
        impatient = LOCAL.model_copy(update={"webhook_timeout_seconds": 0.2})
        assert send(f"{receiver.url}/slow", impatient).error == "no answer within 0.2 seconds"
    assert "ConnectError" in send(receiver.url).error


def test_each_way_of_ending_reaches_the_job_url_and_the_endpoints_that_asked(yard):
    with Receiver() as receiver:
        request = endpoints.NewEndpoint(
            name="n", url=f"{receiver.url}/endpoint", event_types=["batch.expired"]
        )
        secrets = {"/endpoint": endpoints.create(yard.database, OWNER, request).secret}
        secrets["/job"] = deliveries.owner_secret(yard.database, OWNER)
        endpoints.create(yard.database, "stranger", request)
        url = f"{receiver.url}/job"
        completed = yard.submit(1, webhook_url=url)
        yard.answer(*yard.claim())
        expired, cancelled = yard.submit(1, webhook_url=url, window_seconds=-1), ended_job(yard, url)
        jobs.expire(yard.database)
        failed = yard.submit([], SPEC, webhook_url=url, sources=[NewSource(file_id="file-missing")])
        plan_next(yard.settings, yard.database)
        send_due(yard)
    events = [(call.path, unwrap(call, secrets[call.path])) for call in receiver.calls]
    assert sorted((path, event.type, event.data.id) for path, event in events) == [
        ("/endpoint", "batch.expired", expired.id),
        ("/job", "batch.cancelled", cancelled.id),
        ("/job", "batch.completed", completed.id),
        ("/job", "batch.expired", expired.id),
        ("/job", "batch.failed", failed.id),
    ]


def test_failures_back_off_are_logged_and_can_be_replayed_after_a_day(yard):
    with Receiver(500, 500, 500, 503) as receiver:
        ended_job(yard, receiver.url)
        for pause_seconds in (5, 10, 20):
            send_due(yard)
            [delivery], attempt = yard.records(tables.deliveries), yard.records(tables.delivery_attempts)[-1]
            assert round(delivery.next_attempt_at - attempt.created_at) == pause_seconds
            yard.change(tables.deliveries, next_attempt_at=1)
        yard.change(tables.deliveries, created_at=delivery.created_at - 24 * 3600)
        send_due(yard)
        assert deliveries.receivers_due(yard.database) == []
        deliveries.replay(yard.database, OWNER, delivery.id)
        send_due(yard)
    assert [delivery.state for delivery in yard.records(tables.deliveries)] == ["failed", "delivered"]
    assert [attempt.status_code for attempt in yard.records(tables.delivery_attempts)] == [
        500,
        500,
        500,
        503,
        200,
    ]
    assert len({(call.headers["webhook-id"], call.body) for call in receiver.calls}) == 1


def test_racing_senders_keep_to_the_caps_and_a_dead_one_gives_its_place_back(yard, monkeypatch):
    monkeypatch.setattr(deliveries, "SENDERS_PER_OWNER", 6)
    first, second = (deliveries.Receiver(OWNER, f"https://hooks.test/{path}") for path in "ab")
    for receiver in [first, second] * 6:
        ended_job(yard, receiver.url)

    def race(receiver):
        with ThreadPoolExecutor(8) as threads:
            return [
                *filter(None, threads.map(deliveries.claim, [yard.database] * 8, [receiver] * 8, [60] * 8))
            ]

    assert deliveries.waiting(yard.database) == 6
    assert len(race(first)) == 4
    assert (deliveries.waiting(yard.database), deliveries.receivers_due(yard.database)) == (2, [second])
    answered, _ = race(second)
    assert (deliveries.waiting(yard.database), deliveries.receivers_due(yard.database)) == (0, [])
    deliveries.record(yard.database, answered, deliveries.Attempt(500, "refused"), 60)
    assert deliveries.waiting(yard.database) == 1
    yard.change(tables.deliveries, lease_expires_at=1, next_attempt_at=1)
    assert deliveries.waiting(yard.database) == 6
