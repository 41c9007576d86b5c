import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import datasets
import pandas
import polars
import pytest
from batchyard.locations.parts import PartsFolder
from batchyard.locations.urls import Location, LocationError


def part(*values):
    sink = io.BytesIO()
    pandas.DataFrame({"value": values}).to_parquet(sink)
    return [sink.getvalue()]


def folder_in(place, name="out"):
    return PartsFolder(Location.parse(f"{place.url}/{name}/"))


def written(folder, job="job_1", count=2):
    folder.check_writable()
    folder.claim(job)
    for number in reversed(range(count)):
        folder.write(number, part(number))
    folder.finish(count)
    return folder


def test_parts_sort_in_their_order_and_all_else_starts_with_an_underscore(place):
    place.put("out/_part-00003-dead.partial", b"PAR1 left by a killed writer")
    written(folder_in(place), count=12)
    assert place.frame("out")["value"].tolist() == list(range(12))
    assert [name for name in place.names("out") if name[0] != "p"] == ["_SUCCESS", "_batchyard-job_1"]


def test_polars_and_datasets_read_the_folder(tmp_path):
    written(PartsFolder(Location.parse(tmp_path / "out")))
    assert polars.read_parquet(tmp_path / "out")["value"].to_list() == [0, 1]
    loaded = datasets.Dataset.from_parquet(f"{tmp_path}/out/*.parquet", cache_dir=tmp_path / "cache")
    assert list(loaded["value"]) == [0, 1]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ConnectionError])
def test_a_part_appears_whole_or_not_at_all(place, fault):
    folder = folder_in(place)
    folder.claim("job_1")
    folder.write(0, part(7))

    def broken():
        yield bytes(11 << 20)  # enough for an upload in several requests
        assert place.frame("out")["value"].tolist() == [7]
        raise fault

    for number in (0, 1):
        with pytest.raises(fault):
            folder.write(number, broken())
    assert place.names("out") == ["_batchyard-job_1", "part-00000.parquet"]
    assert place.frame("out")["value"].tolist() == [7]
    with pytest.raises(LocationError, match=r"part-00001\.parquet was removed"):
        folder.finish(2)


def test_no_job_writes_in_above_or_below_anothers_output(place):
    written(folder_in(place, "all/done"))
    folder_in(place, "begun/running").claim("job_1")
    place.fill({"mine/notes.txt": b"mine", "file": b"mine"})
    before = {name: place.read(name) for name in place.names()}
    expected = {
        "all/done": "holds the output of job_1",
        "all/done/more": "is inside the output of job_1",
        "all": "is not empty",
        "begun/running": "is taken by the unfinished output of job_1",
        "begun": "is not empty",
        "mine": "mine/notes.txt",
        "file": "is a file",
    }
    for name, said in expected.items():
        for step in (PartsFolder.check_free, lambda folder: folder.claim("job_2")):
            with pytest.raises(LocationError, match=said):
                step(folder_in(place, name))
    assert {name: place.read(name) for name in place.names()} == before
    written(folder_in(place, "all/done2"), "job_2")
    written(folder_in(place, "all/done"), "job_1")


def test_a_folder_is_free_again_once_its_parts_are_gone(place):
    folder = written(folder_in(place), count=1)
    place.remove("out/part-00000.parquet")
    folder.claim("job_2")
    assert place.names("out") == ["_batchyard-job_2"]


def test_of_jobs_that_race_for_a_folder_at_most_one_gets_it(place):
    start = threading.Barrier(4)

    def claim(name, job):
        folder = folder_in(place, name)
        start.wait()
        try:
            folder.claim(job)
        except LocationError:
            return []
        return [f"_batchyard-{job}"]

    with ThreadPoolExecutor(4) as pool:
        for name in map(str, range(10)):
            winners = [claim for won in pool.map(claim, [name] * 4, "abcd") for claim in won]
            assert len(winners) <= 1
            assert place.names(name) == winners


def test_a_missing_bucket_or_right_is_found_before_the_work(bucket, s3_server, monkeypatch):
    with pytest.raises(LocationError, match="the bucket does not exist"):
        PartsFolder(Location.parse("s3://never-made/out/")).check_writable()
    for name, value in s3_server.environment("reader").items():
        monkeypatch.setenv(name, value)
    with pytest.raises(LocationError, match=f"cannot write to {bucket}/out: access is denied"):
        PartsFolder(Location.parse(f"{bucket}/out/")).check_writable()
    with pytest.raises(LocationError, match="only read"):
        PartsFolder(Location.parse("hf://datasets/team/corpus/out/"))


def test_a_full_disk_gives_one_line_and_leaves_no_piece(tmp_path, monkeypatch):
    folder, real = PartsFolder(Location.parse(tmp_path)), os.open

    def opened_on_a_full_disk(path, *arguments):
        os.close(real(path, *arguments))
        return real("/dev/full", os.O_WRONLY)

    monkeypatch.setattr(os, "open", opened_on_a_full_disk)
    for step in (folder.check_writable, lambda: folder.write(0, part(1))):
        with pytest.raises(LocationError, match=f"^cannot write to {tmp_path}: the disk is full"):
            step()
    assert list(tmp_path.iterdir()) == []
