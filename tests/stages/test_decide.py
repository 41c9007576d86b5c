"""`decide`, on the stand-in, against a plain job of decisions."""

from dataclasses import replace

import pytest
from batchyard.store import models
from support.local_api import jsonl, refusal
from support.staged import ROWS, SEED, generate, lines, ran, records
from support.stand_in import StandIn, tokenizer_files

QUESTIONS = {
    "tone": {"type": "choice", "criteria": {"rude": None, "calm": "Polite"}},
    "level": {"type": "score", "instructions": "How hard?", "criteria": ["Low", "High"]},
}
COLUMNS = ["tone", "tone_p_rude", "tone_p_calm", "level", "level_p_0", "level_p_1"]


def decide(**fields):
    return {"op": "decide", "model": "chat", "state": "{q}", "questions": QUESTIONS} | fields


def test_each_record_gets_the_answers_of_a_plain_job_and_later_stages_read_them(api):
    stages = [generate(3), decide(state="{q}\n{a}")]
    found = lines(api, ran(api, *stages, params={"seed": 5, "max_tokens": 4}))
    plain = lines(
        api, api.ran(inputs=[{"text": f"{row['q']}\n{row['a']}"} for row in found], questions=QUESTIONS)
    )
    assert (len(found), list(found[0])[-6:]) == (9, COLUMNS)
    assert [[row[name] for name in COLUMNS] for row in found] == [
        [row[name] for name in COLUMNS] for row in plain
    ]
    later = [{"op": "keep", "column": "tone", "equals": "calm"}, {"op": "best", "by": "level", "count": 3}]
    kept = lines(api, ran(api, *stages, *later, params={"seed": 5, "max_tokens": 4}))
    calm = [row for row in found if row["tone"] == "calm"]
    assert 0 < len(calm) < 9
    assert kept == sorted(calm, key=lambda row: (row["index"], -row["level"]))


def test_as_the_only_stage_it_takes_the_jobs_truncate_and_output_column(api):
    long = [{"q": "word " * 1000}]
    assert "stage 1 (decide)" in lines(api, ran(api, decide(), inputs=long))[0]["error"]
    [[record]] = records(api, decide(), inputs=long, params={"truncate": "left"})
    assert record["tone_truncated_tokens"] > 900
    assert list(lines(api, ran(api, decide(), output_column="depth"))[0])[-3] == "depth"


@pytest.mark.parametrize(
    ("stages", "said"),
    [
        ([decide(model="judge")], "stage 1 (decide): judge is a model for reward"),
        ([decide(model="raw")], 'stage 1 (decide): "raw" has no chat template'),
        ([decide(state="{lost}")], "stage 1 (decide): `state` names the column 'lost'"),
        ([decide(questions={"q": {"type": "rank"}})], 'stage 1 (decide): "questions.q"'),
        ([decide(params={"n": 2})], "stage 1 (decide): params"),
        ([decide(params={"state": "x"})], "stage 1 (decide): `params.state`"),
        ([generate(output="tone"), decide()], "stage 2 (decide): it adds the column 'tone'"),
        ([decide(), {"op": "best", "by": "tone"}], "stage 2 (best): `by` needs a number"),
    ],
)
def test_a_mistake_is_refused_with_the_stages_number(api, stages, said):
    models.register(api.database, "raw", replace(StandIn().info, template_hash=None), tokenizer_files())
    assert said in refusal(api.submit(stages=stages, inputs=ROWS))["message"]


def test_an_update_is_refused_if_only_the_options_order_has_changed(api):
    request = {"input_file_id": api.upload(jsonl(ROWS)), "id_column": "id"}
    memo = api.upload(api.get(f"/v1/jobs/{ran(api, decide(), **request)['id']}/memo").content, "memo")
    assert ran(api, decide(), memo_file_id=memo, **request)["reused"] == len(ROWS)
    turned = QUESTIONS | {"tone": {"type": "choice", "criteria": {"calm": "Polite", "rude": None}}}
    reply = api.submit(stages=[decide(questions=turned)], memo_file_id=memo, params=SEED, **request)
    assert refusal(reply)["code"] == "memo_differs" and "`stages`" in refusal(reply)["message"]
