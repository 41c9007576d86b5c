import bz2
import codecs
import gzip
import io
import json
import lzma
import math
import pickle
import random
import sqlite3
import tarfile
import zipfile
from contextlib import closing
from itertools import pairwise

import pytest
from batchyard.formats.errors import FileError
from batchyard.formats.reading import read_rows
from batchyard.formats.streams import zstd
from batchyard.rows.parsing import parse_row
from batchyard.rows.result_lines import line_of
from batchyard.rows.spec import ENDPOINTS, JobSpec, format_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support.files import LIMITS, quick, read, result_of, values

ROWS = [{"prompt": "one\u2028two\x85three"}, {"prompt": "caf\u00e9", "n": 7}, {"prompt": "\U0001f600"}]
LINES = [json.dumps(row, ensure_ascii=False).encode() for row in ROWS]
CLEAN = b"\n".join(LINES) + b"\n"


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN,
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n \t\n" + CLEAN.replace(b"\n", b"\n\n"),
        CLEAN.rstrip(),
        b"".join(codecs.BOM_UTF8 + line + b"\n" for line in LINES),
        gzip.compress(CLEAN),
        gzip.compress(CLEAN[:9]) + gzip.compress(CLEAN[9:]),
        zstd.compress(CLEAN),
        b"\x50\x2a\x4d\x18\x01\0\0\0x" + zstd.compress(CLEAN[:9]) + zstd.compress(CLEAN[9:]),
        CLEAN.replace(b"\n", b"\r"),
    ],
    ids=[
        "bom",
        "crlf",
        "blank lines",
        "no last newline",
        "joined files",
        "gzip",
        "joined gzip",
        "zstd",
        "pzstd",
        "cr",
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(data):
    assert [(row.index, row.data) for row in read(data)] == list(enumerate(LINES))


def test_line_numbers_count_blank_lines_and_indices_do_not():
    assert [(row.index, row.line) for row in read(b"\n{}\n\n\n{}\n")] == [(0, 2), (1, 5)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (b"id,text\n1,Hello\n", "not JSON: line 1 is 'id,text'. .* ends in .csv"),
        (zstd.compress(CLEAN)[:-5], "zstd file is damaged"),
        (gzip.compress(CLEAN)[:-12], "gzip file is damaged"),
        (b"", "no rows"),
        (b"\n\r\n", "no rows"),
    ],
)
def test_a_file_that_is_not_jsonl_is_refused_with_its_cause(data, cause):
    with pytest.raises(FileError, match=cause):
        read(data)


@pytest.mark.parametrize(
    ("setting", "limit", "at_limit", "endless"),
    [
        ("max_rows", 3, b"{}\n" * 3, b"{}\n"),
        ("max_rows", 3, b"{}\n\n\n\n", b"\n"),
        ("max_line_bytes", 10, codecs.BOM_UTF8 + b'{"a":1234}\r\n', b"x"),
        ("max_file_bytes", 300, gzip.compress(b"{}\n" * 100), gzip.compress(b"{}\n" * 100_000)),
        ("max_file_bytes", 300, zstd.compress(b"{}\n" * 100), zstd.compress(b"{}\n" * 100_000)),
    ],
    ids=["rows", "blank lines", "line", "gzip", "zstd"],
)
def test_input_past_a_limit_is_refused_at_once_by_the_name_of_the_setting(setting, limit, at_limit, endless):
    assert read(at_limit, **{setting: limit})
    chunks = iter([endless * 10_000] * 10_000)
    with pytest.raises(FileError, match=f"BATCHYARD_{setting.upper()}"):
        list(read_rows(chunks, LIMITS.model_copy(update={setting: limit})))
    assert len(list(chunks)) > 9000


def archive(module, **members):
    file = io.BytesIO()
    if module is zipfile:
        with zipfile.ZipFile(file, "w") as zipped:
            for name, data in members.items():
                zipped.writestr(name, data)
    else:
        with tarfile.open(fileobj=file, mode="w") as tarred:
            for name, data in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tarred.addfile(member, io.BytesIO(data))
    return file.getvalue()


def database():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table prompts (text)")
        return connection.serialize()


