import json
import os
import socket

import datasets
import huggingface_hub.constants
import pytest
from batchyard.locations import listing
from batchyard.locations.drivers import read_unchanged
from batchyard.locations.listing import list_files, would_list
from batchyard.locations.urls import Location, LocationError
from support.hub import REPOSITORY, Hub

ROW = b'{"text": "a"}\n'
SHARDS = ["a/1.jsonl", "a/2.jsonl.gz", "a/deep/3.CSV", "b/1.parquet", "top.jsonl"]
CLUTTER = [
    *["_SUCCESS", "_metadata", ".DS_Store", "README.md", "LICENSE", "LICENSE.txt", "SHA256SUMS", "Thumbs.db"],
    *["b/.1.parquet.crc", "b/1.parquet.crc", "b/_temporary/0/2.parquet", "a/~$book.xlsx", "a_$folder$"],
    *[".ipynb_checkpoints/top-checkpoint.jsonl", "__MACOSX/._top.jsonl", "a/._1.jsonl"],
]


def found(*names):
    return list_files(map(Location.parse, names))


def names(place, *patterns):
    files = found(*(f"{place.url}/{pattern}" for pattern in patterns)).files
    return [str(file.location).removeprefix(f"{place.url}/") for file in files]


def refusal(*given):
    with pytest.raises(LocationError) as caught:
        for file in found(*given).files:
            list(read_unchanged(file))
    assert "\n" not in caught.value.message
    return caught.value


def test_folders_and_globs_give_their_shards_in_sorted_order_and_none_of_the_clutter(place):
    place.fill(dict.fromkeys([*reversed(SHARDS), *CLUTTER], ROW))
    expected = {
        "": SHARDS,
        "*": SHARDS,
        "**": SHARDS,
        "**/*": SHARDS,
        "a": SHARDS[:3],
        "*.jsonl": ["top.jsonl"],
        "*/1.*": ["a/1.jsonl", "b/1.parquet"],
        "**/*.jsonl": ["a/1.jsonl", "top.jsonl"],
        "[b-z]": ["b/1.parquet"],
        "a/?.jsonl*": SHARDS[:2],
        "b/_*/*/*": ["b/_temporary/0/2.parquet"],
        "README.md": ["README.md"],
    }
    assert {pattern: names(place, pattern) for pattern in expected} == expected
    assert found(place.url).warning is None
    assert names(place, "top.jsonl", "b", "a/1.jsonl", "*.jsonl") == ["a/1.jsonl", "b/1.parquet", "top.jsonl"]


def test_a_file_that_may_hold_rows_is_read_or_told_of(place):
    place.fill(dict.fromkeys(["1.jsonl", "2.jsonl.bz2", "1.jsonl.bak", "notes.txt", "metadata.json"], ROW))
    assert names(place, "") == ["1.jsonl", "2.jsonl.bz2"]
    assert [file.name for file in found(place.url).passed_over] == [
        "1.jsonl.bak",
        "metadata.json",
        "notes.txt",
    ]
    assert f"{place.url}/notes.txt" in found(place.url).warning
    assert names(place, "*.txt") == ["notes.txt"]
    place.fill(dict.fromkeys(["spark/part-00000", "spark/part-00001", "spark/_SUCCESS"], ROW))
    assert names(place, "spark") == ["spark/part-00000", "spark/part-00001"]


def test_odd_names_are_only_names(place):
    odd = ["100% é #1.jsonl", "a%20b+c.jsonl", "rows[1].jsonl"]
    place.fill({name: name.encode() for name in [*odd, "rows1.jsonl"]})
    files = found(*(f"{place.url}/{name}" for name in odd)).files
    assert [b"".join(read_unchanged(file)).decode() for file in files] == odd


def test_a_folder_that_datasets_saved_gives_only_its_rows(tmp_path):
    datasets.Dataset.from_dict({"text": list("abcd")}).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": row["text"] * 2})  # leaves its cache there
    result = found(tmp_path)
    assert [file.location.name for file in result.files] == [f"data-0000{at}-of-00002.arrow" for at in (0, 1)]
    assert result.warning is None


@pytest.mark.parametrize(
    ("files", "pattern", "said"),
    [
        (["a.jsonl"], "b.jsonl", "b.jsonl does not exist"),
        (["a.jsonl"], "*.csv", "*.csv matches no file"),
        (["a.jsonl"], "no/*.csv", "no/*.csv matches no file"),
        (["d/README.md", "d/_SUCCESS"], "d", "d holds no file of rows"),
        (["d/1.parquet", "d/_delta_log/0.json"], "d", "d is a Delta or Hudi table"),
        (["d/part-00000.parquet", "d/_batchyard-job_1"], "d", "d does not hold all the parts of job_1 yet"),
    ],
)
def test_a_name_with_no_rows_or_not_all_of_them_is_refused(place, files, pattern, said):
    place.fill(dict.fromkeys(files, ROW))
    assert f"{place.url}/{said}" in refusal(f"{place.url}/{pattern}").message


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_FILES", 2)
    for name in "abc":
        (tmp_path / f"{name}.csv").touch()
    assert refusal(tmp_path).code == "too_many_files"


