"""The dashboard's shell, its list of jobs and its form, in a browser."""

import json
import re

from batchyard.store import keys, models
from playwright.sync_api import expect
from support.browser import MARKUP, card, running, sign_in, visiting
from support.local_api import jsonl
from support.staged import generate, score
from support.stand_in import StandIn, tokenizer_files

TOWNS = ("id,town\n" + "".join(f"{number},Town {number}\n" for number in range(30))).encode()
SEED = 12345678901234567
SCHEMA = {"type": "object", "properties": {"stars": {"type": "integer"}}, "required": ["stars"]}
QUESTIONS = {"big": {"type": "noul", "instructions": "Is it big?"}}
START = r"POST /v1/jobs$"


def field(page, label):
    return page.get_by_label(label, exact=True).filter(visible=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose(page, content=TOWNS, name="towns.csv"):
    field(page, "File").set_input_files({"name": name, "mimeType": "text/plain", "buffer": content})


def new_job(page, template="Where is {town}?", **file):
    page.get_by_role("link", name="New job").click()
    choose(page, **file)
    field(page, "Prompt template").fill(template)


def ready_job(page, template="Where is {town}?"):
    """Once the rows are shown, nothing moves under the pointer."""
    new_job(page, template)
    expect(card(page, "What the model gets")).to_contain_text("Line 2")


def opened(page, site):
    """The job whose page the form goes on to."""
    page.wait_for_url(re.compile("#/jobs/"))
    return site.get(f"/v1/jobs/{page.url.rpartition('/')[2]}")


def started(page, site, name="Start job"):
    button(page, name).click()
    return opened(page, site)


def jobs(site):
    return site.get("/v1/jobs")["data"]


def listed(page):
    return card(page, "Jobs").locator("tbody a")


def ended(site, name, inputs=({"prompt": "Hello"},), model="chat", **options):
    return site.wait_for_end(site.submit(model=model, inputs=inputs, name=name, **options))["id"]


def answers(site, job_id):
    site.wait_for_end(job_id)
    return {each["index"]: each["response"]["body"]["choices"][0]["message"] for each in site.export(job_id)}


def test_only_the_owners_key_shows_a_job(page, site):
    job_id = site.submit(model="chat", inputs=[{"prompt": "Hello"}])
    expect(page.get_by_role("link", name=job_id)).to_be_visible()
    expect(card(page, "chat")).to_contain_text("1 worker")

    button(page, "Forget key").click()
    sign_in(page, "wrong")
    expect(page.get_by_text("That key is unknown or revoked.")).to_be_visible()
    sign_in(page, keys.create(site.database, "stranger"))
    expect(page.get_by_text("No jobs here yet.")).to_be_visible()
    page.goto(f"#/jobs/{job_id}")
    expect(page.locator("main > .empty")).to_contain_text(job_id)


def test_a_key_that_is_revoked_under_the_form_is_asked_for_and_nothing_typed_is_lost(page, site):
    ready_job(page)
    keys.revoke(site.database, site.owner)
    expect(page.get_by_text("That key is unknown or revoked.")).to_be_visible()

    other = keys.create(site.database, f"not-{site.owner}")  # who does not have the upload
    site.client.headers["Authorization"] = f"Bearer {other}"
    sign_in(page, other)
    assert started(page, site)["template"] == "Where is {town}?"


def test_a_slow_or_absent_service_shows_a_sign_of_waiting_and_never_the_old_page(page, site):
    job_id = ended(site, "Wanted")
    page.clock.install()
    with site.proxy.fault("held", "GET /v1/jobs/"):
        page.goto(f"#/jobs/{job_id}")
        expect(page.locator("main")).to_have_text("Loading…")
        page.clock.fast_forward(4000)
        expect(page.locator("#problem")).to_contain_text("slow to answer")
    expect(page.get_by_role("heading", name="Wanted")).to_be_visible()

    with site.proxy.fault("refused", "GET /v1/"):
        page.get_by_role("link", name="New job").click()
        expect(page.locator("#problem")).to_have_text("The service does not answer. Trying again.")
        expect(page.locator("main")).to_have_text("Loading…")
    page.clock.fast_forward(2000)
    expect(page.get_by_role("heading", name="New job")).to_be_visible()


def test_a_job_opens_at_its_top_and_back_returns_to_its_place_in_a_page_of_the_list(page, site):
    for number in range(27):
        site.submit(model="chat", inputs=[{"prompt": "Hello"}] * 20, name=f"Job {number}")
    page.set_viewport_size({"width": 1000, "height": 400})
    page.reload()
    (link := page.get_by_role("link", name="Job 2", exact=True)).click()
    expect(page.get_by_role("heading", name="Job 2")).to_be_visible()
    assert page.evaluate("[scrollY, document.body.scrollHeight > innerHeight]") == [0, True]

    page.go_back()
    expect(link).to_be_in_viewport()
    page.get_by_role("link", name="Older").click()
    expect(listed(page)).to_have_text(["Job 1", "Job 0"])


def test_the_list_is_searched_and_filtered_and_its_address_keeps_the_view(page, site):
    odd = "50% of Zürich's_&model=#"
    ended(site, odd)
    ended(site, "Half bad", [{"prompt": "Hello"}, {"nothing": 1}])
    ended(site, "Vectors", model="embed")
    field(page, "Search").fill("% OF zürich's_&model=#")
    expect(listed(page)).to_have_text([odd])
    page.reload()
    expect(listed(page)).to_have_text([odd])

    field(page, "Search").fill("")
    field(page, "Status").select_option("With any failure")
    expect(listed(page)).to_have_text(["Half bad"])
    field(page, "Status").select_option("Completed")
    field(page, "Model").select_option("embed")
    expect(listed(page)).to_have_text(["Vectors"])
    field(page, "Status").select_option("Cancelled")
    expect(card(page, "Jobs")).to_contain_text("No job matches.")


def test_the_chosen_jobs_are_deleted_once_the_user_agrees(page, site):
    site.gate.touch()
    for name in ("Kept", "First", "Second"):
        ended(site, name)
    site.submit(model="chat", inputs=[{"prompt": "HOLD"}], name="Running")
    page.reload()
    field(page, "Select all").check()
    field(page, "Select Kept").uncheck()
    page.once("dialog", lambda dialog: dialog.dismiss())
    button(page, "Delete 2 jobs").click()
    assert len(jobs(site)) == 4

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete 2 jobs").click()
    expect(listed(page)).to_have_text(["Running", "Kept"])
    assert len(jobs(site)) == 2


def test_the_form_shows_the_rows_and_their_prompts_and_starts_what_it_showed(page, site):
    new_job(page, "Say where it is.\n\nTown: ", content=b"Towns\n1,Brest\n2,Bern\n")
    expect(page.get_by_text("line 2 has 2 cells")).to_be_visible()
    page.get_by_text("How to read it").click()
    field(page, "Column names").fill("id, town")
    field(page, "Skip lines").fill("1")
    expect(page.locator(".first-rows :is(th, td)")).to_have_text(
        ["Line", "id", "town", "2", "1", "Brest", "3", "2", "Bern"]
    )
    button(page, "{town}").click()
    button(page, "Next row").click()
    expect(card(page, "What the model gets")).to_contain_text("Town: Bern")

    field(page, "Name").fill("Two towns")
    field(page, "Answers a row (n)").fill("2")
    field(page, "Rank them with").select_option("judge")
    field(page, "Parameters").fill("temprature=0")
    button(page, "Start job").click()
    expect(page.get_by_role("alert")).to_contain_text("temprature")
    field(page, "Parameters").fill(f"top_p = 0.5\n\nseed={SEED}")
    job = site.wait_for_end(started(page, site)["id"])
    assert job["params"] == {"n": 2, "reward_model": "judge", "top_p": 0.5, "seed": SEED}
    assert (job["template"], job["metadata"]) == ("Say where it is.\n\nTown: {town}", {"name": "Two towns"})
    assert job["request_counts"] == {"total": 2, "completed": 2, "failed": 0}


def test_a_template_that_names_a_missing_column_is_refused_in_the_form(page, site):
    ready_job(page, "Where is {city}?")
    button(page, "Start job").click()
    expect(page.get_by_role("alert")).to_contain_text(
        re.compile("'city'.* is missing; the row has 'id', 'town'")
    )
    assert jobs(site) == []

    choose(page, jsonl([{"town": "Brest"}] * 20 + [{"city": "Bern"}]), "late.jsonl")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator(".first-rows")).to_contain_text("Brest")
    button(page, "Start job").click()
    expect(page.get_by_role("alert")).to_contain_text("The first 20 rows would fail.")
    job = site.wait_for_end(started(page, site, "Go on anyway")["id"])
    assert job["request_counts"]["completed"] == 1
    assert [file["filename"] for file in site.get("/v1/files", purpose="batch")["data"]] == ["late.jsonl"]


