import json
import re
import shutil
import signal
import sqlite3
from contextlib import closing

from batchyard.rows.results import unpack
from support.commands import BATCHYARD, batchyard, mistake_of, read_rows, running, write_rows
from support.models import tiny_model

ROWS = 150


def saved_results(folder):
    """The replies that a run has committed so far, by index."""
    for path in folder.glob("data/runs/*/batchyard.db"):
        with closing(sqlite3.connect(path)) as database:
            found = database.execute('SELECT "index", body FROM results')
            return {index: json.loads(unpack(body)) for index, body in found}
    return {}


def test_a_run_resumes_after_kill_9_and_ctrl_c_and_keeps_what_it_had(tmp_path):
    rows = [{"prompt": "Tell a story.", "id": f"{index:04}"} for index in range(ROWS)]
    write_rows(tmp_path / "rows.jsonl", rows)
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    command = ["run", "rows.jsonl", "-m", model, "-o", "out.jsonl"]
    command += ["-p", "max_tokens=32", "-p", "ignore_eos=true"]
    slowly = ["--max-sequences", "1"]  # tuning is no part of a job's identity

    with running(tmp_path, *BATCHYARD, *command, *slowly) as first:
        first.wait_for(lambda: saved_results(tmp_path), ignoring=sqlite3.OperationalError)
        first.signal(signal.SIGKILL)
    after_kill = saved_results(tmp_path)
    (model / "notes.txt").write_text("Nor is a file that loading does not read.")

    # A lease that was waited out, and not released, would hold this run up for an hour.
    with running(tmp_path, *BATCHYARD, *command, *slowly, BATCHYARD_LEASE_SECONDS="3600") as second:
        second.wait_for_line("Loading")
        assert "this very job" in mistake_of(batchyard(tmp_path, *command))
        second.wait_for_line("Resuming")
        second.wait_for(lambda: len(saved_results(tmp_path)) > len(after_kill))
        assert second.signal(signal.SIGINT) == 130
        assert "The same command resumes" in second.log()
        assert "Traceback" not in second.log()
    kept = saved_results(tmp_path)
    assert after_kill.items() < kept.items()
    assert len(kept) < ROWS
    assert not (tmp_path / "out.jsonl").exists()

    with running(tmp_path, *BATCHYARD, *command) as third:
        assert third.end() == 0, third.log()
        assert int(re.search(rf"Resuming: (\d+) of {ROWS} rows", third.log())[1]) >= len(kept)
    assert [result["columns"] for result in read_rows(tmp_path / "out.jsonl")] == rows
    results = read_rows(tmp_path / "out.jsonl")
    assert {index: results[index]["response"]["body"] for index in kept} == kept
    assert not list((tmp_path / "data" / "runs").iterdir())


def test_a_dry_run_counts_tokens_without_the_models_weights(tmp_path):
    shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write_rows(tmp_path / "rows.jsonl", [{"prompt": [7, 8, 9]}, {"prompt": [7] * 600}, {"prompt": [7, 8]}])
    result = batchyard(tmp_path, "run", "rows.jsonl", "-m", "model", "--endpoint", "completions", "--dry-run")
    assert "Dry run: 3 rows, 1 bad, 5 input tokens.\n- line 2: the input has 600 tokens" in result.stderr
    assert result.returncode == 1
