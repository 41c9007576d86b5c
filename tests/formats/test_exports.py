import json
import math
import struct

import pyarrow as pa
import pytest
from batchyard.exports import flat
from batchyard.formats import parquet_output
from batchyard.rows.lines import Row
from batchyard.rows.parsing import parse_row
from batchyard.rows.spec import JobSpec
from batchyard.stages.pairs import pair_of
from support.files import LIMITS, as_csv, as_parquet, chat, table


def test_a_table_has_a_line_for_each_answer_and_one_for_each_error():
    lines = as_csv(
        table([{"text": "Q", "output": "mine", "input.output": "too"}, {"late": [1]}], chat("A", "B"))
    )
    assert list(lines[0]) == [
        *("text", "input.input.output", "input.output", "late"),
        *("index", "custom_id", "choice", "error", "output", "finish_reason"),
    ]
    assert [(line["index"], line["choice"], line["output"]) for line in lines] == [
        ("0", "0", "A"),
        ("0", "1", "B"),
        ("1", "", ""),
    ]
    assert (lines[1]["input.input.output"], lines[2]["late"]) == ("mine", "[1]")
    assert lines[2]["error"].startswith("line 2: no input")


def test_cells_that_a_spreadsheet_would_run_stay_text():
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "-5", "+1.5e3", -7, "a=b"]
    lines = as_csv(table([{"text": "Q", "=name": cell} for cell in cells], chat("=cmd()")))
    expected = ["'=1+1", "'+A1", "'-2+3", "'@SUM(A1)", "'\t=1", "-5", "+1.5e3", "-7", "a=b"]
    assert [line["'=name"] for line in lines] == expected
    assert lines[0]["output"] == "'=cmd()"


@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_vectors_are_float32_lists(encoding):
    body, vectors = {"data": [{"embedding": encoding}] * 2}, struct.pack("<4f", 0.5, -2, 3, 0.1)
    expected = [[0.5, -2.0], list(struct.unpack("<2f", vectors[8:]))]
    column = as_parquet(table([{"text": "Q"}], body, "embedding", vectors=vectors))["embedding"]
    assert (column.type.value_type, column.to_pylist()) == (pa.float32(), expected)
    lines = as_csv(table([{"text": "Q"}], body, "embedding", vectors=vectors))
    assert [json.loads(line["embedding"]) for line in lines] == expected


def test_a_head_with_several_labels_exports_its_logits():
    body = {"data": [{"score": None, "logits": [1.0, 2.0]}]}
    assert as_parquet(table([{"text": "Q"}], body, "reward", labels=2))["logits"].to_pylist() == [[1.0, 2.0]]


def test_a_ranking_is_exported_in_the_order_of_its_documents():
    body = {"results": [{"index": 1, "relevance_score": 9.0}, {"index": 0, "relevance_score": 3.0}]}
    assert as_parquet(table([{"text": "Q"}], body, "reward"))["score"].to_pylist() == [3.0, 9.0]


@pytest.mark.parametrize(
    ("cells", "kind", "expected"),
    [
        ([None, "007"], pa.string(), None),
        ([1, 2**63 - 1], pa.int64(), None),
        ([1, 0.5], pa.float64(), None),
        ([True, None], pa.bool_(), None),
        ([[], [{"a": 1}]], pa.list_(pa.struct({"a": pa.int64()})), None),
        ([7, "7"], pa.string(), ["7", '"7"']),
        ([1, True], pa.string(), ["1", "true"]),
        ([2**53 + 1, 0.5], pa.string(), ["9007199254740993", "0.5"]),
        ([2**64], pa.string(), ["18446744073709551616"]),
        ([{}], pa.string(), ["{}"]),
        (["\U0001f600 \ud800"], pa.string(), ["\U0001f600 \\ud800"]),
    ],
)
def test_a_json_column_gets_the_parquet_type_that_changes_no_value(cells, kind, expected, monkeypatch):
    monkeypatch.setattr(flat, "BATCH_LINES", 1)
    monkeypatch.setattr(parquet_output, "GROUP_BYTES", 1)
    column = as_parquet(table([{"text": "Q", "x": cell} for cell in cells]))["x"]
    assert (column.type, column.to_pylist()) == (kind, expected or cells)


def test_a_ranking_cut_to_its_best_says_which_documents_those_are():
    body = {"results": [{"index": 4, "relevance_score": 9.0}, {"index": 2, "relevance_score": 3.0}]}
    exported = as_parquet(table([{"text": "Q"}], body, "reward"))
    assert exported.select(["choice", "score"]).to_pydict() == {"choice": [2, 4], "score": [3.0, 9.0]}


