"""What the dashboard reads of a job, against the job's exports."""

import csv
import io
import json
import random
from collections import Counter

import pytest
from batchyard.api.reader import glance
from batchyard.engine.requests import Choice
from batchyard.rows.images import ATTACHED
from batchyard.store import keys, label_counts, models
from support.image_files import model_of
from support.local_api import envelope, jsonl, local_api, refusal
from support.staged import generate, ran, score
from support.stand_in import EOS, StandInEngine

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


@pytest.fixture
def lite(embedded):
    with local_api(embedded) as api:
        yield api


def read(api, job, path, **query):
    return api.get(f"/v1/dashboard/jobs/{job['id']}/{path}", params=query).raise_for_status().json()


def indices(page):
    return [row["index"] for row in page["rows"]]


def paged(api, job, **query):
    """Every index that Next leads to from the first page. Previous from the last must give the same."""
    pages = [read(api, job, "rows", limit=7, **query)]
    while pages[-1]["later"]:
        pages.append(read(api, job, "rows", limit=7, start=indices(pages[-1])[-1] + 1, **query))
    forward = [index for page in pages for index in indices(page)]
    assert [page["earlier"] for page in pages] == [False, *[True] * (len(pages) - 1)]
    page = read(api, job, "rows", limit=7, start=2**31 - 1, back=True, **query)
    seen = indices(page)
    assert not page["later"]
    while page["earlier"]:
        page = read(api, job, "rows", limit=7, start=indices(page)[0] - 1, back=True, **query)
        assert page["later"]
        seen += indices(page)
    assert sorted({*seen}) == forward
    return forward


def texts(blocks):
    return [(block["label"], block["text"] or block["picture"]) for block in blocks]


def test_each_filter_pages_through_exactly_its_rows_of_several_files(api):
    draw = random.Random(0)
    forms = [{"prompt": "Hi"}, envelope("c", max_tokens=2), {"other": 1}, envelope("d", temperature="hot")]
    rows = draw.choices(forms, [4, 2, 2, 1], k=90)
    files = [
        api.upload(jsonl(part), f"{at}.jsonl") for at, part in enumerate([rows[:31], rows[31:33], rows[33:]])
    ]
    job = api.ran(input_file_ids=files)

    def where(*kinds):
        return [index for index, row in enumerate(rows) if forms.index(row) in kinds]

    assert paged(api, job) == where(0, 1, 2, 3)
    assert paged(api, job, show="succeeded") == where(0, 1)
    assert paged(api, job, show="cut") == where(1)
    assert paged(api, job, show="failed") == where(2, 3)
    causes = api.get(f"/v1/jobs/{job['id']}/errors").json()
    assert [paged(api, job, like=cause["index"]) for cause in causes["data"]] == [where(2), where(3)]
    assert paged(api, job, like=where(0)[0]) == []
    assert read(api, job, "glance")["cut"] == len(where(1)) == job["warnings"][0]["count"]
    assert [(row["file"], row["line"]) for row in read(api, job, "rows", start=32, limit=2)["rows"]] == [
        ("1.jsonl", 2),
        ("2.jsonl", 1),
    ]
    assert indices(read(api, job, "rows", start=1000, limit=2)) == [88, 89]


def test_rows_that_never_ran_are_listed_once_the_job_is_cancelled(api):
    files = [api.upload(jsonl([{"prompt": f"Row {at}"}] * 80), f"{at}.jsonl") for at in range(2)]
    job = api.planned(api.submit(input_file_ids=files).json()["id"])
    api.work("chat", room=1)
    finished = [json.loads(line)["index"] for line in api.export(job).splitlines()]
    left = min({*range(160)} - {*finished})
    assert paged(api, job) == finished != []
    assert read(api, job, f"rows/{left}")["state"] == "waiting"

    api.post(f"/v1/jobs/{job['id']}/cancel").raise_for_status()
    assert paged(api, job) == [*range(160)]
    assert paged(api, job, show="succeeded") == finished
    assert read(api, job, "rows", start=left)["rows"][0]["state"] == "not_run"


