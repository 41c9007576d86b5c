"""Each kind of frame goes in, and the same kind comes out with the model's own answers."""

import datetime
import decimal
import warnings
from functools import cache

import batchyard
import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from batchyard.client.choosing import paths_in
from support.models import tiny_model
from transformers import AutoModelForCausalLM, AutoTokenizer

# Of unlike lengths, so that they do not finish in their order.
QUESTIONS = ["Name a river that runs through the old town.", "Why?", "Où est la gare ?", "Count to ten now."]
GREEDY = {"model": "chat", "max_tokens": 5, "temperature": 0}
ASK = GREEDY | {"template": "Q: {question}"}
TOO_LONG = "long " * 2000


@cache
def reference():
    return AutoTokenizer.from_pretrained(tiny_model()), AutoModelForCausalLM.from_pretrained(tiny_model())


@cache
def answer_to(text):
    tokenizer, model = reference()
    turn = [{"role": "user", "content": text}]
    prompt = torch.tensor([tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]])
    tokens = model.generate(prompt, max_new_tokens=5, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True)


@pytest.fixture
def answers():
    found = [answer_to(f"Q: {question}") for question in QUESTIONS]
    assert len(set(found)) > 1
    return found


def awkward_frame():
    return pd.DataFrame(
        {
            "question": QUESTIONS,
            "count": pd.array([1, None, 3, 4], dtype="Int8"),
            "size": pd.Categorical(["s", "l", "s", None], ["s", "m", "l"], ordered=True),
            "at": pd.date_range("2024-03-30", periods=4, tz="Europe/Paris"),
            "span": pd.interval_range(0, 4),
            "month": pd.period_range("2024-01", periods=4, freq="M"),
            "weight": np.array([0.1, np.nan, np.inf, 2], np.float32),
            "price": [decimal.Decimal("1.10")] * 4,
            "mixed": [1, "a", object(), {"b": [np.int64(2), pd.NA, datetime.date(2024, 1, 1)]}],
            "wave": [1j, 2, 3, 4],
            "rare": pd.arrays.SparseArray([0, 0, 1, 0]),
            "vector": list(np.eye(4)),
            "huge": [2**70, 1, 2, 3],
            7: list("abcd"),
        }
    )


INDEXES = {
    "plain": pd.RangeIndex(4),
    "stepped": pd.RangeIndex(10, 2, -2),
    "repeated": pd.Index(["b", "a", "b", "a"], name="key"),
    "named like a column": pd.Index([3, 1, 2, 0], name="question"),
    "named like ours": pd.Index([3, 1, 2, 0], name="index"),
    "levels": pd.MultiIndex.from_product([["x", "y"], [2, 1]], names=["group", 0]),
    "mixed": pd.Index([1, "a", (2, 3), None]),
}


@pytest.mark.parametrize("index", INDEXES)
def test_a_pandas_frame_keeps_its_index_and_dtypes(served, answers, index):
    frame = awkward_frame().set_axis(INDEXES[index])
    before = frame.copy()
    out = served.run(frame, **ASK)
    assert out["output"].tolist() == answers
    assert out["error"].isna().all()
    pd.testing.assert_frame_equal(out[list(frame)], before)
    pd.testing.assert_frame_equal(frame, before)


def test_a_polars_frame_keeps_its_dtypes(served, answers):
    frame = pl.DataFrame(
        {
            "question": QUESTIONS,
            "size": pl.Series(["s", "l", "s", None], dtype=pl.Enum(["s", "m", "l"])),
            "count": pl.Series([1, 2, 3, None], dtype=pl.UInt8),
            "meta": [{"tag": "a", "at": datetime.date(2024, 1, 1)}] * 4,
        }
    )
    out = served.run(frame, **ASK)
    assert out["output"].to_list() == answers
    assert out.select(frame.columns).equals(frame) and out.select(frame.columns).schema == frame.schema
    objects = frame.with_columns(pl.Series("thing", [object()] * 4, pl.Object))
    assert served.run(objects, **ASK)["thing"].to_list() == objects["thing"].to_list()


def test_an_arrow_table_keeps_its_schema(served, answers):
    size = pa.array(["s", "l", "s", None]).dictionary_encode()
    table = pa.table(
        {"question": pa.array(QUESTIONS, pa.large_string()), "size": size}, metadata={"by": "me"}
    )
    out = served.run(table, **ASK)
    assert out["output"].to_pylist() == answers
    assert out.select(table.column_names).equals(table, check_metadata=True)


def test_a_dataset_keeps_its_features_and_its_shuffled_order(served, answers):
    whole = datasets.Dataset.from_dict({"question": QUESTIONS, "label": [0, 1, 1, 0]}, split="test")
    chosen = whole.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).select([2, 0, 3])
    out = served.run(chosen, **ASK)
    assert list(out["output"]) == [answers[2], answers[0], answers[3]]
    assert out.select_columns(chosen.column_names).to_list() == chosen.to_list()
    assert (out.features["label"], out.split) == (chosen.features["label"], "test")


def test_dicts_keep_their_own_keys_and_values(served, answers):
    rows = [{"question": question, f"own{at}": {at}} for at, question in enumerate(QUESTIONS)]
    out = served.run(rows, **ASK)
    assert [row["output"] for row in out] == answers
    assert all(row.items() < result.items() for row, result in zip(rows, out, strict=True))
    assert "own0" not in out[1] and "output" not in rows[0]


