"""Parquet and Arrow files give the requests that their JSONL gives, and come back as they were stored."""

import base64
import datetime
import gzip
import io
import json
import math
import re
import uuid
from dataclasses import replace
from decimal import Decimal

import datasets
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from batchyard.exports import flat
from batchyard.formats.errors import FileError
from batchyard.formats.parquet_input import check_footer
from batchyard.protocol.errors import RequestError
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from support.files import chat, opened, quick, read, saved

MIB = 1 << 20


def parquet(columns, **options):
    return saved(pq.write_table, pa.table(columns), **options)


def arrow(columns, **options):
    table, file = pa.table(columns), io.BytesIO()
    with pa.ipc.new_stream(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return file.getvalue()


def requests(data, template=None):
    return [row.error.code if row.error else row.body for row in opened(data, template=template).parsed]


def jsonl(rows):
    return "\n".join(map(json.dumps, rows)).encode()


# The same requests

VIEW_IN_STRUCT = re.compile("[ab]: string_view")  # pyarrow cannot always write one as Parquet
texts = st.text(max_size=5)
SCALARS = [
    (st.booleans(), [pa.bool_()]),
    (st.integers(-(2**63), 2**63 - 1), [pa.int64()]),
    (st.floats(), [pa.float64()]),
    (st.integers(-99_999, 99_999).map(lambda number: number / 1000), [pa.float32()]),
    (st.integers(-99, 99).map(lambda number: number / 10), [pa.float16()]),
    (texts, [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())]),
    (texts, [pa.binary(), pa.large_binary()]),
]
any_json = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner) | st.dictionaries(texts, inner),
    max_leaves=4,
)


@st.composite
def kinds(draw, depth=3):
    """JSON values, an Arrow type that a writer may choose for them, and what it makes of each value."""
    form = draw(st.sampled_from(["scalar", "json", "uuid", *["list", "struct", "map"] * depth]))
    if form == "scalar":
        values, types = draw(st.sampled_from(SCALARS))
        return values, draw(st.sampled_from(types)), lambda value: value
    if form == "json":
        return any_json.filter(lambda value: value is not None), pa.json_(), json.dumps
    if form == "uuid":
        return st.uuids().map(str), pa.uuid(), lambda value: uuid.UUID(value).bytes
    if form == "struct":
        fields = {name: draw(kinds(depth - 1)) for name in "ab"}
        pairs = st.tuples(*(st.none() | values for values, _, _ in fields.values()))
        return (
            pairs.map(
                lambda pair: {name: item for name, item in zip("ab", pair, strict=True) if item is not None}
            ),
            pa.struct({name: kind for name, (_, kind, _) in fields.items()}),
            lambda value: {name: fields[name][2](item) for name, item in value.items()},
        )
    values, kind, store = draw(kinds(depth - 1))
    items, stored = st.none() | values, lambda item: None if item is None else store(item)
    if form == "map":
        as_pairs = lambda value: [(key, stored(item)) for key, item in value.items()]  # noqa: E731
        return st.dictionaries(texts, items, max_size=2), pa.map_(pa.string(), kind), as_pairs
    listed = draw(st.sampled_from([pa.list_, pa.large_list, pa.list_view, pa.large_list_view]))
    return st.lists(items, max_size=2), listed(kind), lambda value: [*map(stored, value)]


def array(values, kind):
    """pyarrow builds an extension type that is inside another type only from its storage."""

    def bare(kind):
        if isinstance(kind, pa.BaseExtensionType):
            return kind.storage_type
        if pa.types.is_struct(kind):
            return pa.struct({field.name: bare(field.type) for field in kind})
        if pa.types.is_map(kind):
            return pa.map_(kind.key_type, bare(kind.item_type))
        lists = {f(pa.null()).id: f for f in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)}
        return lists[kind.id](bare(kind.value_type)) if kind.id in lists else kind

    schema, stored = pa.schema({"x": kind}), pa.record_batch({"x": pa.array(values, bare(kind))})
    return pa.RecordBatch._import_from_c_capsule(schema.__arrow_c_schema__(), stored.__arrow_c_array__()[1])[
        "x"
    ]