RIVAL = {"token": "B", "bytes": [66], "logprob": -2.0}
TOKENS = [{"token": "A", "bytes": [65], "logprob": -0.5, "top_logprobs": [RIVAL]}]
CALLS = [{"type": "function_call", "name": "tide"}]
MESSAGE = {"content": "A", "reasoning_content": "Hm.", "tool_calls": CALLS}
CHOICE = {"message": MESSAGE, "logprobs": {"content": TOKENS}, "finish_reason": "stop", "truncated_tokens": 3}
RESPONSE = {
    "status": "completed",
    "truncated_tokens": 3,
    "output": [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "message", "content": [{"text": "A", "logprobs": TOKENS}]},
        *CALLS,
    ],
}


@pytest.mark.parametrize("body", [{"choices": [CHOICE]}, RESPONSE], ids=["chat", "responses"])
def test_what_a_reply_holds_beside_its_text_is_exported(body):
    rows = [{"no": "input"}, {"text": "Q"}]
    failed, line = as_parquet(table(rows, body)).to_pylist()
    assert list(line)[-6:] == [
        *("output", "finish_reason"),
        *("logprobs", "reasoning", "truncated_tokens", "tool_calls"),
    ]
    assert (line["logprobs"], line["reasoning"], line["truncated_tokens"]) == (TOKENS, "Hm.", 3)
    assert (line["output"], json.loads(line["tool_calls"]), failed["logprobs"]) == ("A", CALLS, None)
    _, line = as_csv(table(rows, body))
    assert (json.loads(line["logprobs"]), line["reasoning"], line["truncated_tokens"]) == (TOKENS, "Hm.", "3")
    assert json.loads(line["tool_calls"]) == CALLS


def test_a_completions_logprobs_are_exported_in_the_form_of_a_chats():
    logprobs = {"tokens": ["Q", "A"], "token_logprobs": [None, -0.5], "top_logprobs": [None, {"B": -2.0}]}
    body = {"choices": [{"text": "QA", "logprobs": logprobs, "finish_reason": "stop"}]}
    assert as_parquet(table([{"text": "Q"}], body))["logprobs"].to_pylist() == [
        [
            {"token": "Q", "bytes": None, "logprob": None, "top_logprobs": []},
            {"token": "A", "bytes": None, "logprob": -0.5, "top_logprobs": [RIVAL | {"bytes": None}]},
        ]
    ]


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("embedding", {"data": [{"embedding": [1.0]}, {"embedding": [2.0], "truncated_tokens": 7}]}),
        ("reward", {"data": [{"score": 1.0}, {"score": 2.0, "truncated_tokens": 7}]}),
    ],
)
def test_an_input_that_was_cut_says_so_in_the_export(kind, body):
    assert as_parquet(table([{"text": "Q"}], body, kind))["truncated_tokens"].to_pylist() == [None, 7]


def test_a_users_column_keeps_a_name_that_only_some_exports_use():
    row = {"text": "Q", "reasoning": "mine", "logprobs": {"a": 1}, "reasoning_content": "too"}
    assert table([row]).header == [*row, "index", "custom_id", "choice", "error", "output", "finish_reason"]
    [line] = as_parquet(table([row], {"choices": [CHOICE]})).to_pylist()
    assert (line["reasoning"], line["output.reasoning"]) == ("mine", "Hm.")
    assert (line["logprobs"], line["output.logprobs"]) == ({"a": 1}, TOKENS)


def test_numbers_with_nan_among_them_stay_numbers():
    rows = [{"text": "Q", "x": x, "deep": [{"y": x}]} for x in (math.nan, 1, 0.5, -math.inf)]
    exported = as_parquet(table(rows))
    assert str(exported["x"].to_pylist()) == "[nan, 1.0, 0.5, -inf]"
    assert exported["deep"].to_pylist()[2:] == [[{"y": 0.5}], [{"y": -math.inf}]]


def test_a_pair_is_the_best_answer_against_the_worst_in_the_form_of_its_prompt():
    spec = JobSpec("best_of_n", "m", "/v1/chat/completions")
    talk = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    cases = [
        ({"text": "Q"}, chat("best", "mid", "no")),
        ({"text": "Q"}, chat("tie", "tie")),
        ({"messages": talk}, chat("yes", "no")),
    ]
    rows = [
        parse_row(Row(index, 1, json.dumps(row).encode()), spec, LIMITS)
        for index, (row, _) in enumerate(cases)
    ]
    plain, conversation = filter(None, map(pair_of, rows, [body for _, body in cases]))
    assert plain == {
        "prompt": "Q",
        "chosen": "best",
        "rejected": "no",
        "chosen_score": 4,
        "rejected_score": 2,
        "index": 0,
    }
    assert (conversation["prompt"], conversation["chosen"]) == (
        talk,
        [{"role": "assistant", "content": "yes"}],
    )
