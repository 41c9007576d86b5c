"""Rows of 1 MB, and every place that has to hold them: a plan, a worker, pages, exports and a retry."""

import json
import random
import tempfile

import pyarrow.parquet as pq

ROW_BYTES = 1_000_000
LONG_SECONDS = 3600


def write_large_rows(file, rows):
    """One in four has a short text beside its large note. The others are too long for the model."""
    draw = random.Random(0)
    words = " ".join(draw.randbytes(3).hex() for _ in range(ROW_BYTES // 3))
    for index in range(rows):
        start = draw.randrange(ROW_BYTES)
        large = words[start : start + ROW_BYTES]
        row = {"text": large, "note": "long"} if index % 4 else {"text": f"row {index}", "note": large}
        file.write(json.dumps(row).encode() + b"\n")


def run_large_rows(stack, model, rows):
    """Takes them through an embedding model, and yields each stage's name when it is over."""
    stack.client.timeout = LONG_SECONDS
    with tempfile.TemporaryFile() as file:
        write_large_rows(file, rows)
        file.seek(0)
        file_id = stack.upload(file)
    yield "upload"

    job = stack.wait_for_end(stack.submit(model=model, input_file_id=file_id), LONG_SECONDS)
    too_long = sum(bool(index % 4) for index in range(rows))
    assert job["request_counts"] == {"total": rows, "completed": rows - too_long, "failed": too_long}, job
    stack.client.delete(f"/v1/files/{file_id}").raise_for_status()
    yield "planning and running"

    sizes = {
        result["index"]: max(map(len, result["columns"].values()))
        for result in stack.follow_cursor(job["id"], limit=1000, include_input=True)
    }
    assert sizes == dict.fromkeys(range(rows), ROW_BYTES)
    yield "/results"

    for name in ("jsonl", "csv", "parquet"):
        assert exported_rows(stack, job["id"], name) == rows
        yield f"export as {name}"

    retry_id = stack.client.post(f"/v1/jobs/{job['id']}/retry").raise_for_status().json()["id"]
    retry = stack.wait_for_end(retry_id, LONG_SECONDS)
    assert retry["request_counts"] == {"total": too_long, "completed": 0, "failed": too_long}, retry
    yield "retry"


def exported_rows(stack, job_id, file_format):
    """For results with no line break in a cell."""
    download = stack.client.stream("GET", f"/v1/jobs/{job_id}/export", params={"format": file_format})
    with download as reply, tempfile.TemporaryFile() as file:
        chunks = reply.raise_for_status().iter_bytes()
        if file_format != "parquet":
            return sum(chunk.count(b"\n") for chunk in chunks) - (file_format == "csv")
        file.writelines(chunks)
        return pq.read_metadata(file).num_rows