def test_a_line_leads_to_the_row_that_it_is_part_of_also_in_a_retry(api):
    table = b'text,note\n\nfirst,\n"second\nand more",x\nthird,\n,y\nfifth,\n'
    job = api.ran(input_file_id=api.upload(table, "rows.csv"), input_column="text")
    assert [row["line"] for row in read(api, job, "rows")["rows"]] == [3, 4, 6, 7, 8]
    assert [read(api, job, f"lines/{line}")["index"] for line in range(3, 10)] == [0, 1, 1, 2, 3, 4, 4]
    refusal(api.get(f"/v1/dashboard/jobs/{job['id']}/lines/1"), 404)

    job = api.ran(inputs=[{"prompt": "Hi"}, {}, {"prompt": "Hi"}, {"prompt": "Hi"}, {}])
    retry = api.finished(api.post(f"/v1/jobs/{job['id']}/retry").json()["id"])
    assert [read(api, retry, f"lines/{line}")["index"] for line in (2, 4, 5)] == [1, 1, 4]


def test_causes_past_twenty_are_counted(api):
    rows = [envelope("a", **{f"field_{letter}": 1}) for letter in "aabcdefghijklmnopqrstuvwxyz"]
    causes = api.get(f"/v1/jobs/{api.ran(inputs=rows)['id']}/errors").json()
    assert ([cause["count"] for cause in causes["data"]], causes["other_causes"]) == ([2, *[1] * 19], 6)


def test_a_family_counts_each_mended_row_once_and_a_failed_row_names_its_retry(api):
    job = api.ran(inputs=[{"prompt": "a"}, {"q": "b"}, {"q": "c", "r": "c"}, {"r": "d"}, {}])

    def retry(of, column):
        return api.finished(
            api.post(f"/v1/jobs/{of['id']}/retry", json={"input_column": column}).json()["id"]
        )

    assert read(api, job, "family") == {"jobs": [], "mended": 0}
    by_q, by_r = retry(job, "q"), retry(job, "r")
    last = retry(by_q, "nothing")
    family = read(api, last, "family")
    assert [each["id"] for each in family["jobs"]] == [job["id"], by_q["id"], by_r["id"], last["id"]]
    merged = [json.loads(line) for line in api.export(job, merged=True, shape="columns").splitlines()]
    assert family["mended"] + 1 == sum(line["error"] is None for line in merged) == 4
    assert [row["mended_by"] for row in read(api, job, "rows")["rows"]] == [
        None,
        by_q["id"],
        *[by_r["id"]] * 2,
        None,
    ]
    api.delete(f"/v1/jobs/{job['id']}").raise_for_status()
    assert [each["id"] for each in read(api, last, "family")["jobs"]] == [by_q["id"], last["id"]]


def test_a_page_is_small_and_a_whole_row_is_whole(lite):
    row = {"7": 12345678901234567890, "2": None, "prompt": "Hi", "essay": "é" * 10**6, "odd": "\ud800\0"}
    row |= {"photo": {"bytes": PNG, "path": "a.png"}, "link": "http://127.0.0.1:9/a.png"}
    row |= {f"column {at}": at for at in range(50)}
    job = lite.ran(inputs=[row], system="Be brief.", input_column="prompt", output_column="reply")
    page, whole = read(lite, job, "rows"), read(lite, job, "rows/0")
    answer = json.loads(lite.export(job))["reply"]
    assert (page["columns"], page["more_columns"], page["outputs"]) == ([*row][:30], True, ["reply"])
    shown = ["12345678901234567890", None, "Hi", "é" * 300 + "…", "\ud800\0", "[picture]", row["link"]]
    assert page["rows"][0]["cells"][:7] == shown
    assert page["rows"][0]["answers"][0]["cells"] == [answer]

    assert texts(whole["prompt"]) == [("system", "Be brief."), ("user", "Hi")]
    assert texts(whole["answers"][0]["blocks"]) == [("reply", answer), ("finish_reason", "stop")]
    columns = {column["name"]: column["blocks"][0] for column in whole["columns"]}
    assert ([*columns], columns["essay"]["text"]) == ([*row], row["essay"])
    assert (columns["photo"]["picture"], columns["link"]["picture"]) == (f"data:image/png;base64,{PNG}", None)