def test_a_lost_reply_and_a_double_click_make_one_job(page, site):
    ready_job(page)
    with site.proxy.fault("lost", START):
        button(page, "Start job").click()
        expect(page.get_by_role("alert")).to_contain_text("The job may have started.")
    button(page, "Start job").dblclick()
    assert [opened(page, site)["id"]] == [job["id"] for job in jobs(site)]


def test_a_change_after_a_lost_reply_makes_a_second_job_only_when_that_is_meant(page, site):
    ready_job(page)
    with site.proxy.fault("lost", START):
        button(page, "Start job").click()
        expect(page.get_by_role("alert")).to_contain_text("The job may have started.")
    field(page, "Name").fill("Second")
    button(page, "Start job").click()
    link = page.get_by_role("alert").get_by_role("link")
    [first] = jobs(site)
    expect(link).to_have_attribute("href", f"#/jobs/{first['id']}")
    assert started(page, site)["metadata"] == {"name": "Second"}


def test_an_upload_that_ends_after_the_user_moved_on_leaves_them_where_they_are(page, site):
    with site.proxy.fault("held", "POST /v1/files"):
        new_job(page)
        button(page, "Start job").click()
        expect(page.get_by_text("Waiting for the upload…")).to_be_visible()
        page.get_by_role("link", name="New job").click()
        expect(field(page, "Prompt template")).to_be_empty()
        field(page, "Prompt template").fill("Half typ")
    expect(page.locator("#news")).to_contain_text("towns.csv has started.")
    expect(field(page, "Prompt template")).to_have_value("Half typ")
    expect(field(page, "Prompt template")).to_be_focused()
    page.locator("#news a").click()
    assert opened(page, site)["template"] == "Where is {town}?"


