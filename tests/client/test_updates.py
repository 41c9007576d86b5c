"""Trials and updates from Python, on real models."""

from pathlib import Path

import batchyard
import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from batchyard.client.job import Job
from support.buckets import InBucket
from support.local_api import jsonl

ROWS = [{"key": key, "prompt": f"Question {key}"} for key in range(6)]
GROWN = [{"key": 9, "prompt": "New"}, ROWS[4], ROWS[0], {"key": 1, "prompt": "Changed"}, ROWS[2]]
CHAT = {"model": "chat", "max_tokens": 6, "temperature": 1, "id_column": "key", "progress": False}


def contents(output):
    if output.endswith(("/", ".parquet")):
        return pd.read_parquet(output).to_json()
    return Path(output).read_text()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("output", "options"),
    [
        ("out.csv", {"keep": []}),
        ("out.parquet", {"n": 2}),
        ("out.jsonl", {"shape": "columns", "output_column": "answer"}),
        ("out.jsonl", {"shape": "messages"}),
        ("out/", {}),
    ],
)
def test_an_update_writes_what_a_fresh_run_with_the_drawn_seed_does(served, home, output, options):
    served.run(ROWS, output=output, update=True, **CHAT, **options)
    seed = next(served.jobs()).info.seed
    returned = served.run(GROWN, output=output, update=True, **CHAT, **options)
    assert next(served.jobs()).info.reused == 3
    assert returned == served.run(GROWN, output=f"fresh-{output}", seed=seed, **CHAT, **options)
    assert contents(output) == contents(f"fresh-{output}")
    assert not list(home.glob(".*.new")) + list(home.glob(".*.old"))


def test_a_file_in_a_bucket_is_updated_from_shards_and_a_folder_there_is_refused(
    served, home, bucket, s3_server
):
    place = InBucket(s3_server, bucket).fill({"in/0.jsonl": jsonl(ROWS[:4])})
    options = {"output": f"{bucket}/out.csv", "update": True, **CHAT}
    served.run(f"{bucket}/in/", **options)
    before = place.read("out.csv")
    place.put("in/1.jsonl", jsonl(ROWS[4:]))
    served.run(f"{bucket}/in/", **options)
    job = next(served.jobs()).info
    assert (job.request_counts.completed, job.reused) == (6, 4)
    assert place.read("out.csv").startswith(before) and place.read("out.csv") != before
    with pytest.raises(batchyard.OptionError, match="cannot replace the folder s3://"):
        served.run(ROWS, **options | {"output": f"{bucket}/out/"})


def test_an_output_that_is_gone_or_was_written_without_ids_is_not_built_on(served, home):
    served.submit(ROWS, **CHAT).save("out.jsonl")
    served.run(ROWS, output="out.jsonl", update=True, **CHAT)
    assert next(served.jobs()).info.reused == 6
    Path("out.jsonl").unlink()
    served.run(ROWS, output="out.jsonl", update=True, **CHAT | {"max_tokens": 2})
    assert next(served.jobs()).info.reused == 0
    served.run(ROWS, output="out.jsonl", **CHAT | {"id_column": None})
    with pytest.raises(batchyard.OptionError, match="not written with `id_column`"):
        served.run(ROWS, output="out.jsonl", update=True, **CHAT)


@pytest.mark.parametrize("output", ["out.csv", "out/"])
def test_whatever_stops_an_update_leaves_the_earlier_output(served, home, output, monkeypatch):
    served.run(ROWS, output=output, **CHAT)
    before = contents(output)
    with pytest.raises(
        batchyard.OptionError, match=f"Cannot update {output}.*`temperature` 1, and now it is unset"
    ):
        served.run(GROWN, output=output, update=True, **CHAT | {"temperature": None})

    def broken(*_, **__):
        yield b"half"
        raise batchyard.UnavailableError("gone")

    with monkeypatch.context() as patch, pytest.raises(batchyard.UnavailableError):
        patch.setattr(Job, "export", broken)
        served.run(GROWN, output=output, update=True, **CHAT)
    wait, many = Job.wait, [{"key": key, "prompt": "Hello"} for key in range(3000)]
    with monkeypatch.context() as patch, pytest.raises(batchyard.BatchyardError, match="was cancelled"):
        patch.setattr(Job, "wait", lambda job: wait(job.cancel()))
        served.run(many, output=output, update=True, **CHAT)
    assert contents(output) == before
    served.run(GROWN, output=output, update=True, **CHAT)
    assert next(served.jobs()).info.reused >= 3 and contents(output) != before


def test_a_folder_is_put_back_after_a_crash_and_never_loses_a_file_of_the_users(served, home):
    served.run(ROWS, output="out/", **CHAT)
    Path("out").rename(".out.old")
    served.run(GROWN, output="out/", update=True, **CHAT)
    assert next(served.jobs()).info.reused == 3
    Path("out/_notes.txt").write_text("mine")
    before = snapshot(home / "out")
    with pytest.raises(batchyard.OptionError, match=r"_notes\.txt"):
        served.run(ROWS, output="out/", update=True, **CHAT)
    assert snapshot(home / "out") == before


@pytest.mark.parametrize(
    "make", [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, datasets.Dataset.from_list]
)
def test_a_trial_returns_its_rows_and_their_estimate(served, make):
    given = make(ROWS)
    tried = served.run(given, model="embed", limit=2, progress=False)
    estimate = batchyard.estimate_of(tried)
    assert isinstance(tried, type(given)) and len(tried) == 2
    assert estimate.rows == 6 and estimate.seconds > 0
    with pytest.raises(batchyard.OptionError, match="no estimate"):
        batchyard.estimate_of(given)


def test_a_sample_keeps_the_frames_index_and_the_whole_jobs_answers(served, home, capsys):
    frame, options = pd.DataFrame(ROWS, index=list("abcdef")), CHAT | {"id_column": None, "seed": 1}
    tried = served.run(frame, sample=3, **options | {"progress": True})
    pd.testing.assert_frame_equal(tried, served.run(frame, **options).loc[tried.index])
    assert "Estimate for all 6 rows" in capsys.readouterr().err
    Path("in.jsonl").write_bytes(jsonl(ROWS))
    assert batchyard.estimate_of(served.run("in.jsonl", sample=3, output="out.csv", **options)).rows == 6