@pytest.fixture
def echoing(monkeypatch):
    """The model answers with its prompt."""
    monkeypatch.setattr(
        StandInEngine, "_choice", lambda _, prompt, *__: Choice((*prompt.strip(), EOS), "stop")
    )


@pytest.mark.parametrize("endpoint", ["/v1/chat/completions", "/v1/responses"])
def test_a_whole_row_has_the_reasoning_that_the_table_leaves_out(lite, echoing, endpoint):
    job = lite.ran(inputs=[{"prompt": "<think>Hm.</think>Yes."}], endpoint=endpoint)
    [answer] = read(lite, job, "rows/0")["answers"]
    assert texts(answer["blocks"])[:2] == [("reasoning", "Hm."), ("output", "Yes.")]
    assert read(lite, job, "rows")["outputs"] == ["output"]


def test_a_schemas_fields_are_columns_and_those_of_few_values_are_counted(lite, echoing):
    fields = {"mood": {"enum": ["glad", "sad"]}, "sure": {"type": "boolean"}, "score": {"type": "integer"}}
    fields["reasoning"] = {"type": "string"}
    answers = [
        {"reasoning": f"No. {at}", "mood": "sad" if at % 3 else "glad", "sure": at < 2, "score": at}
        for at in range(9)
    ]
    rows = [{"prompt": json.dumps(answer)} for answer in answers]
    job = lite.ran(inputs=rows, schema={"type": "object", "properties": fields})
    assert read(lite, job, "rows")["rows"][3]["answers"][0]["cells"][1:] == ["glad", "false", "3", "No. 3"]
    seen = read(lite, job, "glance")
    counts = {each["name"]: dict(each["counts"]) for each in seen["labels"]}
    assert counts == {"mood": {"sad": 6, "glad": 3}, "sure": {"false": 7, "true": 2}}
    assert (seen["numbers"][0]["name"], sorted(seen["numbers"][0]["values"])) == ("score", [*range(9)])


@pytest.mark.parametrize(
    "options",
    [
        {"model": "eyes"},
        {"model": "eyes", "endpoint": "/v1/responses"},
        {"model": "eyes", "labels": ["a", "b"]},
        {"stages": [generate(model="eyes", template="{image} {text}")]},
    ],
)
def test_a_picture_that_the_client_read_from_a_path_is_in_the_prompt_once(lite, options):
    models.register(lite.database, "eyes", *model_of("idefics3"))
    url = f"data:image/png;base64,{PNG}"
    rows = [{"text": "What is it?", "image": "a.png", ATTACHED + "image": url}]
    job = lite.submit(inputs=rows, image_column="image", **options).raise_for_status().json()
    whole = read(lite, job, "rows/0")
    assert [block["picture"] for block in whole["prompt"] if block["picture"]] == [url]
    assert PNG not in json.dumps([whole["settings"], whole["columns"], read(lite, job, "rows")])


def test_an_envelope_shows_its_prompt_and_a_broken_line_shows_itself(lite):
    job = lite.ran(input_file_id=lite.upload(jsonl([envelope("a", "Why?")]) + b'{"prompt": "caf\xe9\n'))
    page = read(lite, job, "rows")
    assert (page["columns"], page["rows"][0]["cells"]) == (["custom_id", "messages"], ["a", "user: Why?"])
    broken = read(lite, job, "rows/1")
    assert (broken["unread"].strip(), broken["error"]["code"]) == ('{"prompt": "caf\ufffd', "invalid_json")