def test_an_upload_that_failed_is_sent_again(page, site):
    with site.proxy.fault("refused", "POST /v1/files"):
        new_job(page)
        expect(page.get_by_text("towns.csv was not uploaded.")).to_be_visible()
    assert started(page, site, "Dry run")["dry_run"]
    page.goto(f"#/again/{jobs(site)[0]['id']}")
    assert not started(page, site)["dry_run"]


def test_a_trial_gives_an_estimate_and_then_the_whole_job_gives_its_answers(page, site):
    ready_job(page)
    field(page, "Rows in the trial").fill("3")
    button(page, "Try it first").dblclick()
    expect(card(page, "Trial")).to_contain_text("Rows in all30")
    [trial] = jobs(site)
    tried = answers(site, trial["id"])
    expect(card(page, "Trial").locator("tbody tr")).to_contain_text(
        [each["content"] for each in tried.values()]
    )

    page.get_by_role("link", name="All its results").click()
    expect(page.get_by_role("heading", name="towns.csv")).to_be_visible()
    page.go_back()
    field(page, "Temperature").fill("1")
    expect(card(page, "Trial")).to_contain_text("The options have changed since this trial.")
    expect(button(page, "Run all 30 rows")).to_be_hidden()
    field(page, "Temperature").fill("")
    whole = answers(site, started(page, site, "Run all 30 rows")["id"])
    assert (len(tried), len(whole)) == (3, 30)
    assert tried.items() <= whole.items()


def test_the_form_takes_labels_or_a_schema(page, site):
    ready_job(page)
    field(page, "Temperature").fill("1")
    field(page, "Answer").select_option("labels")
    field(page, "Labels").fill("north, south east")
    assert started(page, site)["labels"] == ["north", "south east"]

    page.go_back()
    field(page, "Answer").select_option("schema")
    field(page, "JSON schema").fill("{type: object}")
    button(page, "Start job").click()
    expect(page.get_by_role("alert")).to_contain_text("JSON schema: this is not JSON")
    field(page, "JSON schema").fill(json.dumps(SCHEMA))
    job = started(page, site)
    assert (job["schema"], job["labels"], job["params"]) == (SCHEMA, None, {"temperature": 1})


def test_stages_are_put_together_one_by_one_or_as_json(page, site):
    ready_job(page)
    field(page, "Each row goes to").select_option("stages")
    for op in ("generate", "best", "score"):
        button(page, op).click()
    button(page, "Move up").last.click()
    typed = {"Template": "{town}", "Params": "n=3", "Prompt": "{city}", "Response": "{output}", "By": "score"}
    for label, text in typed.items():
        field(page, label).first.fill(text)
    button(page, "Start job").click()
    expect(page.get_by_role("alert")).to_contain_text("stage 2 (score): `prompt` names the column 'city'")

    button(page, "Edit as JSON").click()
    text = field(page, "Stages, as JSON")
    text.fill(text.input_value().replace("city", "town"))
    button(page, "Edit one by one").click()
    job = site.wait_for_end(started(page, site)["id"])
    counts = [(stage["op"], stage["model"], stage["records_out"]) for stage in job["stages"]]
    assert counts == [("generate", "chat", 90), ("score", "judge", 90), ("best", None, 30)]