@pytest.mark.parametrize("container", [list, iter, np.array, pd.Series, pl.Series])
def test_texts_become_the_column_text(served, container):
    out = served.run(container(QUESTIONS), **GREEDY)
    out = out.to_pandas() if container is pl.Series else pd.DataFrame(out)
    assert out["text"].tolist() == QUESTIONS
    assert out["output"].tolist() == [*map(answer_to, QUESTIONS)]


def test_conversations_are_the_same_in_a_list_and_in_a_frame(served):
    talks = [[{"role": "user", "content": QUESTIONS[0]}]]
    talks.append([{"role": "user", "content": [{"type": "text", "text": QUESTIONS[1]}]}])
    expected = [*map(answer_to, QUESTIONS[:2])]
    assert [row["output"] for row in served.run(talks, **GREEDY)] == expected
    assert served.run(pd.DataFrame({"messages": talks}), **GREEDY)["output"].tolist() == expected


def test_a_template_reads_a_named_index_and_a_saved_file_has_it(served, answers, tmp_path):
    frame = pd.DataFrame({"n": [4, 3, 2, 1]}, pd.Index(QUESTIONS, name="question"))
    job = served.submit(frame, **ASK)
    frame.index = list("abcd")  # too late to matter
    job.save(tmp_path / "out.parquet")
    for out in (job.to_pandas(), served.job(job.id).to_pandas(), pd.read_parquet(tmp_path / "out.parquet")):
        assert out["output"].to_dict() == dict(zip(QUESTIONS, answers, strict=True))
    assert job.to_arrow()["output"].to_pylist() == answers


def test_a_path_gives_a_table_or_the_path_of_its_output(served, answers, home):
    pd.DataFrame({"question": QUESTIONS}).to_csv("in.csv", index=False)
    assert served.run("in.csv", **ASK)["output"].to_pylist() == answers
    written = served.run([home / "in.csv"], output=home / "out.parquet", **ASK)
    assert pd.read_parquet(written)["output"].tolist() == answers


def test_only_names_of_data_files_make_a_list_of_texts_paths():
    assert paths_in(["a.jsonl", "parts/b.csv.gz", "s3://bucket/c/"]) == [
        "a.jsonl",
        "parts/b.csv.gz",
        "s3://bucket/c/",
    ]
    for texts in (["a.jsonl", "Why?"], ["How do I open a.csv"], ["README.md"], ["."], []):
        assert paths_in(texts) == []


def test_failed_rows_have_an_error_and_give_one_warning_at_the_callers_line(served):
    frame = pd.DataFrame({"text": ["short", TOO_LONG, None, "fine"]}, list("abcd"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        out = served.run(frame, model="embed")
    assert [(each.category, each.filename) for each in caught] == [(batchyard.FailedRowsWarning, __file__)]
    assert "2 of 4 rows" in str(caught[0].message)
    assert out["error"].notna().tolist() == out["embedding"].isna().tolist() == [False, True, True, False]
    assert "tokens" in out.loc["b", "error"]


def test_a_retry_gives_the_failed_rows_under_their_own_index(served):
    job = served.submit(pd.DataFrame({"text": ["short", TOO_LONG, "fine"]}, list("abc")), model="embed")
    with pytest.warns(batchyard.FailedRowsWarning):
        assert job.wait().retry().to_pandas().index.tolist() == ["b"]


def test_no_column_of_the_users_is_lost_to_one_of_ours(served, answers):
    frame = pd.DataFrame({"question": QUESTIONS, "index": 7, "error": "mine", "logprobs": 0.5})
    out = served.run(frame, logprobs=True, **ASK)
    assert out[["index", "input.error", "logprobs"]].values.tolist() == [[7, "mine", 0.5]] * 4
    assert out["error"].isna().all() and out["output.logprobs"].notna().all()


def test_several_answers_are_a_list_in_their_own_row_and_feed_the_next_job(served, answers):
    frame = pd.DataFrame({"question": QUESTIONS}, INDEXES["repeated"])
    out = served.run(frame, n=2, output_column="answer", **ASK)
    assert [list(cell) for cell in out["answer"]] == [[answer] * 2 for answer in answers]
    last = served.run(out, model="embed", input_column="question", output_column="vector")
    assert last.index.equals(frame.index)
    assert {"question", "answer", "vector", "error"} <= set(last) and not any(
        "input." in name for name in last
    )


def test_a_dry_run_gives_the_jobs_counts(served):
    info = served.run(["short", TOO_LONG], model="embed", dry_run=True)
    assert (info.request_counts.failed, info.errors.data[0].line) == (1, 2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: pd.DataFrame({"text": []}), "no rows"),
        (list, "no rows"),
        (lambda: pd.DataFrame([["a", "b"]], columns=["text", "text"]), "Two columns are called 'text'"),
        (lambda: pd.DataFrame({"question": ["Why?"]}), "the row has 'question'"),
        (lambda: ["Why?", 3], "Item 1 is of the type int"),
        (lambda: {"text": ["Why?"]}, "from a dict"),
        (lambda: 3.5, "from a float"),
        (lambda: "missing.csv", "missing.csv does not exist"),
        (lambda: pl.LazyFrame({"text": ["Why?"]}), "collect"),
        (lambda: datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})), "'train'"),
        (lambda: datasets.Dataset.from_dict({"text": ["a"]}).with_transform(dict), "transform"),
    ],
)
def test_what_is_not_rows_is_refused_before_anything_starts(home, data, cause):
    with pytest.raises(batchyard.InputError, match=cause):
        batchyard.run(data(), model="never-loaded")
    assert not (home / "data").exists()
