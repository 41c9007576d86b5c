"""What ran but may not be what was meant is told, and each row is counted once."""

import io
import json
import random
from dataclasses import replace

import pytest
from batchyard.coordinator import planning
from batchyard.protocol.warnings import Remark, Warnings
from batchyard.store import files, jobs, plans
from batchyard.store.sources import NewSource
from sqlalchemy.exc import OperationalError
from support.yard import OWNER, SPEC

CHAT = replace(SPEC, endpoint="/v1/chat/completions")
REWARD = replace(SPEC, kind="reward", model="judge", endpoint="/v1/rewards")
LONG = "x" * 5000

one_database = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


def told(job):
    return [(warning.code, warning.count, warning.first_line) for warning in job.warnings]


def submit_file(yard, content, spec, **options):
    fields = files.NewFile("in.jsonl")
    file = files.save(yard.database, OWNER, fields, io.BytesIO(content.encode()))
    return yard.submit([], spec, sources=[NewSource("in.jsonl", file.id)], **options)


def test_the_sum_is_the_same_in_any_order_and_through_any_number_of_stores():
    dice = random.Random(0)
    rows = [
        (line, [Remark(code, f"{code} {line}") for code in dice.choices("abc", k=dice.randrange(4))])
        for line in range(1, 60)
    ]
    lines = {code: [line for line, remarks in rows if code in {r.code for r in remarks}] for code in "abc"}
    for _ in range(10):
        dice.shuffle(rows)
        warnings = Warnings()
        for line, remarks in rows:
            warnings = Warnings(warnings) if dice.random() < 0.3 else warnings
            warnings.add(line, *remarks)
        assert {w.code: (w.count, w.first_line, w.message) for w in warnings} == {
            code: (len(found), found[0], f"{code} {found[0]}") for code, found in lines.items()
        }


def test_a_row_counts_once_through_a_lost_lease_and_a_repeated_commit(yard):
    job = yard.submit([{"body": {"prompt": "Hi", "max_tokens": length}} for length in (16, 2, 16, 2, 2, 16)])
    stale = yard.work(*yard.claim(8))
    yard.commit(stale[4:5])
    assert told(yard.job(job)) == [("answer_cut", 1, 5)]
    yard.expire_leases()
    fresh = yard.work(*yard.claim(8))
    for outcomes in (stale, fresh[:2], fresh[:2], fresh, stale):
        yard.commit(outcomes)
    assert (yard.job(job).status, told(yard.job(job))) == ("completed", [("answer_cut", 3, 2)])


def test_a_plan_that_is_made_again_counts_afresh(yard, monkeypatch):
    job = submit_file(yard, '{"q": "a"}\n\n{"q": ""}\n{"q": " "}\n', replace(SPEC, template="Q: {q}"))

    def lose_database(*_):
        raise OperationalError("", None, OSError())

    with monkeypatch.context() as patch:
        patch.setattr(plans, "finish", lose_database)
        assert planning.plan_next(yard.settings, yard.database).status == "validating"
    yard.expire_leases()
    job = yard.run(job)
    assert (job.completed, told(job)) == (3, [("blank_cell", 2, 3)])


def test_a_retry_counts_its_own_rows_and_leaves_the_first_job_as_it_was(yard):
    job = yard.submit([{"q": ""}] * 6, replace(SPEC, template="Q: {q}", params={"max_tokens": 2}))
    yard.commit(yard.work(*yard.claim(4)))
    first = jobs.cancel(yard.database, OWNER, job.id)
    retried = yard.run(yard.intake.retry(OWNER, job.id))
    assert told(first) == told(yard.job(job)) == [("answer_cut", 4, 1), ("blank_cell", 6, 1)]
    assert told(retried) == [("answer_cut", 2, 5), ("blank_cell", 2, 5)]


def test_a_message_may_quote_what_no_database_holds_as_text(yard):
    job = yard.run(yard.submit([{"\0\ud800": ""}], replace(SPEC, template="Q: {\0\ud800}")))
    assert json.dumps(job.warnings[0].message, ensure_ascii=False).encode()
    assert told(job) == [("blank_cell", 1, 1)]


@one_database
@pytest.mark.parametrize(
    ("url", "length", "body"),
    [
        ("/v1/completions", "max_tokens", lambda text: {"prompt": [text, text], "n": 2}),
        (
            "/v1/chat/completions",
            "max_tokens",
            lambda text: {"messages": [{"role": "user", "content": text}]},
        ),
        ("/v1/responses", "max_output_tokens", lambda text: {"input": text}),
    ],
    ids=["completions", "chat", "responses"],
)
def test_every_generation_route_tells_of_cut_inputs_and_answers(yard, url, length, body):
    bodies = [
        body("Hi") | {length: 16, "truncate": "left"},
        body("Hi") | {length: 2},
        body(LONG) | {length: 16, "truncate": "left"},
        body(LONG) | {length: 2},  # refused, so it has an error instead
    ]
    job = yard.run(yard.submit([{"url": url, "body": each} for each in bodies]))
    assert (job.failed, told(job)) == (1, [("answer_cut", 1, 2), ("input_truncated", 1, 3)])


@one_database
@pytest.mark.parametrize(
    "body",
    [
        {"input": ["short", LONG]},
        {"prompt": "Hi", "responses": [LONG]},
        {"query": "Hi", "documents": [LONG]},
        {"text_1": "Hi", "text_2": LONG},
    ],
    ids=["input", "responses", "rerank", "score"],
)
def test_every_scoring_route_tells_of_cut_inputs(yard, body):
    job = yard.run(yard.submit([{"body": body}], replace(REWARD, params={"truncate": "right"})))
    assert told(job) == [("input_truncated", 1, 1)]


@one_database
def test_a_dry_run_tells_what_the_job_would_before_it_has_answers(yard):
    spec = replace(SPEC, template="Q: {q}", params={"truncate": "left"})
    rows = [{"q": "a"}, {"q": LONG}, {"q": ""}]
    dry, real = (yard.run(yard.submit(rows, spec, dry_run=dry_run)) for dry_run in (True, False))
    assert dry.warnings == real.warnings
    assert told(dry) == [("input_truncated", 1, 2), ("blank_cell", 1, 3)]


@one_database
def test_best_of_n_tells_of_ties_and_counts_a_row_once_over_its_two_stages(yard):
    # Cut from the right, the reward model sees only the long prompt, so its scores are equal.
    params = {"n": 2, "truncate": "right", "max_tokens": 2}
    spec = replace(CHAT, kind="best_of_n", params=params | {"seed": 1})
    job = yard.run(yard.submit([{"prompt": "Hi"}, {"prompt": LONG}], spec))
    assert told(job) == [
        ("answer_cut", 2, 1),
        ("answers_tied", 1, 2),
        ("input_truncated", 1, 2),
        ("scoring_input_truncated", 1, 2),
    ]
