"""The dashboard's shell and its list of jobs, in a browser."""

import json

from batchyard.store import keys
from playwright.sync_api import expect
from support.browser import card, sign_in
from support.commands import EXAMPLES


def test_only_the_owners_key_shows_a_job(page, site):
    job_id = site.submit(model="chat", inputs=[{"prompt": "Hello"}])
    expect(page.get_by_role("link", name=job_id)).to_be_visible()
    expect(card(page, "chat")).to_contain_text("1 worker")

    page.get_by_role("button", name="Forget key").click()
    sign_in(page, "wrong")
    expect(page.get_by_text("That key is unknown or revoked.")).to_be_visible()
    sign_in(page, keys.create(site.database, "stranger"))
    expect(page.get_by_text("No jobs here yet.")).to_be_visible()
    page.goto(f"#/jobs/{job_id}")
    expect(page.locator("main > .empty")).to_contain_text(job_id)


def test_the_form_takes_a_table_with_a_title_and_no_header(page, site):
    page.get_by_role("link", name="New job").click()
    table = {"name": "towns.csv", "mimeType": "text/csv", "buffer": b"Towns\n1,Brest\n"}
    page.get_by_label("File").set_input_files(table)
    page.locator("[name=model]").select_option("chat")
    page.get_by_text("More options").click()
    page.get_by_label("Column names").fill("id, text")
    page.get_by_label("Skip lines").fill("1")
    page.get_by_role("button", name="Start job").click()
    expect(card(page, "Results").locator("tbody tr")).to_have_count(1)
    assert site.export(page.url.rpartition("/")[2])[0]["columns"] == {"id": "1", "text": "Brest"}


def test_the_form_starts_a_job_whose_results_can_be_downloaded(page, site):
    page.get_by_role("link", name="New job").click()
    page.get_by_label("File").set_input_files(EXAMPLES / "passages.csv")
    page.locator("[name=model]").select_option("chat")
    page.get_by_label("Prompt template").fill("Shorten: {text}")
    page.locator("[name=params]").fill("temprature=0")
    page.get_by_role("button", name="Start job").click()
    expect(page.get_by_role("alert")).to_contain_text("temprature")

    page.locator("[name=params]").fill(f"max_tokens = 4\n\nseed={2**60 + 1}")
    page.get_by_role("button", name="Start job").click()
    expect(card(page, "Results").locator("tbody tr")).to_have_count(6)
    job_id = page.url.rpartition("/")[2]
    assert site.get(f"/v1/jobs/{job_id}")["params"] == {"max_tokens": 4, "seed": 2**60 + 1}
    results = site.export(job_id)
    row = card(page, "Results").locator("tr", has_text="Shorten: Tides are caused")
    expect(row).to_contain_text(results[4]["response"]["body"]["choices"][0]["message"]["content"])
    expect(card(page, "Provenance")).to_contain_text("stand-in")

    with page.expect_download() as download:
        page.get_by_role("button", name="JSONL").click()
    assert [json.loads(line) for line in download.value.path().read_text().splitlines()] == results
