"""One real `batchyard serve`, and what a user does with it: the client commands and the examples."""

import csv
import io
import json
import re
import shutil
import signal
import sys
from types import SimpleNamespace

import httpx2
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batchyard import Client
from datasets import Dataset
from support.adapters import tiny_adapter
from support.answers import Generator
from support.commands import BATCHYARD, EXAMPLES, execute, output_of, read_rows, running, write_rows
from support.models import tiny_model
from support.servers import free_port
from support.tuned import answers, tuned
from transformers import AutoTokenizer

TERSE = "{% for message in messages %}Q: {{ message.content }} A:{% endfor %}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    models = [f"chat={tiny_model()}", f"embed={tiny_model('bert', 'embedding')}"]
    models.append(f"judge={tiny_model('llama', 'reward')}")
    terse = shutil.copytree(tiny_adapter(tiny_model(), seed=1), folder / "terse")
    AutoTokenizer.from_pretrained(tiny_model(), chat_template=TERSE).save_pretrained(terse)
    models += ["--lora", f"tuned={tiny_adapter(tiny_model())}", "--lora", f"terse={terse}"]
    with running(folder, *BATCHYARD, "serve", *models, "--port", 0, "--webhook-allow", "127.0.0.1") as serve:
        url = serve.wait_for_line(r"Ready. Dashboard: (\S+)")[1]
        key = output_of(execute(folder, *BATCHYARD, "keys", "create", "tester")).removesuffix("\n")
        with httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, trust_env=False) as http:
            yield SimpleNamespace(folder=folder, url=url, key=key, http=http)
        assert serve.signal(signal.SIGINT) == 0
        assert "Traceback" not in serve.log()


@pytest.fixture
def service(server, call, monkeypatch):
    """The server, with the folder and the variables that its user has."""
    monkeypatch.chdir(server.folder)
    monkeypatch.setenv("BATCHYARD_DATA_DIR", str(server.folder / "data"))
    monkeypatch.setenv("BATCHYARD_URL", server.url)
    monkeypatch.setenv("BATCHYARD_API_KEY", server.key)
    return server


def test_submit_waits_and_saves_the_answers_that_the_api_gives(service, call):
    flags = [
        "-m",
        "chat",
        "--template",
        "About {topic}: {prompt}",
        "-p",
        "temperature=0",
        "-p",
        "max_tokens=6",
    ]
    result = call("submit", EXAMPLES / "questions.jsonl", *flags, "-o", "out.jsonl")
    job_id = output_of(result).strip()
    assert "6 of 6 rows succeeded" in result.stderr

    first = read_rows(service.folder / "out.jsonl")[0]
    messages = [{"role": "user", "content": "About geography: What is the capital of France?"}]
    body = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 6}
    expected = service.http.post("/v1/chat/completions", json=body, timeout=60).json()
    assert first["response"]["body"]["choices"] == expected["choices"]

    again = output_of(call("jobs", "results", job_id))
    assert again == (service.folder / "out.jsonl").read_text()
    assert re.search(rf"{job_id} +completed +6/6", output_of(call("jobs", "list")))


def test_failed_rows_are_explained_retried_and_deleted(service, call):
    write_rows(service.folder / "mixed.jsonl", [{"text": "short"}, *[{"text": "long " * 2000}] * 2])
    result = call("submit", "mixed.jsonl", "-m", "embed", "--wait", "--json")
    job = json.loads(result.stdout)
    assert (result.returncode, job["request_counts"]) == (1, {"total": 3, "completed": 1, "failed": 2})
    assert re.search(r"2 rows like line 2: .*tokens", result.stderr)
    assert "2 rows like line 2" in call("jobs", "show", job["id"]).stderr

    retry = json.loads(call("jobs", "retry", job["id"], "--wait", "--json").stdout)
    assert (retry["retry_of"], retry["request_counts"]["total"]) == (job["id"], 2)
    output_of(call("jobs", "delete", retry["id"]))
    assert service.http.get(f"/v1/jobs/{retry['id']}").status_code == 404


