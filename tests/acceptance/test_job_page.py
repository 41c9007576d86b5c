"""A job's page in headless Chromium, on PostgreSQL and Redis and behind a proxy with a path prefix."""

import csv
import io
import json
import re
from collections import Counter

from playwright.sync_api import expect
from support.browser import MARKUP, card
from support.local_api import envelope
from support.servers import free_port
from support.staged import generate, score

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


def opened(page, site, view="", **request):
    """The id of a job that has ended, whose page is on show."""
    job_id = site.wait_for_end(
        site.submit(**request if "stages" in request else {"model": "chat"} | request)
    )["id"]
    page.goto(f"#/jobs/{job_id}{view}")
    return job_id


def expect_rows(page, indices):
    expect(page.locator(".sheet td.place > a")).to_have_text([str(index) for index in indices])


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def go_to(page, unit, number):
    page.get_by_label("Go by").select_option(unit)
    page.get_by_label("Go to").fill(number)
    press(page, "Go")


def downloaded(page, label):
    page.get_by_text("Download", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("button", name=re.compile(f"^{label}")).click()
    return download.value.path().read_bytes()


def answer_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


def test_the_table_pages_jumps_and_filters_and_its_address_keeps_the_place(page, site):
    rows = [{"id": f"n{at}", "prompt": f"Question {99 - at}"} for at in range(70)]
    rows[40], rows[61], rows[62] = envelope("short", max_tokens=2), {"id": "n61"}, {"id": "n62"}
    results = site.export(opened(page, site, inputs=rows))
    expect_rows(page, range(25))
    expect(page.locator(".sheet th")).to_have_text(["Row", "Line", "id", "prompt", "output"])
    expect(page.locator(".sheet tbody").nth(3).locator("td")).to_have_text(
        ["3", "4", "n3", "Question 96", answer_of(results[3])]
    )
    expect(page.get_by_role("button", name="Previous")).to_be_disabled()
    for button, shown in [("Next", range(25, 50)), ("Last", range(45, 70)), ("Previous", range(20, 45))]:
        press(page, button)
        expect_rows(page, shown)
    go_to(page, "row", "58")
    expect_rows(page, range(58, 70))
    page.reload()
    expect_rows(page, range(58, 70))
    go_to(page, "row", "1,000")
    expect(page.get_by_role("alert")).to_contain_text("Row 1,000 is not in this job")

    page.get_by_role("link", name="Cut 1").click()
    expect_rows(page, [40])
    page.get_by_role("link", name="Failed 2").click()
    page.get_by_role("link", name="Row 61").click()
    expect(page.get_by_role("dialog")).to_contain_text(results[61]["response"]["body"]["error"]["message"])
    press(page, "Next row →")
    expect(page.get_by_role("dialog", name="Row 62")).to_contain_text("n62")
    expect(page.get_by_role("button", name="Next row")).to_be_disabled()
    page.reload()
    expect(page.get_by_role("dialog", name="Row 62")).to_contain_text("n62")
    page.keyboard.press("Escape")
    expect(page).to_have_url(re.compile(r"\?show=failed$"))
    expect_rows(page, [61, 62])


def test_a_failed_csv_row_has_both_its_numbers_and_says_what_each_is(page, site):
    table = "text,note\n" + "Hello,a\n" * 56 + "x" * 5000 + ",b\nHello,c\n"
    opened(page, site, input_file_id=site.upload(table.encode(), "rows.csv"))
    expect(card(page, "Errors by cause")).to_contain_text("line 58: ")
    expect(card(page, "Results")).to_contain_text(
        re.compile("Row counts from 0.*Line is the row's place in your file")
    )
    go_to(page, "line", "58")
    expect(page.locator(".sought td")).to_contain_text(["56", "58", "line 58: "])


def test_a_whole_row_has_its_prompt_reasoning_answer_and_picture_and_users_text_stays_text(page, site):
    page.set_viewport_size({"width": 360, "height": 740})
    turns = [
        {"role": "user", "content": MARKUP},
        {"role": "assistant", "reasoning_content": "Let me think.", "content": "Well."},
        {"role": "user", "content": "x" * 900 + "end"},
    ]
    rows = [{"messages": turns, MARKUP: MARKUP, "photo": f"data:image/png;base64,{PNG}"}, {MARKUP: 1}]
    job_id = opened(page, site, inputs=rows, name=MARKUP)
    expect(card(page, "Errors by cause")).to_contain_text(MARKUP)
    expect(page.locator(".sheet th").nth(3)).to_have_text(MARKUP)
    page.get_by_text("Download", exact=True).click()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.keyboard.press("Escape")

    page.get_by_role("link", name="Row 0").click()
    dialog = page.get_by_role("dialog")
    said = [MARKUP, "Let me think.", "Well.", "x" * 900 + "end", answer_of(site.export(job_id)[0])]
    expect(dialog.locator("dd")).to_contain_text(said)
    expect(dialog.get_by_role("img")).to_have_js_property("naturalWidth", 1)
    expect(page.locator("main img:not(.picture), main b")).to_have_count(0)
    assert dialog.evaluate("node => node.scrollWidth <= node.clientWidth")


def test_each_cause_opens_its_rows_and_those_past_twenty_are_counted(page, site):
    rows = [envelope("a", **{f"field_{letter}": 1}) for letter in "abcdefghijklmnopqrstuvwxyzbb"]
    opened(page, site, inputs=rows)
    causes = card(page, "Errors by cause")
    expect(causes).to_contain_text("26 causes")
    expect(causes.get_by_role("row").last.get_by_role("cell")).to_contain_text(["6", "6 other causes"])
    causes.get_by_role("row").filter(has_text="field_b").get_by_role("link").click()
    expect_rows(page, [1, 26, 27])
    expect(page.locator(".sheet")).to_be_in_viewport()


def test_a_double_click_retries_once_with_new_options_and_one_download_holds_both_jobs(page, site):
    job_id = opened(page, site, inputs=[{"q": "One"}, {"r": "Two"}, {"r": "Three"}, {}], template="{q}")
    page.get_by_role("link", name="Retry 3 rows").dblclick()
    expect(page.get_by_label("Prompt template")).to_have_value("{q}")
    page.get_by_label("Prompt template").fill("{r}")
    page.get_by_role("button", name=re.compile("^Retry")).dblclick()
    expect(card(page, "Retries")).to_contain_text("Together they have answered 3 of 4 rows")
    retry, first = site.get("/v1/jobs")["data"]
    assert (first["id"], retry["retry_of"], retry["template"]) == (job_id, job_id, "{r}")
    merged = [json.loads(line) for line in downloaded(page, "JSONL").splitlines()]
    assert merged == site.export(job_id)[:1] + site.export(retry["id"])

    card(page, "Retries").get_by_role("link", name="First run").click()
    expect(page.get_by_role("link", name="Retry 1 row")).to_have_attribute("href", f"#/retry/{retry['id']}")
    page.get_by_role("link", name="Answered in a retry").first.click()
    expect(page.get_by_role("dialog", name="Row 1")).to_contain_text(answer_of(merged[1]))


def test_only_a_job_that_answered_every_row_looks_like_a_success(page, site):
    good, bad = {"prompt": "Hi"}, {"other": 1}
    cases = [
        ({"inputs": [bad] * 30}, "All rows failed"),
        ({"inputs": [good, bad]}, "Ended, 1 failed"),
        ({"inputs": [good], "dry_run": True}, "Dry run"),
        ({"inputs": [good, bad], "dry_run": True}, "Dry run, 1 bad row"),
        ({"inputs": [good] * 9, "limit": 2}, "Trial"),
        ({"inputs": [good]}, "Completed"),
    ]
    for request, badge in cases:
        job_id = opened(page, site, **request)
        expect(card(page, "Provenance")).to_contain_text(job_id)
        expect(page.locator("h1 + .badge")).to_have_text(badge)
        expect(page.locator("h1 + .badge.good")).to_have_count(int(badge == "Completed"))
        if "dry_run" in request:
            expect(page.locator("main .good:visible")).to_have_count(0)
            expect(page.get_by_role("link", name="Run it")).to_have_attribute("href", f"#/again/{job_id}")
        if "limit" in request:
            expect(page.get_by_role("link", name="Run all 9 rows")).to_have_attribute(
                "href", f"#/again/{job_id}"
            )
    page.goto("#/")
    expect(page.locator("table.jobs .badge")).to_have_text([badge for _, badge in cases[::-1]])


def test_one_csv_says_what_it_guards_and_the_other_is_exact(page, site):
    row = {"prompt": "Zürich", "phone": "+44 20 7946 0000"}
    opened(page, site, inputs=[row])
    guarded, exact = downloaded(page, "CSV for spreadsheets.*apostrophe"), downloaded(page, "Exact CSV")
    assert guarded.startswith("\ufeffprompt,".encode()) and "Zürich,'+44 20 7946 0000,".encode() in guarded
    assert row.items() <= next(csv.DictReader(io.StringIO(exact.decode()))).items()


def test_a_long_seed_is_exact_and_an_axis_has_labels_that_differ(page, site):
    seed = 12345678901234567
    opened(page, site, inputs=[{"prompt": "Hi", "id": seed}], params={"seed": seed})
    expect(card(page, "Provenance")).to_contain_text(re.compile(f"seed={seed}.*Seed{seed}"))
    expect(page.locator(".sheet")).to_contain_text(str(seed))
    axis = """async (values) => {
        const { histogram } = await import("./dashboard/charts.js");
        return [...histogram("", values, "row").querySelectorAll(".x span")].map((each) => each.textContent);
    }"""
    for low, high in [(-11.2, -11.1), (0.99991, 0.99993), (1e-9, 2e-9), (4001, 4009), (123456.7, 123456.9)]:
        first, middle, last = (float(label.replace(",", "")) for label in page.evaluate(axis, [low, high]))
        assert (
            abs(first - low) < (high - low) / 10 and first < middle < last and last > high - (high - low) / 10
        )
    pace = page.locator(".chart", has=page.get_by_role("img", name="Rows a second")).locator(".x span")
    assert len({*pace.all_text_contents()}) == 3


def test_a_running_job_is_followed_and_cancelled_and_its_rows_that_never_ran_say_so(page, site):
    site.gate.touch()
    receiver = f"http://127.0.0.1:{free_port()}/nobody-listens"
    rows = [{"prompt": "HOLD"}] * 2 + [{"prompt": "go"}] * 3
    page.goto(f"#/jobs/{site.submit(model='chat', inputs=rows, webhook_url=receiver)}")
    expect_rows(page, [2, 3, 4])
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "3")

    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Cancel")
    expect(page.locator(".sheet .badge")).to_have_text(["Not run"] * 2)
    expect(page.get_by_role("link", name="Retry 2 rows")).to_be_visible()
    deliveries = card(page, "Webhook deliveries")
    expect(deliveries).to_contain_text("batch.cancelled")
    deliveries.get_by_role("button", name="Replay").dblclick(delay=100)
    expect(deliveries.locator("tbody tr")).to_have_count(2)
    assert len(site.get("/v1/webhook_deliveries")["data"]) == 2

    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete")
    expect(page.get_by_role("heading", name="Jobs")).to_be_visible()
    assert site.get("/v1/jobs")["data"] == []