def test_a_retry_opens_filled_in_and_sends_what_was_changed(page, site):
    rows, params = [{"q": "Why?"}, {"p": "How?"}], {"max_tokens": 3, "top_p": 0.5, "seed": SEED}
    job_id = ended(site, "Half", rows, template="Q:\n{q}", params=params)
    page.goto(f"#/retry/{job_id}")
    expect(field(page, "Prompt template")).to_have_value("Q:\n{q}")
    button(page, "Retry 1 row").click()
    expect(page.get_by_role("alert")).to_contain_text("Every row would fail. Line 2: the column 'q'")

    field(page, "Prompt template").fill("P:\n{p}")
    field(page, "Max tokens").fill("")
    button(page, "Retry 1 row").dblclick()
    retry = site.wait_for_end(opened(page, site)["id"])
    assert (retry["retry_of"], retry["template"]) == (job_id, "P:\n{p}")
    assert (retry["params"], retry["request_counts"]["completed"]) == ({"top_p": 0.5, "seed": SEED}, 1)
    assert len(jobs(site)) == 2


EARLIER = [
    {
        "system_template": "Of {id}",
        "schema": SCHEMA,
        "keep": ["id"],
        "metadata": {"team": "7", "name": " N "},
    },
    {
        "params": {"stop": ["\n", "7"], "user": "12", "seed": SEED},
        "endpoint": "/v1/completions",
        "priority": 3,
    },
    {"kind": "best_of_n", "params": {"n": 2, "reward_model": "judge"}, "completion_window": "2h"},
    {"labels": ["a, b", "c"], "column_names": ["id", "town"], "skip_lines": 1},
    {"questions": QUESTIONS, "id_column": "id"},
    {"model": "embed", "chunk": 4, "overlap": 1, "pool": True},
    {"model": "judge", "response_columns": ["id"], "system": "Be fair."},
    {
        "model": None,
        "template": None,
        "stages": [
            generate(template="{town}"),
            score(prompt="{id}"),
            {"op": "keep", "column": "a", "equals": "7"},
        ],
        "params": {"seed": 5},
    },
]


def test_run_again_repeats_every_option_of_any_kind_of_job(page, site):
    common = {
        "model": "chat",
        "template": "A\r\n{town}",
        "input_file_id": site.upload(TOWNS, "t.csv"),
        "name": "N",
    }

    def options(job):
        stages = [(stage["op"], stage["model"], stage["fields"]) for stage in job["stages"]]
        own = re.compile(
            r"id|status|seed|progress|usage|request_counts|warnings|errors|\w+_at|(output|error)_file_id"
        )
        return {name: value for name, value in job.items() if not own.fullmatch(name)} | {"stages": stages}

    for changes in EARLIER:
        earlier = site.get(f"/v1/jobs/{site.submit(**common | changes)}")
        page.goto(f"#/again/{earlier['id']}")
        assert options(started(page, site)) == options(earlier)


def test_run_again_asks_for_rows_that_are_in_no_file(page, site):
    page.goto(f"#/again/{ended(site, 'Inline', [{'town': 'Brest'}], template='{town}', sample=1)}")
    button(page, "Start job").click()
    expect(page.get_by_role("alert")).to_have_text("Choose a file.")
    choose(page)
    job, trial = site.wait_for_end(started(page, site)["id"]), jobs(site)[-1]
    assert (job["request_counts"]["completed"], job["seed"]) == (30, trial["seed"])


def test_users_text_stays_text_and_fits_a_phone(page, site):
    def assert_plain_and_narrow():
        expect(page.locator("main img, main b")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.set_viewport_size({"width": 360, "height": 740})
    ended(site, MARKUP)
    page.reload()
    expect(listed(page)).to_have_text([MARKUP])
    assert_plain_and_narrow()

    row = {MARKUP: MARKUP + "x" * 500, "__proto__": SEED, "constructor": {"a": 1}}
    new_job(page, "", content=jsonl([row]), name="<b>.jsonl")
    expect(page.locator(".first-rows td")).to_contain_text([MARKUP, str(SEED), '{"a":1}'])
    button(page, f"{{{MARKUP}}}").click()
    expect(card(page, "What the model gets")).to_contain_text(row[MARKUP])
    assert_plain_and_narrow()


def test_a_model_that_is_not_loaded_is_offered_and_its_job_waits(page, site):
    models.register(site.database, "resting", StandIn().info, tokenizer_files())
    ready_job(page)
    expect(field(page, "Model")).to_have_value("chat")
    field(page, "Model").select_option(label="resting (generation, no live worker)")
    assert "resting" in started(page, site)["progress"]["notice"]


def test_a_form_that_is_opened_while_the_models_load_fills(browser, tmp_path):
    """On SQLite, and with no proxy."""
    with running(tmp_path, models=()) as site, visiting(browser, site) as page:
        new_job(page)
        expect(page.locator(".first-rows")).to_contain_text("Town 4")
        button(page, "Start job").click()
        expect(page.get_by_role("alert")).to_have_text("No model is served yet.")
        site.start_stand_in("chat")
        expect(field(page, "Model")).to_have_value("chat")
        assert len(answers(site, started(page, site)["id"])) == 30
