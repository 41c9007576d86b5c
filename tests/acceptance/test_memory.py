"""Small inputs that ask for much memory, and large rows, with real processes under a limit on it."""

import io
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batchyard.settings import MIB
from support.large_rows import run_large_rows
from support.memory import killing_past
from support.stack import Stack
from support.trials import error_code, succeeded

pytestmark = pytest.mark.timeout(600)

CAP_BYTES = 400_000_000


@contextmanager
def capped(folder, postgres, redis_server, **engine):
    with Stack(folder, database_url=postgres.new_url(), broker_url=redis_server.new_url()) as stack:
        with killing_past(CAP_BYTES, stack.processes) as killed:
            stack.start_api()
            stack.start_coordinator()
            stack.start_stand_in("model", capacity=512, **engine)
            stack.wait_until_ready("model")
            yield stack
        assert not killed


@pytest.fixture(scope="module")
def stack(tmp_path_factory, postgres, redis_server):
    with capped(tmp_path_factory.mktemp("memory"), postgres, redis_server, answer_tokens=2048) as stack:
        yield stack


def test_a_small_parquet_file_of_huge_dictionary_cells_is_refused_and_its_job_can_be_deleted(stack):
    cells = pa.DictionaryArray.from_arrays([0] * 100, ["a" * 17 * MIB])
    pq.write_table(pa.table({"prompt": cells}), file := io.BytesIO(), compression="zstd", store_schema=False)
    assert file.tell() < 3000
    job = stack.wait_for_end(
        stack.submit(model="model", input_file_id=stack.upload(file.getvalue(), "a.parquet"))
    )
    assert job["status"] == "failed"
    assert [(error["code"], error["line"]) for error in job["errors"]["data"]] == [("line_too_long", 1)]
    stack.client.delete(f"/v1/jobs/{job['id']}").raise_for_status()


def test_a_result_too_large_to_build_fails_its_row_alone(stack):
    body = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
    rows = [{"body": body | {"n": n, "max_tokens": tokens}} for n, tokens in [(1, 8), (64, 2048), (1, 2048)]]
    job = stack.wait_for_end(stack.submit(model="model", inputs=rows))
    short, huge, long = stack.export(job["id"])
    assert error_code(huge) == "result_too_large"
    assert succeeded(short)
    assert len(long["response"]["body"]["choices"][0]["logprobs"]["content"]) == 2048


def test_600_rows_of_1_mb_are_planned_run_read_exported_and_retried(tmp_path, postgres, redis_server):
    engine = {"kind": "embedding", "dimensions": 1024, "max_length": 512}
    with capped(tmp_path, postgres, redis_server, **engine) as stack:
        assert list(run_large_rows(stack, "model", 600))[-1] == "retry"
