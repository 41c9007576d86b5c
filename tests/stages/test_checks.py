"""What is refused before any work, and the limits on a row."""

import pytest
from support.local_api import jsonl, local_api, refusal
from support.staged import ROWS, embed, generate, ran, score, split

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"op": "rank"}, "unknown operation 'rank'"),
        ({"op": "request"}, "unknown operation"),
        ("best", "needs an `op`"),
        ({"op": "best"}, '"by" is required'),
        ({"op": "best", "by": "id", "size": 2}, '"size" is not a supported field'),
        ({"op": "best", "by": "a"}, "needs a number, but names 'a', the text that stage 1"),
        ({"op": "best", "by": "q"}, "needs a number, but the column 'q' has a text"),
        ({"op": "best", "by": "r"}, "the input has 'id', 'q', and earlier stages add 'a'"),
        ({"op": "keep", "column": "a"}, "give `equals`"),
        ({"op": "keep", "column": "a", "equals": True}, "needs a boolean"),
        ({"op": "keep", "column": "a", "at_least": 1}, "needs a number"),
        ({"op": "pool", "column": "a"}, "no vector"),
        ({"op": "vote", "column": "a", "output": "a"}, "as stage 1 (generate) does"),
        ({"op": "vote", "column": "a", "output": "error"}, "as every export does"),
        ({"op": "extract", "column": "a", "pattern": r"(a)\1"}, "RE2"),
        ({"op": "extract", "column": "a", "pattern": "a)(b"}, "not valid"),
        ({"op": "extract", "column": "a", "pattern": r"\pL{500}"}, "too large"),
        ({"op": "extract", "column": "id", "pattern": "a"}, "needs a text"),
        (score(model="chat"), "this needs one for reward"),
        (score(response="{b}"), "names the column 'b'"),
        (score(response="{a"), "lone brace"),
        (score(prompt="{q.__class__}"), "neither a list nor an object"),
        (score(params={"n": 2}), '"n" is not a supported field'),
        (embed(template="a"), "names no column"),
        (embed(template={"a": None}), "in YAML, put quotes"),
        (embed(template="{a}", params={"dimensions": 9}), "more than the model's 8"),
        (split(tokens=5000), "the 4,096 that the model takes"),
        (split(overlap=4), "must be less"),
        (generate(output="b", continues="q"), "those are 'a'"),
        (generate(output="b", params={"temprature": 1}), "temprature"),
        (generate(output="b", params={"seed": "x"}), "seed"),
        (generate(output="b", schema={"a": 1}), "must be a JSON schema"),
        (generate(200, output="b"), "20,000 records here: the limit is 16,384"),
    ],
)
def test_a_faulty_stage_is_refused_by_its_number(api, second, words):
    before = api.get("/v1/jobs").json()
    message = refusal(api.submit(stages=[generate(100), second], inputs=ROWS))["message"]
    assert "stage 2" in message
    assert words in message
    assert api.get("/v1/jobs").json() == before


def test_an_unknown_model_is_refused_by_its_stage(api):
    error = refusal(api.submit(stages=[generate(), score(model="nobody")], inputs=ROWS), 404)
    assert (error["code"], error["param"]) == ("model_not_found", "stages[1].model")
    assert error["message"].startswith('stage 2 (score): the model "nobody"')


def test_a_schemas_fields_have_their_types(api):
    first = generate(schema=SCHEMA)
    assert api.submit(stages=[first, {"op": "keep", "column": "ok", "equals": True}], inputs=ROWS).is_success
    reply = api.submit(stages=[first, {"op": "best", "by": "ok"}], inputs=ROWS)
    assert "the boolean that stage 1 (generate) adds" in refusal(reply)["message"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": [generate()], "model": "chat"}, "either `model` or `stages`"),
        ({"stages": []}, "at least 1"),
        ({"stages": [generate()] * 33}, "the limit is 32"),
        ({"stages": [generate()], "system": "Hi"}, "give it to a stage"),
        ({"stages": [generate()], "kind": "reward"}, "`kind` does not go"),
        ({"stages": [generate()], "params": {"dimensions": 2}}, "no stage takes `dimensions`"),
        ({"stages": [split()], "shape": "messages"}, "needs the answers of a generate stage"),
        ({"stages": [generate(), score()], "output_column": "a"}, "which a stage adds already"),
        ({"model": "embed", "pool": True}, "need `chunk`"),
        ({"model": "chat", "chunk": 8}, "this needs one for embedding"),
        ({"model": "chat", "kind": "stages"}, "needs `stages`"),
    ],
)
def test_options_that_do_not_fit_are_refused(api, options, words):
    assert words in refusal(api.submit(inputs=ROWS, **options))["message"]


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_file_without_a_column_is_refused_before_a_row_runs(api, dry_run):
    job = ran(
        api, generate(), score(prompt="{title}"), input_file_id=api.upload(jsonl(ROWS)), dry_run=dry_run
    )
    assert (job["status"], job["usage"]["total_tokens"]) == ("failed", 0)
    assert job["errors"]["data"][0]["message"].startswith(
        "stage 2 (score): `prompt` names the column 'title'"
    )


def test_a_row_past_a_limit_fails_alone(settings):
    rows = [{"q": "x" * length} for length in (12, 13, 17)]
    with local_api(settings, max_records=4, max_request_bytes=2000) as api:
        job = ran(api, split(), embed(template="{q}" * 40), inputs=rows)
        found = [(body["error"]["stage"], body["error"]["code"]) for body in api.bodies(job)[1:]]
    assert job["request_counts"]["completed"] == 1
    assert found == [(2, "row_too_large"), (1, "too_many_records")]


def test_records_that_each_repeat_a_long_text_fail_their_row_before_they_are_written_out(api):
    whole = {"op": "extract", "column": "q", "pattern": ".+"}
    [body] = api.bodies(ran(api, whole, split(tokens=100), inputs=[{"q": "x" * 200_000}]))
    assert "stage 2 (split): the row's records have too many bytes" in body["error"]["message"]


def test_half_of_a_surrogate_pair_is_refused_in_a_stage_and_fails_its_row_in_the_input(api):
    for stage in (generate(system="\ud800"), {"op": "keep", "column": "q", "one_of": ["\ud800"]}):
        assert "stage 1" in refusal(api.submit(stages=[stage], inputs=ROWS))["message"]
    last = {"op": "extract", "column": "q", "pattern": "b"}
    bad, good = api.bodies(ran(api, last, split(), inputs=[{"q": "\ud800b"}, {"q": "a\0b"}]))
    assert (bad["error"]["stage"], good["records"][0]["chunk"]) == (2, "a\0b")
