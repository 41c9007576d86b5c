"""Images are kept once, come back letter for letter, and go with the last job that has them."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

from batchyard.store import images, jobs, retention, rows, sources, tables
from hypothesis import given, settings
from hypothesis import strategies as st
from support.image_files import b64, saved, url
from support.yard import OWNER

KINDS = [b64(saved(1, kind)) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")]
NOISE = b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(300_000)


def row(*seeds):
    return {"prompt": "Q", "images": [*map(url, seeds)]}


def stored(yard):
    return sorted(record.data for record in yard.records(tables.images))


def source_of(yard, job):
    with yard.database.read() as connection:
        return sources.of_job(connection, job.number)[0]


def delete(yard, job):
    with yard.database.write() as connection:
        jobs.mark_deleted(connection, tables.jobs.c.number == job.number)
    retention.purge(yard.database)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*KINDS, KINDS[0][:-5], *'",\\=/A', "base64,", '"/9j', "\\/"]), max_size=8))
def test_any_line_comes_back_as_it_was(pieces):
    line, found = "".join(pieces).encode(), {}
    left, gaps = images.cut_out(line, OWNER, found)
    assert images.put_back(left, gaps, found) == line


def test_each_type_is_found_however_json_spells_it():
    for text in KINDS:
        line = json.dumps({"a": text, "b": f"data:image/x;base64,{text}", "c": json.dumps([text])}).encode()
        for spelled in (line, line.replace(b"/", b"\\/")):
            left, gaps = images.cut_out(spelled, OWNER, found := {})
            assert (len(gaps), len(found), len(left) < 60) == (3, 1, True)
            assert images.put_back(left, gaps, found) == spelled


def test_an_image_is_kept_once_for_its_owner_and_goes_with_the_last_job(yard):
    given_rows = [row(1), row(1, 2, 1), row(), {"image": {"bytes": b64(2)}}]
    first, second = yard.submit(given_rows), yard.submit([row(2, 3)])
    assert stored(yard) == sorted(map(saved, (1, 2, 3)))
    assert max(len(record.data) for record in yard.records(tables.rows)) < 120
    [lease] = [each for each in yard.claim(100) if each.job.id == first.id]
    assert {each.row.index: json.loads(each.row.data) for each in lease.rows} == dict(enumerate(given_rows))

    others = yard.submit([row(1)], owner="other")
    assert stored(yard) == sorted(map(saved, (1, 1, 2, 3)))
    delete(yard, first)
    assert stored(yard) == sorted(map(saved, (1, 2, 3)))
    delete(yard, second)
    delete(yard, others)
    assert (stored(yard), yard.count(tables.image_uses)) == ([], 0)


def test_a_retry_shares_its_jobs_images_and_outlives_it(yard):
    job = yard.submit([row(1), row(2)])
    yard.answer(*yard.claim(100), failing=[1])
    yard.intake.retry(OWNER, job.id)
    yard.plan()
    assert len(stored(yard)) == 2
    delete(yard, job)
    [lease] = yard.claim(100)
    assert ([json.loads(each.row.data) for each in lease.rows], stored(yard)) == ([row(2)], [saved(2)])


def test_a_single_requests_images_go_with_it(yard):
    job = yard.submit([row(*range(40))], hidden=True)
    assert len(stored(yard)) == 40
    retention.remove_call(yard.database, job.number)
    assert (stored(yard), yard.count(tables.image_uses)) == ([], 0)


def test_a_shared_image_counts_against_the_bytes_of_each_row(yard):
    job = yard.submit([{"prompt": "Q", "image": b64(NOISE)}] * 8)
    assert sum(len(lease.rows) for lease in yard.claim(100, room_bytes=1_000_000)) == 4
    with yard.database.read() as connection:
        sizes = rows.sizes(connection, source_of(yard, job).number, 0, 7)
    assert len(sizes) == 8 and all(size > 400_000 for _, size in sizes)


def test_jobs_that_come_and_go_together_neither_lose_an_image_nor_leave_one(yard):
    def come_and_go(seed):
        for turn in range(6):
            given_row = row(*random.Random(seed * 10 + turn).sample(range(5), 3))
            job = yard.submit([given_row], hidden=True)
            with yard.database.read() as connection:
                found = rows.fetch(connection, source_of(yard, job).number, [0])
            assert json.loads(found[0].data) == given_row
            retention.remove_call(yard.database, job.number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(come_and_go, range(4)))
    assert stored(yard) == []


def test_rows_that_share_an_image_run_side_by_side(yard):
    def asking(question, seed):
        parts = [{"type": "text", "text": question * 200}, {"type": "image_url", "image_url": url(seed)}]
        return {"messages": [{"role": "user", "content": parts}]}

    yard.submit([asking(question, seed) for question in "ab" for seed in range(3)])
    order = [each.row.index % 3 for lease in yard.claim(100) for each in lease.rows]
    assert order == [0, 0, 1, 1, 2, 2]