def test_a_slow_page_of_rows_never_replaces_the_one_asked_for_after_it(page, site):
    opened(page, site, inputs=[{"prompt": "Hi"}] * 30 + [{}])
    with site.proxy.fault("held", r"GET .*/rows\?start=25") as held:
        press(page, "Next")
        assert held.met.wait(60)
        page.get_by_role("link", name="Failed 1").click()
        expect_rows(page, [30])
        with page.expect_request_finished(lambda request: "start=25" in request.url):
            held.over.set()
    page.get_by_role("link", name="Row 30").click()
    expect(page.get_by_role("dialog")).to_contain_text("line 31")
    expect_rows(page, [30])


def test_warnings_labels_pairs_and_stages_show_at_a_glance(page, site):
    rows = [{"q": "Why?", MARKUP: "x"}, *[{"q": "How?", MARKUP: ""}] * 2]
    opened(page, site, inputs=rows, template=f"{{q}} {{{MARKUP}}}", params={"max_tokens": 2})
    cells = ["3", "line 1: the answer was cut off", "2", f"line 2: the column '{MARKUP}' is blank"]
    expect(card(page, "Warnings").locator("td")).to_contain_text(cells)
    card(page, "Warnings").get_by_role("link").click()
    expect(page).to_have_url(re.compile(r"\?show=cut$"))

    job_id = opened(page, site, inputs=[{"text": f"Text {at}"} for at in range(40)], labels=[MARKUP, "b"])
    labels = Counter(each["response"]["body"]["answers"]["label"]["choice"] for each in site.export(job_id))
    shares = [f"{label}{count}{count / 40:.1%}".replace(".0", "") for label, count in labels.most_common()]
    expect(card(page, "Spread of label").locator("li")).to_have_text(shares)

    pairs = [{"prompt": f"Question {at}", "chosen": "Yes.", "rejected": "No."} for at in range(125)]
    results = site.export(opened(page, site, model="judge", inputs=pairs))
    won = [
        first["score"] > second["score"]
        for each in results
        for first, second in [each["response"]["body"]["data"]]
    ]
    expect(card(page, "Pairs").locator("li")).to_contain_text(
        [f"chosen won{sum(won)}", f"rejected won{125 - sum(won)}"]
    )
    expect(page.locator(".sheet .won")).to_have_text(
        [f"{'chosen' if each else 'rejected'} ✓" for each in won[:25]]
    )
    bars = card(page, "Reward scores").locator("rect title").all_text_contents()
    assert sum(int(re.search(r": (\d+) answer", bar)[1]) for bar in bars) == 250

    job_id = opened(
        page, site, stages=[generate(), score(), {"op": "best", "by": "r"}], inputs=[{"q": MARKUP}]
    )
    best = card(page, "Stages").get_by_role("row").last.get_by_role("cell")
    expect(best).to_have_text(["3 best", "", "1", "0", "4", "1", "3", "0"])
    [record] = site.export(job_id)[0]["response"]["body"]["records"]
    expect(page.locator(".sheet td")).to_contain_text([MARKUP, record["a"]])
