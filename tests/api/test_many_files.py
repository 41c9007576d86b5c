"""Several files as one job, and the one table that their columns make."""

import datetime
import gzip
import io
import json
from decimal import Decimal

import datasets
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batchyard.settings import Settings
from support.local_api import jsonl, local_api, refusal

NOON = datetime.datetime(2024, 2, 1, 12)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with local_api(Settings(data_dir=tmp_path_factory.mktemp("data"))) as api:
        yield api


def parquet(table):
    sink = io.BytesIO()
    table.to_parquet(sink) if hasattr(table, "to_parquet") else pq.write_table(table, sink)
    return sink.getvalue()


def with_column(values):
    """A file's suffix and bytes. An Arrow array makes Parquet, and a list makes JSONL."""
    if isinstance(values, list):
        return "jsonl", jsonl({"text": "a", "x": value} for value in values)
    return "parquet", parquet(pa.table({"text": ["a"] * len(values), "x": values}))


def ran(api, files, **request):
    ids = [api.upload(data, name) for name, data in files.items()]
    return api.ran(**{"model": "embed", "input_file_ids": ids} | request)


def ran_on_columns(api, *columns):
    files = map(with_column, columns)
    return ran(api, {f"{name}.{suffix}": data for name, (suffix, data) in zip("abc", files, strict=False)})


def table_of(api, job):
    return pq.read_table(io.BytesIO(api.export(job, format="parquet")))


def test_files_of_any_formats_give_the_answers_of_one_file(api):
    rows = [{"id": str(index), "prompt": "The same prompt"} for index in range(7)]
    request = {"model": "chat", "params": {"seed": 3, "temperature": 1}}
    files = {
        "1.jsonl.gz": gzip.compress(jsonl(rows[:2])),
        "2.csv": pandas.DataFrame(rows[2:5]).to_csv(index=False).encode(),
        "3.parquet": parquet(pa.Table.from_pylist(rows[5:])),
    }
    whole = api.ran(input_file_id=api.upload(jsonl(rows)), **request)
    expected = table_of(api, whole)
    assert len(set(expected["output"].to_pylist())) == len(rows)
    assert table_of(api, ran(api, files, **request)).equals(expected)


def test_empty_shards_are_told_of_and_change_nothing(api):
    empty = {
        "1.jsonl": b"",
        "2.csv": b"text\n",
        "4.parquet": parquet(pa.table({"text": pa.array([], pa.int8())})),
        "5.parquet": b"",
        "6.json": b"[]",
    }
    job = ran(api, dict(sorted((empty | {"3.jsonl": jsonl([{"text": "a"}])}).items())))
    assert table_of(api, job).select(["text", "index"]).to_pylist() == [{"text": "a", "index": 0}]
    assert [(warning["code"], warning["count"]) for warning in job["warnings"]] == [("empty_shard", 5)]
    job = ran(api, empty)
    assert (job["status"], job["errors"]["data"][0]["code"]) == ("failed", "empty_file")


def test_an_error_names_the_file_and_the_line(api):
    good = jsonl([{"text": "a"}] * 3)
    job = ran(api, {"a/1.jsonl": good, "b/1.jsonl": good + b"{broken\n"})
    assert table_of(api, job)["error"][6].as_py().startswith("b/1.jsonl, line 4: ")
    job = ran(api, {"1.jsonl": good, "2.csv": b"text\na\nb,c\n"})
    (error,) = job["errors"]["data"]
    assert (job["status"], error["line"], error["message"][:5]) == ("failed", 3, "2.csv")
    ids = [api.upload(good), api.upload(b"PAR1 cut short", "cut.parquet")]
    assert "cut.parquet" in refusal(api.submit(inputs=None, input_file_ids=ids))["message"]


def test_a_job_has_one_input(service):
    file_id = service.upload(jsonl([{"text": "a"}]))
    for request in (
        {"input_file_ids": [file_id], "input_file_id": file_id},
        {"input_file_ids": [file_id], "inputs": ["a"]},
        {"input_file_ids": [file_id, file_id]},
        {"input_file_ids": []},
    ):
        assert "input_file_ids" in refusal(service.submit(**request))["message"]
    refusal(service.submit(input_file_ids=[file_id, "file-none"]), 404)


def test_a_column_that_a_file_lacks_is_null_there(service):
    required = pa.schema([pa.field("text", pa.string(), False), pa.field("when", pa.timestamp("us"), False)])
    files = {
        "1.parquet": parquet(pa.table({"text": ["a"], "when": [NOON]}, required)),
        "2.parquet": parquet(pa.table({"size": pa.array([7], pa.int8()), "text": ["b"]})),
        "3.jsonl": jsonl([{"text": "c", "tags": ["x"]}]),
    }
    table = table_of(service, ran(service, files)).select(range(4))
    assert table.to_pydict() == {
        "text": ["a", "b", "c"],
        "when": [NOON, None, None],
        "size": [None, 7, None],
        "tags": [None, None, ["x"]],
    }
    assert table["size"].type == pa.int8()


def categories(names):
    return pa.DictionaryArray.from_arrays(pa.array(range(len(names)), pa.int8()), names)