@settings(quick, max_examples=300)
@given(st.data(), kinds(), st.sampled_from([parquet, arrow]))
def test_any_column_gives_the_prompt_of_its_jsonl_and_comes_back_unchanged(data, kind, write):
    values, arrow_type, store = kind
    cells = data.draw(st.lists(st.none() | values, min_size=1, max_size=4))
    columns = {"x": array([None if cell is None else store(cell) for cell in cells], arrow_type)}
    assume(write is arrow or not VIEW_IN_STRUCT.search(str(arrow_type)))
    try:
        columns["x"].validate(full=True)
    except pa.ArrowInvalid:
        reject()  # under a null struct, pyarrow makes an index into an empty dictionary
    file = write(columns)
    assert requests(file, "Say {x}") == requests(jsonl({"x": cell} for cell in cells), "Say {x}")
    exported = pq.read_table(opened(file, template="Say {x}").exported())["x"]
    assert repr(exported.to_pylist()) == repr(columns["x"].to_pylist())
    assert exported.type == arrow_type or VIEW_IN_STRUCT.search(str(arrow_type))


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
TALKS = [
    [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "", "tool_calls": [CALL]}],
    [{"role": "user", "content": "Rain?", "name": "ann"}],
]
ENVELOPES = [
    {"custom_id": "a", "body": {"messages": TALKS[0], "tools": [tool("tide", port={"type": "string"})]}},
    {"custom_id": "b", "body": {"messages": TALKS[1], "tools": [tool("rain", day={"enum": [1, 2]})], "n": 2}},
]
WRITERS = {
    "pyarrow": lambda rows: parquet(pa.Table.from_pylist(rows)),
    "pyarrow, gzipped": lambda rows: gzip.compress(parquet(pa.Table.from_pylist(rows))),
    "pandas": lambda rows: pd.DataFrame(rows).to_parquet(),
    "feather": lambda rows: saved(pd.DataFrame(rows).to_feather),
    "polars": lambda rows: saved(pl.DataFrame(rows).write_parquet),
    "polars, arrow file": lambda rows: saved(pl.DataFrame(rows).write_ipc, compression="zstd"),
    "polars, arrow stream": lambda rows: saved(pl.DataFrame(rows).write_ipc_stream),
    "datasets": lambda rows: saved(datasets.Dataset.from_list(rows).to_parquet),
    "datasets, json": lambda rows: saved(
        datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet
    ),
}


@pytest.mark.parametrize(
    "rows", [[{"messages": talk} for talk in TALKS], ENVELOPES], ids=["bare", "envelopes"]
)
@pytest.mark.parametrize("writer", WRITERS)
def test_conversations_and_tools_are_the_same_from_every_writer(writer, rows):
    expected = requests(jsonl(rows))
    assert [body["messages"] for body in expected] == TALKS
    assert requests(WRITERS[writer](rows)) == expected


def test_a_cell_of_the_type_json_is_its_value_or_else_its_rows_error():
    talk = [{"role": "user", "content": "Q"}]
    cells = pa.array([json.dumps(talk, indent=1), "[oops"], pa.json_())
    for data in (parquet({"messages": cells}), parquet({"messages": cells}, store_schema=False)):
        assert requests(data) == [{"messages": talk, "model": "m"}, "invalid_json"]
        assert pq.read_table(opened(data).exported())["messages"].chunk(0) == cells
    assert "invalid_json" not in requests(parquet({"text": ["Q", "R"], "unused": cells}))


def test_a_result_shows_the_stored_values_with_text_for_what_json_lacks():
    columns = {
        "day": [datetime.date(2024, 2, 1)],
        "price": [Decimal("1.10")],
        "x": [math.nan],
        "raw": [b"hi"],
    }
    columns |= {"meta": pa.array([{"a": 1}], pa.struct({"a": pa.int8(), "b": pa.int8()}))}
    assert opened(parquet(columns)).values[0] == {
        "day": "2024-02-01",
        "price": "1.10",
        "x": "NaN",
        "raw": "aGk=",
        "meta": {"a": 1, "b": None},
    }