CONTAINERS = {
    "a zip archive": archive(zipfile, rows=CLEAN),
    "a tar archive": gzip.compress(archive(tarfile, rows=CLEAN)),
    "OpenDocument": archive(zipfile, mimetype="application/vnd.oasis.opendocument.spreadsheet"),
    "Office file of another kind": archive(zipfile, **{"[Content_Types].xml": "", "xl/workbook.bin": ""}),
    "bzip2": bz2.compress(CLEAN),
    "xz": lzma.compress(CLEAN),
    "compressed twice": gzip.compress(zstd.compress(CLEAN)),
    "SQLite": database(),
    "pickle": pickle.dumps(ROWS),
    "web page": b"<!DOCTYPE html>\n<html><script>\n{}\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "binary, of an unknown format that starts with": random.Random(0).randbytes(9000),
}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv", "rows.parquet"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_container_that_is_not_read_is_refused_once_by_its_name(container, name):
    unknown = name == "rows.parquet" and "unknown" in container
    with pytest.raises(FileError, match="Parquet file cannot be read" if unknown else container):
        read(CONTAINERS[container], format_of(name))


@pytest.mark.parametrize("first", ["PAR1", "ARROW1", "BZh9", "ORC", "PARENT", "PK", "Obj", "ustar"])
def test_a_header_that_starts_like_a_container_is_still_a_header(first):
    assert values(read(f"{first},text\n1,a\0\n".encode(), "csv")) == [{first: "1", "text": "a\0"}]


def test_binary_debris_among_rows_costs_only_its_own_line():
    assert [row.data for row in read(bytes(500) + b"\n" + CLEAN)][1:] == LINES


def test_nan_passes_through_a_row_as_text_and_never_reaches_the_model():
    def parsed(row, **options):
        spec = JobSpec("generation", "m", "/v1/chat/completions", **options)
        return parse_row(read(json.dumps(row).encode())[0], spec, LIMITS)

    passing = parsed({"prompt": math.nan, "text": "Q", "x": [math.inf, 1.5]})
    assert passing.body["messages"] == [{"role": "user", "content": "Q"}]
    assert json.loads(passing.columns) == {"prompt": "NaN", "text": "Q", "x": ["Infinity", 1.5]}
    envelope = parsed({"body": {"prompt": "Q"}, "weight": -math.inf})
    assert (envelope.error, json.loads(envelope.columns)) == (None, {"weight": "-Infinity"})
    assert "is null" in parsed({"text": math.nan}, template="Say {text}").error.message
    for row in (
        {"messages": [{"role": "user", "content": math.nan}]},
        {"body": {"prompt": "Q", "temperature": math.nan}},
    ):
        assert "NaN" in parsed(row).error.message


def test_the_format_comes_from_the_end_of_the_name():
    names = ["a.CSV.zst", "a.tsv.gz", "a.b.parquet", "a.csv.jsonl", "upload"]
    assert [format_of(name) for name in names] == ["csv", "tsv", "parquet", "jsonl", "jsonl"]


any_text = st.text(st.characters(), max_size=8)
ENVELOPE_NAMES = ["body", "url", "method", "custom_id", "model", "messages", "role", "content"]
names = st.sampled_from([*ENVELOPE_NAMES, "prompt", "input", "text", "chosen", "rejected", "responses"])
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names | any_text, inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(names, json_values, max_size=4)
specs = st.builds(
    lambda place, **fields: JobSpec(place[0], "m", place[1], **fields),
    st.sampled_from([(kind, endpoint) for kind in ENDPOINTS for endpoint in ENDPOINTS[kind]]),
    batch=st.booleans(),
    system=st.none() | st.just("Be brief."),
    template=st.none() | st.just("Say {text}"),
)


@quick
@given(st.lists(objects, min_size=1, max_size=4), st.lists(st.integers(0, 200)), st.booleans())
def test_rows_do_not_depend_on_where_the_chunks_were_cut(rows, cuts, zipped):
    data = "\n".join(map(json.dumps, rows)).encode()
    data = gzip.compress(data) if zipped else data
    edges = [0, *sorted(cuts), len(data) + 200]
    assert values(read_rows([data[a:b] for a, b in pairwise(edges)], LIMITS)) == rows


@settings(quick, max_examples=400)
@given(
    st.lists(st.binary(max_size=20) | objects.map(lambda row: json.dumps(row).encode()), max_size=3), specs
)
def test_any_bytes_give_a_file_error_or_one_strict_ascii_result_for_each_row(lines, spec):
    try:
        rows = read(b"\n".join(lines))
    except FileError:
        return
    for index, row in enumerate(rows):
        parsed = parse_row(row, spec, LIMITS)
        text = line_of("job", result_of(row, spec, parsed.body), row)
        assert len(text.decode("ascii").splitlines()) == 1
        line = json.loads(text, parse_constant=pytest.fail)
        assert line["index"] == index
        assert not line["columns"] or line["columns"].items() <= json.loads(row.data).items()