JOINED = [
    (pa.array([1], pa.int8()), pa.array([2**40]), pa.int64()),
    (pa.array([200], pa.uint8()), pa.array([-1], pa.int8()), pa.int16()),
    (pa.array([1]), pa.array([0.5]), pa.float64()),
    (pa.array([0.1], pa.float32()), pa.array([0.1]), pa.float64()),
    (pa.array(["a"]), pa.array(["b"], pa.large_string()), pa.large_string()),
    (pa.array([None], pa.float64()), pa.array(["b"]), pa.string()),
    (pa.array([None]), pa.array([NOON]), pa.timestamp("us")),
    (pa.array([NOON], pa.timestamp("ms")), pa.array([NOON.replace(microsecond=1)]), pa.timestamp("us")),
    (pa.array([Decimal("10.5")]), pa.array([Decimal("0.125")]), pa.decimal128(5, 3)),
    (pa.array([[]]), pa.array([[1]], pa.list_(pa.int8(), 1)), pa.list_(pa.int8())),
    (categories(["a"]), pa.array(["b"]), pa.string()),
    (
        categories([f"a{at}" for at in range(100)]),
        categories([f"b{at}" for at in range(100)]),
        pa.dictionary(pa.int32(), pa.string()),
    ),
    (pa.array([1], pa.int8()), [1000], pa.int64()),
    (pa.array([0.5]), [1], pa.float64()),
    (pa.array([None], pa.int8()), ["b"], pa.string()),
    (pa.array([NOON]), [None], pa.timestamp("us")),
]


@pytest.mark.parametrize(("first", "second", "kind"), JOINED, ids=range(len(JOINED)))
def test_types_that_differ_are_joined_with_no_value_changed(service, first, second, kind):
    for columns in ((first, second), (second, first)):
        column = table_of(service, ran_on_columns(service, *columns))["x"]
        values = [
            value for each in columns for value in (each if isinstance(each, list) else each.to_pylist())
        ]
        assert (column.type, column.to_pylist()) == (kind, values)


def test_structs_get_each_others_fields_and_half_a_surrogate_pair_stays_text(service):
    job = ran_on_columns(service, pa.array([{"a": 1}]), pa.array([{"b": "x"}]), [{"a": 0.5, "b": "\ud800"}])
    assert table_of(service, job)["x"].to_pylist() == [
        {"a": 1, "b": None},
        {"a": None, "b": "x"},
        {"a": 0.5, "b": "\\ud800"},
    ]


REFUSED = [
    (pa.array([1]), pa.array(["1"])),
    (pa.array([2**53 + 1]), pa.array([0.5])),
    (pa.array([[2**53 + 1]]), pa.array([[0.5]])),
    (pa.array([2**63], pa.uint64()), pa.array([-1])),
    (pa.array([b"a"]), pa.array(["a"])),
    (pa.array([True]), pa.array([1])),
    (pa.array([NOON]), pa.array([NOON], pa.timestamp("us", "UTC"))),
    (pa.array([1], pa.duration("s")), pa.array([1], pa.duration("ms"))),
    (pa.array([{"a": 1}]), pa.array([{"a": [1]}])),
    (pa.array([NOON]), ["soon"]),
    (pa.array([1]), [1, "one"]),
]


@pytest.mark.parametrize(("first", "second"), REFUSED, ids=range(len(REFUSED)))
def test_types_that_cannot_be_joined_are_refused_with_both_files_named(service, first, second):
    for columns, named in (((first, second), "ab"), ((pa.array([None]), second, first), "bc")):
        job = ran_on_columns(service, *columns)
        (error,) = job["errors"]["data"]
        assert (job["status"], error["code"]) == ("failed", "columns_differ")
        assert error["message"].startswith('the column "x" is ')
        assert "".join(name for name in "abc" if f" in {name}." in error["message"]) == named


def test_a_frame_that_was_saved_in_shards_comes_back_with_its_index_and_dtypes(service):
    frame = pandas.DataFrame(
        {
            "text": list("abcd"),
            "n": pandas.array([1, None, 3, 4], "Int16"),
            "kind": pandas.Categorical(list("xxyz")),
        }
    )
    for whole in (frame.set_axis(pandas.Index(list("pqrs"), name="key")), frame):
        job = ran(service, {"1.parquet": parquet(whole[:1]), "2.parquet": parquet(whole[1:])})
        pandas.testing.assert_frame_equal(table_of(service, job).to_pandas()[frame.columns], whole)
    job = ran(service, {"1.parquet": parquet(frame[1:2]), "2.parquet": parquet(frame[3:])})
    assert table_of(service, job).to_pandas().index.tolist() == [0, 1]  # and not one shard's range, run on


def test_the_features_of_datasets_stay_only_where_the_shards_agree(service):
    def shard(*names):
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=[*names]))
        return parquet(datasets.Dataset.from_dict({"text": ["a"], "label": [0]}, features))

    def notes(*shards):
        job = ran(service, {f"{place}.parquet": data for place, data in enumerate(shards)})
        return (table_of(service, job).schema.metadata or {}).get(b"huggingface")

    kept = json.loads(notes(shard("no", "yes"), shard("no", "yes")))
    assert kept["info"]["features"]["label"]["names"] == ["no", "yes"]
    assert notes(shard("no", "yes"), shard("yes", "no")) is None