# The same columns

MOMENT = pa.timestamp("ns", "Europe/Paris")
REQUIRED = pa.field("n", pa.int8(), nullable=False)
TYPED = [
    (pa.int8(), -3),
    (pa.uint64(), 2**64 - 1),
    (pa.float16(), 1.5),
    (pa.float32(), 0.1),
    (pa.float64(), float("-inf")),
    (pa.large_string(), "007"),
    (pa.dictionary(pa.int32(), pa.string()), "label"),
    (pa.binary(), b"\x00\xff"),
    (pa.binary(2), b"\x00\xff"),
    (pa.binary_view(), b"\x00\xff" * 9),
    (pa.uuid(), b"\xff" * 16),
    (pa.bool8(), 1),
    (pa.decimal128(20, 10), Decimal("1.1000000001")),
    (pa.decimal256(50, 20), Decimal("1e-20")),
    (MOMENT, 1_700_000_000_123_456_789),
    (pa.timestamp("us", "UTC"), 2**63 - 1),
    (pa.timestamp("ns"), 1 - 2**63),
    (pa.date32(), 2**31 - 1),
    (pa.timestamp("s"), 1_700_000_000),
    (pa.date32(), datetime.date(1815, 12, 10)),
    (pa.date64(), datetime.date(1815, 12, 10)),
    (pa.time64("ns"), 12_345),
    (pa.time32("ms"), 5),
    (pa.duration("us"), 5),
    (pa.null(), None),
    (pa.list_(pa.float32(), 2), [0.1, 0.2]),
    (pa.fixed_shape_tensor(pa.int8(), (1, 2)), [1, 2]),
    (pa.list_view(pa.int8()), [1, None]),
    (pa.struct([REQUIRED]), {"n": 1}),
    (pa.list_(REQUIRED, 2), [1, 2]),
    (pa.map_(pa.int32(), pa.binary()), [(1, b"\xff"), (1, b"")]),
    (pa.list_(pa.struct({"at": MOMENT, "raw": pa.binary()})), [{"at": 1, "raw": b"\xff"}, None]),
]


@pytest.mark.parametrize("write", [parquet, arrow])
@pytest.mark.parametrize(("kind", "value"), TYPED, ids=[str(kind) for kind, _ in TYPED])
def test_every_column_comes_back_with_its_type_and_values(kind, value, write):
    columns = {"text": ["Q"] * 300, "x": pa.array([value, None, value] * 100, kind)}
    exported = pq.read_table(opened(write(columns)).exported())
    original = pq.read_table(io.BytesIO(parquet(columns)))
    assert exported["x"].equals(original["x"])
    assert exported["output"].to_pylist() == ["A"] * 300


def test_a_type_that_parquet_lacks_comes_back_as_its_values():
    runs = pa.RunEndEncodedArray.from_arrays([2], ["x"])
    data = arrow({"text": ["Q", "R"], "runs": runs, "none": pa.array([{}, None], pa.struct([]))})
    exported = pq.read_table(opened(data).exported(), columns=["runs", "none"])
    assert exported.to_pydict() == {"runs": ["x", "x"], "none": ["{}", None]}


def test_a_writers_own_notes_and_constraints_are_kept_unless_they_would_hide_the_answers():
    field = pa.field("text", pa.string(), nullable=False, metadata={"unit": "words"})
    notes = {"source": "survey", "org.apache.spark.sql.parquet.row.metadata": "{}", "pandas": "[oops"}
    schema = pq.read_schema(opened(parquet(pa.table([["Q"]], pa.schema([field], notes)))).exported())
    assert schema.field("text").equals(field, check_metadata=True)
    assert schema.metadata == {b"source": b"survey"}


