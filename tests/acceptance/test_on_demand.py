"""One worker, and more models than it holds at once."""

import os
import re
import signal
from contextlib import suppress
from dataclasses import replace

import batchyard
import psutil
import pytest
from batchyard.client.embedded import roles
from batchyard.engine.model_info import EngineOptions
from batchyard.store import models, reports
from support import listed
from support.adapters import tiny_adapter
from support.answers import Generator, Scorer, exchange, user
from support.forking import ForkedStack
from support.models import tiny_model
from support.tuned import answers, tuned
from support.yard import SPEC, Yard

pytestmark = pytest.mark.timeout(600)

GREEDY = {"max_tokens": 6, "temperature": 0}


def metric(stack, name):
    return float(re.search(rf"^batchyard_{name} (\S+)", stack.client.get("/metrics").text, re.MULTILINE)[1])


def loads(stack):
    return re.findall(r'model loaded model="(\w+)"', stack.log())


def notice(stack, job_id):
    return stack.get(f"/v1/jobs/{job_id}")["progress"]["notice"] or ""


def bodies(stack, job_id):
    """In input order, once the job is seen to have one result for each row."""
    job = stack.get(f"/v1/jobs/{job_id}")
    assert (job["status"], job["request_counts"]["failed"]) == ("completed", 0)
    indices = sorted(result["index"] for result in stack.follow_cursor(job_id))
    assert indices == list(range(job["request_counts"]["total"]))
    return [result["response"]["body"] for result in stack.export(job_id)]


def test_one_worker_finishes_interleaved_jobs_for_three_models_with_a_load_for_each(
    tmp_path, postgres, redis_server
):
    folders = {
        "chat": tiny_model(),
        "judge": tiny_model("llama", "reward"),
        "other": tiny_adapter(tiny_model()),
    }
    urls = {"database_url": postgres.new_url(), "broker_url": redis_server.new_url()}
    with ForkedStack(tmp_path, **urls, shard_rows=2) as stack:
        stack.start_api()
        stack.start_coordinator()
        named = {name: EngineOptions(str(folder)) for name, folder in folders.items()}
        roles.list_models(stack.settings, named, for_this_host=False)
        stack.wait_until_ready()
        submitted = []
        for turn in range(3):
            for name in folders:
                texts = [f"Question {turn}, part {part}?" for part in range(5)]
                rows = [
                    {"messages": exchange(text, "No.") if name == "judge" else user(text)} for text in texts
                ]
                job_id = stack.submit(model=name, inputs=rows, params={} if name == "judge" else GREEDY)
                submitted.append((name, rows, job_id))
        assert [metric(stack, f'backlog_rows{{model="{name}"}}') for name in folders] == [15] * 3
        assert notice(stack, job_id).startswith("No worker is live for other")
        unlisted = stack.client.post("/v1/jobs", json={"model": str(tiny_model()), "inputs": rows})
        assert unlisted.json()["error"]["code"] == "model_not_found"

        worker = stack.start("batchyard", "worker", "--any", "--exit-after-idle", 0.5, "--device", "cpu")
        assert worker.wait(300) == 0, stack.log()
        assert loads(stack) == list(folders)
        assert stack.get("/v1/workers")["data"] == stack.get("/v1/workers")["on_demand"] == []
        references = {"chat": Generator(folders["chat"]), "judge": Scorer(folders["judge"])}
        references["other"] = tuned(folders["chat"], folders["other"])
        for name, rows, job_id in submitted:
            for row, body in zip(rows, bodies(stack, job_id), strict=True):
                ids = references[name].chat_ids(row["messages"], add_generation_prompt=name != "judge")
                if name == "judge":
                    assert body["data"][0]["score"] == pytest.approx(references[name].score(ids), abs=1e-4)
                else:
                    assert body["choices"][0]["message"]["content"] == references[name].greedy(ids, 6)


