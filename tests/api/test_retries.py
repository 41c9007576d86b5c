"""Retries with changes, exports that fold them in, and the filters on results and jobs."""

import io
import json

import pyarrow.parquet as pq
from support.local_api import jsonl, refusal

ROWS = [{"a": "0"}, {"b": "1"}, {"c": "2"}, {"a": "3"}, {"d": "4"}, {"b": "5"}]


def retry(api, job, **changes):
    return api.post(f"/v1/jobs/{job['id']}/retry", json=changes)


def retried(api, job, **changes):
    return api.finished(retry(api, job, **changes).raise_for_status().json()["id"])


def lines(api, job, **query):
    return [json.loads(line) for line in api.export(job, **query).splitlines()]


def test_a_merged_export_has_each_row_once_from_the_job_that_answered_it(api):
    first = api.ran(inputs=ROWS, input_column="a")
    second = retried(api, first, template="{b}")
    third = retried(api, second, input_column="c", params={"n": 2})
    retried(api, first, input_column="none")  # a later failure hides no success
    api.ran(inputs=ROWS, input_column="d")  # and another job is no retry
    assert (second["input_column"], third["template"], third["params"]) == (None, None, {"n": 2})

    merged = lines(api, first, merged=True)
    own = {line["id"]: line for job in (first, second, third) for line in lines(api, job)}
    for index, job in {0: first, 1: second, 2: third, 3: first, 5: second}.items():
        assert merged[index] == own[f"{job['id']}_req_{index}"]
    assert (len(merged), "'none'" in merged[4]["response"]["body"]["error"]["message"]) == (6, True)

    table = pq.read_table(io.BytesIO(api.export(first, merged=True, format="parquet", shape="columns")))
    assert [len(answers or ()) for answers in table["output"].to_pylist()] == [1, 1, 2, 1, 0, 1]
    asked = [line["messages"][0]["content"] for line in lines(api, first, merged=True, shape="messages")]
    assert asked == ["0", "1", "2", "2", "3", "5"]


def test_a_merged_export_has_the_rows_that_a_cancelled_job_never_read(api):
    job = api.submit(input_file_id=api.upload(jsonl([{"prompt": "Q", "id": 1}] * 3))).json()
    api.post(f"/v1/jobs/{job['id']}/cancel")
    api.planned(job["id"])
    again = retried(api, job)
    assert lines(api, job, merged=True, shape="columns") == lines(api, again, shape="columns")
    assert [line["id"] for line in lines(api, again, shape="columns")] == [1, 1, 1]
    [part] = api.get(f"/v1/jobs/{job['id']}/parts?merged=true").json()["data"]
    assert (part["start"], part["stop"]) == (0, 3)


def test_changed_params_go_over_the_jobs_and_keep_its_seeds(api):
    params = {"seed": 5, "max_tokens": 2, "temperature": 0.5, "top_p": 0.5}
    job = api.ran(inputs=ROWS[:2], input_column="a", params=params)
    again = retried(api, job, input_column="b", params={"max_completion_tokens": 6, "top_p": None})
    assert again["params"] == {"seed": 5, "temperature": 0.5, "max_completion_tokens": 6}
    twin = api.ran(inputs=ROWS[:2], input_column="b", params=again["params"])
    assert api.bodies(again)[0]["choices"] == api.bodies(twin)[1]["choices"]


def test_a_change_that_cannot_run_is_refused(api):
    job = api.ran(inputs=ROWS, input_column="a", kind="best_of_n", params={"n": 2, "reward_model": "judge"})
    for changes, word in [
        ({"params": {"max_tokns": 5}}, "max_tokns"),
        ({"params": {"reward_model": "embed"}}, "embed"),
        ({"params": {"n": None}}, "`n`"),
        ({"template": "{b"}, "brace"),
        ({"template": "{b}", "input_column": "b"}, "not both"),
        ({"model": "judge"}, "model"),
    ]:
        assert word in refusal(retry(api, job, **changes))["message"]
    assert len(api.get("/v1/jobs").json()["data"]) == 1


def test_results_are_filtered_by_status_and_index_across_pages(api):
    job = api.ran(inputs=ROWS, input_column="a")

    def indices(**query):
        found, more = [], True
        while more:
            page = api.get(f"/v1/jobs/{job['id']}/results", params=query | {"limit": 2}).json()
            assert page["data"] or not found
            found += [result["index"] for result in page["data"]]
            query["after"], more = page["last_id"], page["has_more"]
        return found

    assert sorted(indices(status="failed")) == [1, 2, 4, 5]
    assert indices(status="failed", order="desc") == indices(status="failed")[::-1]
    assert sorted(indices(status="succeeded")) == [0, 3]
    assert [indices(index=3), indices(index=3, status="failed"), indices(index=6)] == [[3], [], []]


def test_jobs_are_found_by_any_text_as_it_was_typed(api):
    names = ["100% sure", "100 sure", "a_b", "axb", "Études", 'say "hi"', "back\\slash", "nul\0"]
    ids = {name: api.submit(name=name).json()["id"] for name in names}
    done = api.ran(model="embed", name="vectors")

    def found(**query):
        return [job["metadata"]["name"] for job in api.get("/v1/jobs", params=query).json()["data"]]

    searches = {
        "%": names[0],
        "A_B": "a_b",
        "éTUDES": "Études",
        '"': names[5],
        "\\": names[6],
        "\0": names[7],
    }
    for text, name in (searches | {ids["axb"]: "axb"}).items():
        assert found(search=text) == [name]
    assert found(search="name") == found(model="emb") == []
    assert found(search="sure", limit=1) + found(search="sure", after=ids["100 sure"]) == names[1::-1]
    assert found(model="embed", status=done["status"]) == ["vectors"]
    assert found(model="embed", status="cancelled") == []
    assert refusal(api.get("/v1/jobs?status=done"))["param"] == "status"


def test_the_list_narrows_to_jobs_with_any_failure(api):
    api.ran()
    with_bad_row = api.ran(inputs=[{"prompt": "Hello"}, {"nothing": 1}])
    refused = api.ran(input_file_id=api.upload(b""))
    found = api.get("/v1/jobs", params={"has_failures": True}).json()["data"]
    assert [job["id"] for job in found] == [refused["id"], with_bad_row["id"]]