FRAME = pd.DataFrame(
    {
        "text": ["a", "b", "c"],
        "id": pd.array([2**53 + 1, None, 3], "Int64"),
        "flag": pd.array([True, None, False], "boolean"),
        "grade": pd.Categorical(["high", "low", None], ["low", "unused", "high"], ordered=True),
        "month": pd.period_range("2024-01", periods=3, freq="M"),
        "span": pd.interval_range(0, 3),
        "at": pd.date_range("2024-03-30", periods=3, tz="Europe/Paris"),
        "error": pd.array([1, None, 2], "UInt8"),
    }
)
INDICES = [
    pd.RangeIndex(3),
    pd.RangeIndex(10, 16, 2, name="key"),
    pd.Index([7, 3, 4]),
    pd.Index(["x", "y", "z"], name="index"),
    pd.MultiIndex.from_arrays([["x", "x", "y"], [1, 2, 1]], names=["group", None]),
]


@pytest.mark.parametrize("answers", [1, 2])
@pytest.mark.parametrize("index", INDICES, ids=["plain", "range", "numbers", "called index", "levels"])
def test_pandas_reads_back_its_frame_with_its_index(index, answers, monkeypatch):
    monkeypatch.setattr(flat, "BATCH_LINES", 1)
    frame = FRAME.set_axis(index)
    exported = pd.read_parquet(opened(frame.to_parquet()).exported(chat(*"AB"[:answers])))
    expected = frame.rename(columns={"error": "input.error"}).take(sorted([0, 1, 2] * answers))
    expected = expected.reset_index(drop=True) if index is INDICES[0] else expected
    pd.testing.assert_frame_equal(exported[expected.columns], expected)
    assert list(exported.columns[len(FRAME.columns) :]) == [
        *("index", "custom_id", "choice", "error", "output", "finish_reason")
    ]


def test_pandas_reads_back_a_frame_whose_columns_are_numbered():
    exported = pd.read_parquet(opened(pd.DataFrame([["a", 1]]).to_parquet(), template="{0}").exported())
    assert exported[["0", "1", "output"]].to_numpy().tolist() == [["a", 1, "A"]]


def test_categories_too_many_to_keep_claim_no_order():
    names = [f"{number:0100}" for number in range(5000)]
    frame = pd.DataFrame({"text": pd.Categorical([names[9], names[1]], names, ordered=True)})
    file = opened(frame.to_parquet())
    exported = pd.read_parquet(file.exported())["text"]
    assert (list(exported), exported.cat.ordered) == ([names[9], names[1]], False)
    assert len(file.spec.dump()) < 10_000


@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_ipc])
def test_polars_reads_back_its_frame(write):
    frame = pl.DataFrame(
        {
            "text": ["a", "b"],
            "grade": pl.Series(["high", None], dtype=pl.Enum(["low", "unused", "high"])),
            "tag": pl.Series(["z", "a"], dtype=pl.Categorical),
            "turns": [[{"role": "user", "tag": b"x"}], None],
            "words": [["a", None], None],
            "pair": pl.Series([[1, 2], None], dtype=pl.Array(pl.Int8, 2)),
            "meta": [{"when": datetime.time(1, 2), "raw": b"\xff"}, None],
        }
    )
    exported = pl.read_parquet(opened(saved(write, frame)).exported())
    polars.testing.assert_frame_equal(exported.select(frame.columns), frame)


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_datasets_reads_back_its_features(form, tmp_path):
    features = {
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "choice": datasets.List(datasets.ClassLabel(names=["a", "b"])),
        "grid": datasets.Array2D((1, 2), "int32"),
        "extra": datasets.Json(),
    }
    rows = [{"text": "Q", "label": 1, "choice": [0], "grid": [[1, 2]], "extra": {"a": [1, "b"]}}]
    original = datasets.Dataset.from_list(rows, features=datasets.Features(features))
    original.save_to_disk(tmp_path / "saved")
    data = saved(original.to_parquet) if form == "parquet" else next(tmp_path.glob("*/*.arrow")).read_bytes()
    (tmp_path / "out.parquet").write_bytes(opened(data).exported().getvalue())
    exported = datasets.Dataset.from_parquet(str(tmp_path / "out.parquet"), cache_dir=str(tmp_path / "cache"))
    assert list(exported["output"]) == ["A"]
    own = exported.select_columns(["text", "label", "input.choice", "grid", "extra"])
    own = own.rename_column("input.choice", "choice")
    assert (own.features, list(own)) == (original.features, rows)