def test_run_lets_an_adapter_and_a_judge_take_turns_when_they_do_not_fit_together(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("BATCHYARD_DATA_DIR", str(tmp_path))
    base, judge, questions = tiny_model(), tiny_model("llama", "reward"), ["One?", "Two?", "Three?"]
    stages = [
        {"op": "generate", "model": "tuned", "template": "{q}", "output": "a", "params": GREEDY},
        {"op": "score", "model": judge, "prompt": "{q}", "response": "{a}"},
    ]
    rows, adapter = [{"q": question} for question in questions], tiny_adapter(base)
    out = batchyard.run(rows, stages=stages, lora={"tuned": adapter}, device="cpu", memory_fraction=0.01)
    assert "do not fit in memory together" in capsys.readouterr().err
    assert [row["a"] for row in out] == answers(tuned(base, adapter), questions, 6)
    scorer = Scorer(judge)
    scores = [scorer.score(scorer.chat_ids(exchange(row["q"], row["a"]))) for row in out]
    assert [row["score"] for row in out] == pytest.approx(scores, abs=1e-4)


def descendants(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if "spawn_main" in " ".join(child.cmdline()) else []
    return found


def test_a_worker_outlasts_a_broken_model_and_a_crash_yields_to_a_call_and_lets_go_when_idle(tmp_path):
    def call(model):
        return stack.client.post("/v1/completions", json={"model": model, "prompt": "Now"})

    with ForkedStack(tmp_path, turn_seconds=0.5, unload_seconds=1, lease_seconds=3, shard_rows=4) as stack:
        listed.add(stack.database, "broken", tmp_path / "broken", fault="raises")
        listed.add(stack.database, "slow", tmp_path / "slow", capacity=4, step_seconds=0.2)
        stack.start_api()
        stack.wait_until_ready()
        assert call("slow").json()["error"]["code"] == "no_worker"
        worker = stack.start("support.listed", "{}")
        stack.wait_until_ready("broken")
        assert call("broken").json()["error"] | {"param": None, "type": None} == {
            "message": "broken could not be loaded: its weights are cut short",
            "code": "load_failed",
            "param": None,
            "type": None,
        }
        stuck = stack.submit(model="broken", inputs=[{"prompt": "Later"}])
        assert "its weights are cut short" in notice(stack, stuck)
        assert metric(stack, 'load_failed{model="broken"}') == 1

        long = stack.submit(model="slow", inputs=[{"prompt": f"row {index}"} for index in range(1000)])
        stack.wait_for_job(long, lambda job: job["request_counts"]["completed"])
        listed.add(stack.database, "broken", tmp_path / "broken")
        assert call("broken").status_code == 200
        assert stack.get(f"/v1/jobs/{long}")["status"] == "in_progress"
        assert len(bodies(stack, stack.wait_for_end(stuck)["id"])) == 1

        stack.wait_for(lambda: len(loads(stack)) == 3, "the long job's next turn")
        (tmp_path / "slow").write_text("{}")
        os.kill(stack.get("/v1/workers")["data"][0]["pid"], signal.SIGKILL)
        assert len(bodies(stack, stack.wait_for_end(long)["id"])) == 1000
        stack.wait_for(lambda: not descendants(worker), "the idle model's processes to end")
        assert loads(stack) == ["slow", "broken", "slow", "slow"]
        assert stack.get("/v1/workers")["data"] == []
        worker.terminate()
        assert worker.wait(60) == 0
        assert stack.client.get("/ready", params={"model": "slow"}).status_code == 503


@pytest.fixture
def waiting(tmp_path):
    """A stack with no API, and a job for a listed model."""
    with ForkedStack(tmp_path, load_timeout_seconds=1) as stack:
        listed.add(stack.database, "model", tmp_path / "model", capacity=4, step_seconds=0.1)
        yard = Yard(stack.settings, stack.database)
        job = yard.submit(40, replace(SPEC, model="model"))
        yield stack, lambda: yard.job(job)
        yard.intake.close()


def test_a_worker_of_one_model_exits_when_it_is_idle_and_not_before(waiting, tmp_path):
    stack, job = waiting
    assert stack.start("support.listed", "model", tmp_path / "model", 0).wait(120) == 0
    assert (job().completed, reports.list_workers(stack.database)) == (40, [])


def test_a_load_that_never_ends_is_given_up_and_ends_only_a_worker_that_is_alone(waiting, tmp_path):
    stack, job = waiting
    (tmp_path / "model").write_text('{"fault": "hangs"}')
    assert stack.start("support.listed", '{"exit_after_idle": 0}').wait(120) == 0
    assert "took over 1 seconds" in models.require(stack.database, "model").load_error
    assert job().status == "in_progress"
    assert stack.start("support.listed", '{"alone": true}').wait(120) != 0
    assert "ModelError: model could not be loaded: it took over 1 seconds" in stack.log()