@pytest.mark.parametrize(
    ("options", "row", "outputs", "answers"),
    [
        ({"endpoint": "/v1/completions", "params": {"n": 6}}, {"prompt": "Hi"}, ["output"], 6),
        ({"endpoint": "/v1/responses"}, {"input": "Hi"}, ["output"], 1),
        ({"labels": ["a", "b"]}, {"text": "Hi"}, ["label", "p_a", "p_b"], 1),
        ({"model": "embed"}, {"text": ["Hi", "Ho"]}, ["embedding"], 2),
        (
            {"model": "embed", "chunk": 4},
            {"text": "Hello you"},
            ["chunk", "chunk_start", "chunk_end", "embedding"],
            3,
        ),
        ({"model": "judge"}, {"text": "Hi"}, ["score"], 1),
        ({"model": "judge", "endpoint": "/v1/score"}, {"query": "Hi", "documents": ["a", "b"]}, ["score"], 2),
        (
            {"model": "judge", "endpoint": "/v1/rerank", "params": {"top_n": 1}},
            {"query": "Hi", "documents": ["a", "b"]},
            ["choice", "score"],
            1,
        ),
        (
            {"kind": "best_of_n", "params": {"n": 3, "reward_model": "judge"}},
            {"prompt": "Hi"},
            ["output", "score"],
            3,
        ),
    ],
)
def test_every_kind_of_job_can_be_read_under_its_exports_names(lite, options, row, outputs, answers):
    job = lite.ran(inputs=[row, {}], **options)
    page, whole = read(lite, job, "rows"), read(lite, job, "rows/0")
    lines = [*csv.DictReader(io.StringIO(lite.export(job, format="csv").decode()))]
    assert (page["outputs"], len(whole["answers"]), len(lines)) == (outputs, answers, answers + 1)
    for answer, line in zip(whole["answers"], lines, strict=False):
        assert {name: line[name] for name in outputs}.items() <= dict(texts(answer["blocks"])).items()
    assert (
        page["rows"][1]["error"]["message"]
        == read(lite, job, "rows/1")["error"]["message"]
        == lines[-1]["error"]
    )
    assert read(lite, job, "glance")["numbers"]


def test_a_record_of_stages_has_its_own_prompts_and_a_cut_in_an_early_stage_is_kept(lite):
    again = generate(1, template="Shorten {a}", output="b")
    job = ran(lite, generate(params={"n": 2, "max_tokens": 3}), score(), again, inputs=[{"q": "Why?"}])
    whole, records = read(lite, job, "rows/0"), lite.bodies(job)[0]["records"]
    asked = [[texts(prompt["blocks"]) for prompt in answer["prompts"]] for answer in whole["answers"]]
    assert asked == [[[("user", "Why?")], [("user", f"Shorten {record['a']}")]] for record in records]
    assert whole["cut"] == "answer"


def test_an_input_that_was_truncated_is_among_the_cut_rows(lite):
    job = lite.ran(model="embed", inputs=[{"text": "Hi"}, {"text": "x" * 5000}], params={"truncate": "right"})
    assert [(row["index"], row["cut"]) for row in read(lite, job, "rows", show="cut")["rows"]] == [
        (1, "input")
    ]


def test_a_cut_answer_that_a_memo_gave_is_among_the_cut_rows(lite):
    rows = lite.upload(jsonl([envelope("a"), envelope("b", max_tokens=2)]))
    options = {"input_file_id": rows, "id_column": "custom_id", "params": {"seed": 1}}
    memo = lite.get(f"/v1/jobs/{lite.ran(**options)['id']}/memo").content
    job = lite.ran(**options, memo_file_id=lite.upload(memo, "memo.jsonl.gz"))
    assert (job["reused"], indices(read(lite, job, "rows", show="cut"))) == (2, [1])