def test_a_job_that_kept_only_its_schema_still_exports():
    table = pa.table({"text": pa.array(["Q"]).dictionary_encode(), "messages": pa.array(["[]"], pa.json_())})
    file = opened(parquet(table))
    file.column_types = base64.b64encode(table.schema.serialize()).decode()
    file.spec = replace(file.spec, column_storage=None)
    assert pq.read_table(file.exported(), columns=table.column_names) == table


# Refusals


def test_the_footer_alone_shows_that_a_file_is_not_parquet():
    data = parquet({"text": ["Q"]})
    check_footer(data[max(end - 5, 0) : end] for end in range(len(data), 0, -5))
    with pytest.raises(RequestError, match="not readable Parquet"):
        check_footer([b'{"prompt": "Hello"}\n'])


WHOLE = parquet({"text": ["Q" * 100] * 9})
UNION = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
OFFSETS = pa.array([0, 3, 6], pa.int32()).buffers()[1].to_pybytes()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (WHOLE[:5] + bytes(39) + WHOLE[44:], "Parquet file cannot be read"),
        (
            parquet({"a": [1], "text": ["Q"]}).replace(b"\x25\x02\x18\x04text", b"\x25\x00\x18\x04text"),
            "histogram",
        ),
        (WHOLE[:-20], "Parquet file cannot be read"),
        (arrow({"text": ["Q" * 100]})[:-50], "Arrow file cannot be read"),
        (
            arrow({"text": ["abc", "def"]}).replace(OFFSETS, OFFSETS.replace(b"\x03", b"\x7f")),
            "Arrow.*offset",
        ),
        (arrow({"x": UNION}), "no form for the type sparse_union"),
        (arrow(pa.table([["a"], ["b"]], names=["x", "x"])), "a name of its own"),
        (arrow({"text": pa.array([], pa.string())}), "no rows"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(data, cause):
    with pytest.raises(FileError, match=cause):
        read(data)


def repeated(count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), ["x" * 17 * MIB])


def one_list(items):
    return pa.ListArray.from_arrays([0, len(items)], items)


PLAIN = {"compression": "zstd", "store_schema": False}  # so that nothing says to keep the dictionary
BOMBS = {
    "cells": (lambda: parquet({"text": repeated(100)}, **PLAIN), "max_line_bytes", 16 * MIB),
    "list items": (lambda: parquet({"text": one_list(repeated(100))}, **PLAIN), "max_line_bytes", 16 * MIB),
    "nulls": (lambda: parquet({"text": one_list(pa.nulls(MIB, pa.int8()))}), "max_line_bytes", 1000),
    "pages": (lambda: parquet({"text": repeated(1)}, **PLAIN), "max_file_bytes", MIB),
    "arrow cells": (lambda: arrow({"text": repeated(100)}, compression="zstd"), "max_line_bytes", 16 * MIB),
    "arrow buffers": (lambda: arrow({"text": repeated(1)}, compression="lz4"), "max_file_bytes", MIB),
    "arrow rows": (lambda: arrow({"text": pa.nulls(10**8)}), "max_rows", 10**7),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_small_file_that_expands_past_a_limit_is_refused_before_it_does(bomb):
    make, setting, limit = BOMBS[bomb]
    data, usual = make(), pa.default_memory_pool()
    assert len(data) < 100_000
    POOLS.append(pool := pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(FileError, match=f"BATCHYARD_{setting.upper()}"):
            read(data, **{setting: limit})
    finally:
        pa.set_memory_pool(usual)
    assert pool.max_memory() < (400 * MIB if limit == 16 * MIB else MIB)  # whole, those take 1,700


POOLS = []  # a pool must outlive whatever was allocated from it
