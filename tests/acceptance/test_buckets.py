"""`run` on shards, with a real model and a real S3 server."""

import re
import signal
import sqlite3
from contextlib import closing

import numpy as np
import pandas
from sentence_transformers import SentenceTransformer
from support.buckets import InBucket, OnDisk
from support.commands import EXAMPLES, batchyard, execute, running
from support.models import tiny_model

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [f"Passage {index}. " + "It goes on. " * 12 for index in range(240)]


def rows_done(folder):
    for path in folder.glob("data/runs/*/batchyard.db"):
        with closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT count(*) FROM results").fetchone()[0]
    return 0


def test_shards_in_a_bucket_become_vectors_in_a_bucket_though_the_run_is_killed(tmp_path, bucket, s3_server):
    frame = pandas.DataFrame({"id": range(240), "text": TEXTS})
    shards = {f"shards/{at:03}.parquet": frame[at : at + 30].to_parquet() for at in range(0, 240, 30)}
    place = InBucket(s3_server, bucket).fill(shards)
    command = [EXAMPLES / "embed_bucket.sh", MODEL, f"{bucket}/shards/", f"{bucket}/vectors/"]
    variables = {"BATCHYARD_PART_BYTES": "100000", "OMP_NUM_THREADS": "1"}

    with running(tmp_path, *command, **variables) as first:
        first.wait_for(lambda: rows_done(tmp_path), ignoring=sqlite3.OperationalError)
        first.signal(signal.SIGKILL)
    assert 0 < (kept := rows_done(tmp_path)) < len(frame)
    second = execute(tmp_path, *command, **variables)
    assert second.returncode == 0, second.stderr
    assert int(re.search(r"Resuming: (\d+) of", second.stderr)[1]) >= kept

    vectors = place.frame("vectors")
    assert len(place.names("vectors")) > 4
    pandas.testing.assert_frame_equal(vectors[["id", "text"]], frame)
    expected = SentenceTransformer(MODEL, device="cpu").encode(frame["text"][::40].tolist())
    np.testing.assert_allclose(np.stack(vectors["embedding"][::40]), expected, atol=1e-4)


def test_a_run_whose_parts_cannot_be_written_keeps_its_results(tmp_path):
    # No check before the work minds a hidden folder, but it is in the way of the file of that name.
    place = OnDisk(tmp_path / "root").fill({"in/1.csv": b"text\na\nb", "out/_SUCCESS/in-the-way": b""})
    command = ["run", "-m", tiny_model("bert", "embedding"), "--input-url", f"{place.url}/in"]
    command += ["--output-url", f"{place.url}/out"]
    first = batchyard(tmp_path, *command, BATCHYARD_STORAGE_ROOTS=place.url)
    assert first.returncode == 2
    assert first.stderr.endswith("run it again, with --output as well.\n")
    second = batchyard(tmp_path, *command, "-o", "root/saved/")
    assert second.returncode == 1, second.stderr
    assert place.frame("saved")["text"].tolist() == ["a", "b"]
    assert not any(tmp_path.glob("data/runs/*"))