def test_labels_and_pairs_are_counted_over_every_row_and_numbers_are_sampled(api, monkeypatch):
    monkeypatch.setattr(glance, "SAMPLE_ROWS", 10)
    job = api.ran(inputs=[{"text": f"Text {at}"} for at in range(100)], labels=["a", "b", "c"])
    labels = Counter(json.loads(line)["label"] for line in api.export(job, shape="columns").splitlines())
    [spread] = read(api, job, "glance")["labels"]
    assert (spread["name"], dict(spread["counts"]), spread["rows"]) == ("label", labels, 100)

    pairs = [
        {"prompt": f"Q{at}", "Rejected": f"No {at % 7}", "Chosen": f"{'No' * (at < 3)} {at}"}
        for at in range(60)
    ]
    job = api.ran(model="judge", inputs=pairs)
    lines = [json.loads(line) for line in api.export(job, shape="columns").splitlines()]
    signs = [
        (line["chosen_score"] > line["rejected_score"]) - (line["chosen_score"] < line["rejected_score"])
        for line in lines
    ]
    seen = read(api, job, "glance")
    assert dict(seen["pairs"]["counts"]) == {"first": signs.count(1), "second": signs.count(-1), "tie": 3}
    assert (seen["pairs"]["sides"], seen["sampled"], len(seen["numbers"][0]["values"])) == (
        ["Chosen", "Rejected"],
        10,
        20,
    )
    marks = [
        [(each["title"], each["won"]) for each in row["answers"]] for row in read(api, job, "rows")["rows"]
    ]
    assert marks == [[("Chosen", sign > 0), ("Rejected", sign < 0)] for sign in signs[:25]]


def test_free_text_is_not_taken_for_labels_and_its_counts_stay_small(lite):
    job = lite.ran(inputs=[{"prompt": f"Text {at}"} for at in range(100)])
    assert read(lite, job, "glance")["labels"] == []
    many = ((f"column {at % 100}", str(at)) for at in range(10_000))
    assert label_counts.with_labels({}, many) == {f"column {at}": None for at in range(64)}


def test_only_the_owner_reads_a_job_and_a_bad_query_is_refused(api):
    job, paths = api.ran(), ["rows", "rows/0", "lines/1", "glance", "family"]
    base = f"/v1/dashboard/jobs/{job['id']}"
    for path in ["rows?start=-1", f"rows?like={2**31}", "rows?limit=101", "rows?show=odd", f"rows/{2**31}"]:
        refusal(api.get(f"{base}/{path}"))
    refusal(api.get(f"{base}/rows/{2**31 - 1}"), 404)
    stranger = {"Authorization": f"Bearer {keys.create(api.database, 'stranger')}"}
    for path in paths:
        refusal(api.get(f"{base}/{path}"), 401)
        refusal(api.get(f"{base}/{path}", headers=stranger), 404)


def test_csv_is_guarded_for_spreadsheets_and_exact_for_programs(lite):
    row = {
        "prompt": "Zürich",
        "=phone": "+44 20 7946 0000",
        "sum": "=1+1",
        "low": "-3.5",
        "own": "'kept",
        "tab": "\tx",
    }
    job = lite.ran(inputs=[row])

    def cells(**query):
        data = lite.export(job, format="csv", **query)
        [line] = csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))
        return data.startswith(b"\xef\xbb\xbf"), dict([*line.items()][: len(row)])

    guarded = {"prompt": "Zürich", "'=phone": "'+44 20 7946 0000", "sum": "'=1+1", "low": "-3.5"}
    guarded |= {"own": "'kept", "tab": "'\tx"}
    assert cells() == (False, guarded)
    assert cells(csv_for="spreadsheets") == (True, guarded)
    assert cells(csv_for="programs") == (False, row)
    reply = lite.get(f"/v1/jobs/{job['id']}/export", params={"format": "parquet", "csv_for": "programs"})
    assert refusal(reply)["param"] == "csv_for"