def test_links_are_followed_but_not_in_circles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blob").write_bytes(ROW)
    (tmp_path / "d").mkdir()
    for name, target in {"1.jsonl": "../blob", "2.jsonl": "../blob", "again": "."}.items():
        (tmp_path / "d" / name).symlink_to(target)
    assert [str(file.location) for file in found("d/", "./d/1.jsonl").files] == ["d/1.jsonl", "d/2.jsonl"]
    (tmp_path / "d/3.jsonl").symlink_to("gone")
    assert refusal("d").message == "cannot read d/3.jsonl: no such file or directory"


def test_a_pipe_among_the_shards_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "1.jsonl")
    assert "1.jsonl is not a regular file" in refusal(tmp_path).message


def test_a_file_that_changes_after_the_listing_is_not_read(place):
    (file,) = found(place.fill({"a.jsonl": ROW}).url).files
    assert b"".join(read_unchanged(file)) == ROW
    reading = read_unchanged(file)
    next(reading)
    place.put("a.jsonl", ROW * 2)
    for chunks in (reading, read_unchanged(file)):
        with pytest.raises(LocationError, match=r"a\.jsonl was changed"):
            list(chunks)


@pytest.mark.parametrize(
    ("given", "listed"),
    [("/d", True), ("/d/*", True), ("/d/**/*.parquet", True), ("/d/*.parquet", False), ("/d/o", False)],
)
def test_it_is_known_whether_an_output_would_be_read_as_input(given, listed):
    assert would_list(Location.parse(given), Location.parse("/d/out/part-00000.parquet")) is listed


@pytest.mark.parametrize(
    "url", ["gs://b/a", "s3://", "s3://key:secret@b/a", "s3://b*/a", "s3://b/a/../c", ""]
)
def test_a_url_that_names_nothing_is_refused_without_a_request(url):
    with pytest.raises(LocationError) as caught:
        Location.parse(url)
    assert caught.value.code == "invalid_url"
    assert "secret" not in caught.value.message


@pytest.mark.parametrize("path", ["", "/a.jsonl", "/a/", "/a/*.jsonl"])
def test_a_missing_bucket_and_wrong_keys_are_named(bucket, monkeypatch, path):
    assert "the bucket does not exist" in refusal(f"s3://no-such-bucket{path}").message
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"):
        monkeypatch.setenv(name, "mistyped")
        error = refusal(bucket + path)
        assert (error.code, error.passing) == ("access_denied", False)
        assert bucket in error.message
        assert "AWS_SECRET_ACCESS_KEY" in error.message


def test_a_glob_may_start_at_the_bucket(bucket, s3_server):
    s3_server.put(f"{bucket}/a.csv", ROW)
    assert [str(file.location) for file in found(f"{bucket}*/*.csv").files] == [f"{bucket}/a.csv"]


def test_a_server_that_is_down_is_worth_another_try(bucket, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        error = refusal(bucket)
    assert error.passing
    assert "the server does not answer" in error.message


@pytest.fixture
def hub(monkeypatch):
    files = {"README.md": b"# A card", "data/train-1.jsonl": ROW * 2, "data/train-0.jsonl": ROW}
    with Hub(files | {"data/test-0.jsonl": ROW}) as hub:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield hub


def test_a_data_set_on_the_hub_is_listed_and_read(hub):
    url = f"hf://datasets/{REPOSITORY}"
    assert len(found(url).files) == len(found(f"{url}@main/data/").files) == 3
    files = found(f"{url}/data/train-*").files
    assert [b"".join(read_unchanged(file)) for file in files] == [ROW, ROW * 2]
    hub.files["data/train-0.jsonl"] = ROW.upper()
    with pytest.raises(LocationError, match="was changed"):
        list(read_unchanged(files[0]))


def test_the_hubs_refusals_are_explained(hub):
    assert "starts with hf://datasets/" in refusal(f"hf://{REPOSITORY}/data").message
    assert "no such repository or revision" in refusal(f"hf://datasets/{REPOSITORY}@v9/data").message
    assert "no.jsonl does not exist" in refusal(f"hf://datasets/{REPOSITORY}/data/no.jsonl").message
    assert "hf://datasets" in refusal("hf://datasets").message
    hub.download_status = 403
    assert "check HF_TOKEN" in refusal(f"hf://datasets/{REPOSITORY}").message


def test_a_file_of_the_public_hub_is_read():
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    (file,) = found(f"hf://{repository}/mod*.json").files
    with open(huggingface_hub.hf_hub_download(repository, "modules.json")) as expected:  # noqa: PTH123
        assert json.loads(b"".join(read_unchanged(file))) == json.load(expected)
