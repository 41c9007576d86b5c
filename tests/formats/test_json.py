import codecs
import json
import tracemalloc
from itertools import chain, repeat

import pandas as pd
import pytest
from batchyard.formats import json_input
from batchyard.formats.errors import FileError
from batchyard.formats.reading import read_rows
from batchyard.formats.streams import zstd
from hypothesis import given
from hypothesis import strategies as st
from support.files import LIMITS, opened, quick, read, values

ROWS = [{"prompt": "one ],\n[ two"}, {"prompt": "caf\u00e9 \ud800", "n": [1.5e300, {"big": 2**70}]}]
PRETTY = json.dumps(ROWS, indent=2).encode()


@pytest.mark.parametrize(
    "data",
    [
        json.dumps(ROWS).encode(),
        PRETTY,
        codecs.BOM_UTF8 + PRETTY.replace(b"\n", b"\r\n") + b"\r\n",
        zstd.compress(PRETTY),
        "[\n{},\n{},\n]".format(*map(json.dumps, ROWS)).encode(),
        "[{}\n,{}]".format(*map(json.dumps, ROWS)).encode(),
        "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
        "\n".join(json.dumps([row], indent=2) for row in ROWS).encode(),
    ],
    ids=["one line", "indented", "windows", "zstd", "last comma", "comma first", "jq", "joined arrays"],
)
def test_json_in_any_layout_gives_the_rows_of_its_jsonl(data):
    file = opened(data, "rows.json")
    assert (file.values, file.warnings) == (ROWS, {})
    assert not any(
        b"\n" in row.data or parsed.error for row, parsed in zip(file.rows, file.parsed, strict=True)
    )


def test_a_row_keeps_its_spelling_and_has_its_line_or_else_its_place():
    assert [row.data for row in read(b'[{"a":1.10,\n  "b":NaN}]')] == [b'{"a":1.10,"b":NaN}']
    assert [row.line for row in read(PRETTY)] == [2, 5]
    assert [row.line for row in read(b"[{}, {}, {}]")] == [1, 2, 3]


def test_a_bad_item_is_its_own_rows_error():
    errors = [row.error for row in opened(b'["text", {"text": "caf\xe9"}, {"text": "Q"}]').parsed]
    assert "the row is a string" in errors[0].message and "not UTF-8" in errors[1].message
    assert errors[2] is None


@pytest.mark.parametrize("first", [b"[1, 2]", b"[oops", b'{"a": [', b"// note"])
def test_jsonl_whose_first_line_is_no_row_is_still_jsonl(first):
    assert [row.data for row in read(first + b'\n{"text": "Q"}\n')] == [first, b'{"text": "Q"}']


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (PRETTY[:-2], "line 13: not valid JSON: the file is cut short"),
        (PRETTY[:30], "line 3: .* Unterminated string"),
        (b'[\n{"a": 1}\n{"a": 2}\n]', "line 3: .* a comma or a `]` must follow a row"),
        (b'[\n{"a": 1,\n}\n]', "not valid JSON: a comma follows the last value"),
        (b'[\n// note\n{"a": 1}]', "line 2: .* no comments"),
        (b"```json\n" + PRETTY + b"\n```", "line 1: .* no comment or fence, at '```json'"),
        (b"[{'a': 1}]", "double quotes"),
        (b"[" * 100_000, "BATCHYARD_MAX_JSON_DEPTH"),
        (b"[ ]", "no rows"),
    ],
)
def test_json_that_cannot_be_read_is_refused_with_its_line_and_cause(data, cause):
    with pytest.raises(FileError, match=cause):
        read(data)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_data_set_inside_one_object_gets_a_warning(orient):
    data = pd.DataFrame({"text": ["a", "b"]}).to_json(orient=orient).encode()
    assert opened(data, "rows.json").warnings == {"single_object": (1, 1)}
    assert opened(b'{"messages": [{"role": "user", "content": "Q"}]}').warnings == {}


@pytest.mark.parametrize(
    ("setting", "start", "endless"),
    [("max_rows", b"[", b"{},"), ("max_line_bytes", b'[{"a":"', b"x"), ("max_line_bytes", b"[{},", b" ")],
)
def test_an_array_past_a_limit_is_refused_at_once(setting, start, endless):
    chunks = iter([start, *[endless * 10_000] * 10_000])
    with pytest.raises(FileError, match=f"BATCHYARD_{setting.upper()}"):
        list(read_rows(chunks, LIMITS.model_copy(update={setting: 100})))
    assert len(list(chunks)) > 9000


def test_an_array_of_100_mb_on_one_line_is_read_in_flat_memory():
    chunks = chain([b"["], repeat(b'{"text":"%s"},' % (b"x" * 50_000), 2000), [b"{}]"])
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_rows(chunks, LIMITS))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2001 and peak < 15e6


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@quick
@given(st.lists(json_values, min_size=1), st.none() | st.integers(0, 2), st.booleans(), st.integers(1, 40))
def test_items_do_not_depend_on_where_the_window_ends(items, indent, escaped, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_input, "BLOCK_BYTES", window)
        assert values(read(json.dumps(items, indent=indent, ensure_ascii=escaped).encode())) == items
