import shlex

import pytest
from batchyard.cli import progress
from batchyard.protocol.job_objects import JobObject
from batchyard.protocol.warnings import JobWarning
from batchyard.settings import Settings
from support.commands import batchyard, read_rows, write_rows
from support.local_api import envelope, local_api
from support.models import tiny_model


@pytest.mark.parametrize(
    ("command", "warnings"),
    [
        ("run rows.jsonl -m chat --model=embed", ["--model is given 2 times; only the last counts."]),
        (
            "jobs list --api-key a --api-key b --limit 0",
            ["--api-key is given 2 times; only the last counts."],
        ),
        (
            "run rows.jsonl -m m -p n=1 -p n=2",
            ["--param n is given more than once; only the last, 2, counts."],
        ),
        ("run rows.jsonl -m m -p n=1 -p seed=2 --system -m", []),
    ],
)
def test_a_flag_that_is_given_twice_is_warned_of(call, tmp_path, command, warnings):
    (tmp_path / "rows.jsonl").touch()
    lines = call(*shlex.split(command)).stderr.splitlines()
    assert lines[:-1] == [f"Warning: {warning}" for warning in warnings]


def test_a_long_jobs_warnings_are_told_once_while_it_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", -1)
    with local_api(Settings(data_dir=tmp_path)) as api:
        job = JobObject(**api.submit(inputs=[{"prompt": "Why?"}, {"prompt": " "}]).json())
        shown = progress.CommandProgress()
        for look in (api.planned, api.planned, api.finished):
            shown.show_job(JobObject(**look(job.id)))
    assert capsys.readouterr().err.count("Warning: line 2: the input column 'prompt' is blank") == 1


def test_a_warning_about_whole_files_names_no_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", -1)
    with local_api(Settings(data_dir=tmp_path)) as api:
        job = JobObject(**api.submit(inputs=["Why?"]).json())
    warning = JobWarning("files_passed_over", "some files are passed over", count=2, first_line=0)
    progress.CommandProgress().show_job(job.model_copy(update={"warnings": [warning]}))
    assert "Warning: some files are passed over" in capsys.readouterr().err


def test_another_services_batch_file_runs_on_the_last_model_named_and_the_summary_tells(tmp_path):
    rows = [envelope(name, model="gpt-4o-mini", max_tokens=2, ignore_eos=True) for name in "abc"]
    write_rows(tmp_path / "rows.jsonl", rows)
    result = batchyard(tmp_path, "run", "rows.jsonl", "-m", "first", "-m", tiny_model(), "-o", "out.jsonl")
    assert result.returncode == 0, result.stderr
    assert [row["response"]["body"]["model"] for row in read_rows(tmp_path / "out.jsonl")] == [
        str(tiny_model())
    ] * 3
    assert "3 of 3 rows succeeded" in result.stderr
    assert "Warning: 3 rows like line 1: the answer was cut off at 2 tokens" in result.stderr
    assert "Warning: 3 rows like line 1: the row names the model 'gpt-4o-mini'" in result.stderr
