"""The dashboard in headless Chromium, over real processes and the stand-in engine, which can hold a row."""

import json
import re
import shutil
from urllib.parse import urlsplit

import pytest
from batchyard.store import keys
from playwright.sync_api import expect, sync_playwright
from support.commands import EXAMPLES
from support.servers import free_port
from support.stack import Stack
from support.staged import generate, score

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        pytest.skip("Chromium is not installed; get it with `apt-get install chromium`")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture(scope="module")
def stack(browser, tmp_path_factory):
    with Stack(
        tmp_path_factory.mktemp("dashboard"), webhook_allow="127.0.0.1", webhook_retry_seconds=600
    ) as stack:
        stack.gate = stack.folder / "gate"
        stack.key = keys.create(stack.database, "visitor")
        stack.client.headers["Authorization"] = f"Bearer {stack.key}"
        stack.start_api()
        stack.start_coordinator()
        stack.start_stand_in("chat", gate=str(stack.gate))
        stack.start_stand_in("judge", kind="reward")
        stack.wait_until_ready("chat", "judge")
        yield stack


@pytest.fixture
def page(browser, stack):
    """Signed in. Any script error, or request to another host, fails the test."""
    faults, hosts = [], set()
    with browser.new_context(base_url=stack.url) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        page.goto("/")
        sign_in(page, stack.key)
        expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
        yield page
        expect(page.locator("#problem")).to_be_hidden()
    assert not faults
    assert hosts - {""} == {urlsplit(stack.url).netloc}


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Continue").click()


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def test_only_the_owners_key_shows_a_job(page, stack):
    job_id = stack.submit(model="chat", inputs=[{"prompt": "Hello"}])
    expect(page.get_by_role("link", name=job_id)).to_be_visible()
    expect(card(page, "chat")).to_contain_text("1 worker")

    page.get_by_role("button", name="Forget key").click()
    sign_in(page, "wrong")
    expect(page.get_by_text("That key is unknown or revoked.")).to_be_visible()
    sign_in(page, keys.create(stack.database, "stranger"))
    expect(page.get_by_text("No jobs here yet.")).to_be_visible()
    page.goto(f"/#/jobs/{job_id}")
    expect(page.locator("main > .empty")).to_contain_text(job_id)


def test_the_form_takes_a_table_with_a_title_and_no_header(page, stack):
    page.get_by_role("link", name="New job").click()
    table = {"name": "towns.csv", "mimeType": "text/csv", "buffer": b"Towns\n1,Brest\n"}
    page.get_by_label("File").set_input_files(table)
    page.locator("[name=model]").select_option("chat")
    page.get_by_text("More options").click()
    page.get_by_label("Column names").fill("id, text")
    page.get_by_label("Skip lines").fill("1")
    page.get_by_role("button", name="Start job").click()
    expect(card(page, "Results").locator("tbody tr")).to_have_count(1)
    assert stack.export(page.url.rpartition("/")[2])[0]["columns"] == {"id": "1", "text": "Brest"}


def test_the_form_starts_a_job_whose_results_can_be_downloaded(page, stack):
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
    assert stack.get(f"/v1/jobs/{job_id}")["params"] == {"max_tokens": 4, "seed": 2**60 + 1}
    results = stack.export(job_id)
    row = card(page, "Results").locator("tr", has_text="Shorten: Tides are caused")
    expect(row).to_contain_text(results[4]["response"]["body"]["choices"][0]["message"]["content"])
    expect(card(page, "Provenance")).to_contain_text("stand-in")

    with page.expect_download() as download:
        page.get_by_role("button", name="JSONL").click()
    assert [json.loads(line) for line in download.value.path().read_text().splitlines()] == results


def test_a_running_job_is_followed_cancelled_and_retried(page, stack):
    stack.gate.touch()
    receiver = f"http://127.0.0.1:{free_port()}/nobody-listens"
    job_id = stack.submit(
        model="chat", inputs=[{"prompt": "go"}] * 3 + [{"prompt": "HOLD"}] * 2, webhook_url=receiver
    )
    page.get_by_role("link", name=job_id).click()
    expect(card(page, "Results").locator("tbody tr")).to_have_count(3)
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "3")
    expect(page.get_by_role("img", name="Rows a second")).to_be_visible()

    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Cancel").click()
    deliveries = card(page, "Webhook deliveries")
    expect(deliveries).to_contain_text("batch.cancelled · 1 attempt")
    deliveries.get_by_role("button", name="Replay").click()
    expect(deliveries).to_contain_text(re.compile(r"2 attempts|attempt.*attempt"))

    page.get_by_role("button", name="Retry 2 rows").click()
    expect(card(page, "Provenance")).to_contain_text(f"Retry of{job_id}")
    expect(page.get_by_text("In progress")).to_be_visible()
    stack.gate.unlink()
    expect(card(page, "Results").locator("tbody tr")).to_have_count(2)
    expect(page.get_by_text("Completed", exact=True)).to_be_visible()


def test_a_jobs_page_shows_its_warnings(page, stack):
    rows = [{"q": "Why?", MARKUP: "x"}, *[{"q": "How?", MARKUP: ""}] * 2]
    job_id = stack.submit(model="chat", inputs=rows, template=f"{{q}} {{{MARKUP}}}", params={"max_tokens": 2})
    page.goto(f"/#/jobs/{job_id}")
    cells = ["3", "line 1: the answer was cut off", "2", f"line 2: the column '{MARKUP}' is blank"]
    expect(card(page, "Warnings").locator("td")).to_contain_text(cells)


def test_the_histogram_holds_every_score(page, stack):
    rows = [{"prompt": f"Question {number}", "responses": ["Yes.", "No."]} for number in range(250)]
    page.goto(f"/#/jobs/{stack.submit(model='judge', inputs=rows)}")
    expect(card(page, "Reward scores").locator("small")).to_have_text("250 rows")
    bars = card(page, "Reward scores").locator("rect title").all_text_contents()
    assert sum(int(re.search(r": (\d+) answer", bar)[1]) for bar in bars) == 500


def test_users_text_stays_text_and_fits_a_phone(page, stack):
    page.set_viewport_size({"width": 360, "height": 740})
    rows = [{"prompt": MARKUP + "x" * 500}, {MARKUP: 1}, {MARKUP: 2}]
    stack.submit(model="chat", inputs=rows, metadata={"name": MARKUP})

    def assert_plain_and_narrow():
        expect(page.locator("main img, main b")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    expect(page.get_by_role("link", name=MARKUP)).to_be_visible()
    assert_plain_and_narrow()
    page.get_by_role("link", name=MARKUP).click()
    expect(card(page, "Results")).to_contain_text(MARKUP + "x" * 500)
    expect(card(page, "Errors by cause").locator("td")).to_contain_text(["2", MARKUP])
    assert_plain_and_narrow()


def test_a_job_of_stages_shows_each_ones_counts_and_the_records(page, stack):
    stages = [generate(), score(), {"op": "best", "by": "r"}]
    job_id = stack.submit(stages=stages, inputs=[{"q": MARKUP}])
    page.goto(f"/#/jobs/{job_id}")
    best = card(page, "Stages").get_by_role("row").last.get_by_role("cell")
    expect(best).to_have_text(["3 best", "", "4", "1", "3", "0", "0"])
    [record] = stack.export(job_id)[0]["response"]["body"]["records"]
    expect(card(page, "Results")).to_contain_text(f"a: {record['a']}")