def test_a_dry_run_names_bad_lines(service, call):
    (service.folder / "broken.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    result = call("submit", "broken.jsonl", "-m", "embed", "--dry-run")
    assert result.returncode == 1
    assert re.search(r"Dry run: 2 rows, 1 bad, [1-9]\d* input tokens.\n- line 2", result.stderr)


def test_a_job_can_be_cancelled(service, call):
    rows = [{"prompt": "Tell a story."}] * 2000
    body = {"model": "chat", "inputs": rows, "params": {"max_tokens": 200, "ignore_eos": True}}
    job_id = service.http.post("/v1/jobs", json=body, timeout=60).json()["id"]
    output_of(call("jobs", "cancel", job_id))
    result = call("jobs", "show", job_id, "--wait", "--json")
    assert (result.returncode, json.loads(result.stdout)["status"]) == (1, "cancelled")


def test_a_revoked_key_is_refused_with_the_remedy(service, call):
    key = output_of(call("keys", "create", "guest")).strip()
    assert output_of(call("jobs", "list", "--json", "--api-key", key)) == "[]\n"
    listed = output_of(call("keys", "list"))
    assert "guest" in listed
    assert key not in listed
    output_of(call("keys", "revoke", "guest"))
    assert "--api-key" in call("jobs", "list", "--api-key", key).stderr


def test_models_are_listed_and_a_live_one_is_not_removed(service, call):
    listed = output_of(call("models", "list"))
    assert re.search(r"judge +reward .* float32 +packed +\d+ +1", listed)
    assert "live worker" in call("models", "remove", "judge").stderr


def test_adapters_answer_as_peft_does_on_the_worker_of_their_base_each_with_its_own_template(service):
    base, questions = tiny_model(), [f"What is {number} and {number}?" for number in range(4)]
    expected = {
        "chat": answers(Generator(base), questions, 6),
        "tuned": answers(tuned(base, tiny_adapter(base)), questions, 6),
        "terse": answers(tuned(base, service.folder / "terse"), questions, 6, chat_template=TERSE),
    }
    assert len({tuple(texts) for texts in expected.values()}) == 3
    with Client() as client:
        jobs = {name: client.submit(questions, model=name, max_tokens=6, temperature=0) for name in expected}
        assert {name: list(job.wait().to_pandas()["output"]) for name, job in jobs.items()} == expected
    assert len({job.info.provenance.revision for job in jobs.values()}) == 3
    pids = {worker["model"]: worker["pid"] for worker in service.http.get("/v1/workers").json()["data"]}
    assert pids["chat"] == pids["tuned"] == pids["terse"] != pids["judge"]


def test_run_works_beside_serve_and_picks_the_same_best_of_n(service):
    served = [
        json.loads(line)
        for line in output_of(
            execute(service.folder, EXAMPLES / "best_of_n.sh", "chat", "judge")
        ).splitlines()
    ]
    assert len(served) == 6
    assert all(pair["chosen"] != pair["rejected"] for pair in served)

    flags = ["--kind", "best_of_n", "-m", tiny_model(), "-p", f"reward_model={tiny_model('llama', 'reward')}"]
    flags += ["-p", "n=4", "-p", "max_tokens=48", "-p", "seed=1", "--pairs"]
    alone = output_of(execute(service.folder, *BATCHYARD, "run", EXAMPLES / "questions.jsonl", *flags))
    assert [json.loads(line)["chosen"] for line in alone.splitlines()] == [pair["chosen"] for pair in served]


def test_the_openai_example(service):
    lines = output_of(
        execute(service.folder, sys.executable, EXAMPLES / "openai_batch.py", "chat")
    ).splitlines()
    assert [line.partition(":")[0] for line in lines] == ["France", "Japan", "Kenya"]


def test_the_curl_example(service):
    printed = output_of(execute(service.folder, EXAMPLES / "curl.sh", "chat")).lstrip("\ufeff")
    rows = csv.DictReader(io.StringIO(printed))  # a random answer may hold what `splitlines` would cut at
    assert [(row["prompt"], row["error"]) for row in rows] == [("Name a colour.", ""), ("Name a river.", "")]


def test_the_embedding_example(service):
    lines = output_of(execute(service.folder, EXAMPLES / "embed_corpus.sh", "embed")).splitlines()
    passages = {" ".join(row) for row in csv.reader((EXAMPLES / "passages.csv").read_text().splitlines())}
    assert len(passages & set(lines)) == 2


def test_the_typed_columns_example(service):
    output_of(execute(service.folder, EXAMPLES / "typed_columns.sh", "chat"))
    table = pq.read_table(service.folder / "reviews.parquet")
    assert table["id"].to_pylist() == ["1", "2", "3"]
    assert {*table["mood"].to_pylist()} <= {"happy", "neutral", "angry"}
    assert {*table["stars"].to_pylist()} <= {1, 2, 3, 4, 5}
    assert {*map(type, table["wants_refund"].to_pylist())} == {bool}


def test_the_fine_tuning_example(service):
    output_of(execute(service.folder, EXAMPLES / "fine_tuning.sh"))
    params = {"n": 4, "temperature": 1, "max_tokens": 64, "seed": 1, "reward_model": "judge"}
    with Client() as client:
        job = client.submit(EXAMPLES / "questions.jsonl", model="chat", kind="best_of_n", params=params)
        liked = [
            (row["prompt"], row["output"][0]) for row in job.to_arrow().to_pylist() if row["score"][0] >= -0.5
        ]
    written = [line["messages"] for line in read_rows(service.folder / "train.jsonl")]
    assert [(asked["content"], answer["content"]) for asked, answer in written] == liked
    assert 0 < len(liked) < 6


def test_the_majority_vote_example(service):
    result = execute(service.folder, EXAMPLES / "majority_vote.sh")
    output_of(result)
    assert re.search(r"3 vote +32 +4 +28 +0", result.stderr)
    with (service.folder / "votes.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["truth"] for row in rows] == ["12", "15", "1,500", "9"]
    for row in rows:
        assert row["guess"] == re.findall(r"-?[0-9]+(?:[,.][0-9]+)*", row["solution"])[-1]
        assert float(row["agreement"]) * 8 in range(1, 9)


def test_the_two_turns_example(service):
    output_of(execute(service.folder, EXAMPLES / "two_turns.sh"))
    rows = read_rows(service.folder / "conversations.jsonl")
    assert [row["question_id"] for row in rows] == [1, 2, 3]
    messages = []
    for asked, name in zip(rows[0]["turns"], ["first", "second"], strict=True):
        messages.append({"role": "user", "content": asked})
        body = {"model": "chat", "messages": messages, "temperature": 0, "max_tokens": 64}
        messages.append(
            service.http.post("/v1/chat/completions", json=body, timeout=60).json()["choices"][0]["message"]
        )
        assert rows[0][name] == messages[-1]["content"]


def test_the_long_documents_example(service):
    output_of(execute(service.folder, EXAMPLES / "embed_documents.sh"))
    table = pq.read_table(service.folder / "documents.parquet")
    assert table.column_names == ["title", "index", "error", "embedding"]
    with Client() as client:
        chunks = client.run(read_rows(EXAMPLES / "documents.jsonl"), model="embed", chunk=64, overlap=8)
        plain = client.run([row["chunk"] for row in chunks], model="embed")
    assert len(chunks) > 10
    for row in table.to_pylist():
        own = [
            each["embedding"]
            for each, chunk in zip(plain, chunks, strict=True)
            if chunk["title"] == row["title"]
        ]
        mean = np.mean(own, axis=0)
        np.testing.assert_allclose(row["embedding"], mean / np.linalg.norm(mean), atol=1e-5)


def test_a_job_that_keeps_no_record_gives_an_empty_frame_of_each_kind(service):
    stages = [
        {"op": "keep", "column": "q", "equals": "b"},
        {"op": "embed", "model": "embed", "template": "{q}"},
    ]
    with Client() as client:
        for make in (pa.table, pd.DataFrame, pl.DataFrame, Dataset.from_dict):
            out = client.run(make({"q": ["a"]}), stages=stages)
            assert (len(out), len(out["embedding"])) == (0, 0)


def test_a_retry_with_changes_is_found_and_merged(service, call):
    write_rows(service.folder / "mixed.jsonl", [{"q": "One"}, {"text": "Two"}])
    flags = ["-m", "chat", "--input-column", "q", "-p", "max_tokens=2", "--name", "Mixed 100%", "--wait"]
    job_id = call("submit", "mixed.jsonl", *flags).stdout.strip()
    retry_id = output_of(call("jobs", "retry", job_id, "--template", "{text}", "--wait")).strip()
    merged = output_of(call("jobs", "results", job_id, "--merged", "--shape", "columns", "--keep", ""))
    assert [[*json.loads(line).values()][:2] for line in merged.splitlines()] == [[0, None], [1, None]]
    listed = output_of(call("jobs", "list", "--search", "100%", "--status", "completed", "--json"))
    assert [job["id"] for job in json.loads(listed)] == [retry_id, job_id]


def test_the_preference_example(service):
    assert re.search(
        r"in \d of 4 pairs", output_of(execute(service.folder, EXAMPLES / "score_preferences.sh", "judge"))
    )


def test_the_webhook_example_takes_only_signed_events(service, call):
    port, secret = free_port(), service.http.get("/v1/webhook_secret").json()["secret"]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, EXAMPLES / "webhook_receiver.py", port]
    with running(service.folder, *command, WEBHOOK_SECRET=secret) as receiver:
        unsigned = receiver.wait_for(lambda: httpx2.post(url, json={}, trust_env=False), httpx2.ConnectError)
        assert unsigned.status_code == 400
        result = call("submit", EXAMPLES / "passages.csv", "-m", "embed", "--webhook-url", url)
        receiver.wait_for_line(f"batch.completed {output_of(result)}")
