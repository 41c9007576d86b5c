"""Stages on the command line and in Python, with no service. `test_serve.py` runs the examples."""

import json

import batchyard
import pandas as pd
import pytest
from batchyard.client.options import Options
from pydantic import BaseModel
from support.commands import EXAMPLES, ROOT, mistake_of
from support.models import tiny_model

GENERATE = "- {op: generate, model: nowhere, template: '{prompt}', output: a}\n"


class Verdict(BaseModel):
    good: bool


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GENERATE + "- {op: best, by: a}", "stage 2 (best): `by` needs a number"),
        (GENERATE + "- {op: vote, column: b}", "stage 2 (vote): `column` names the column 'b'"),
        (GENERATE + "- {op: sort}", "stage 2 has the unknown operation"),
        (GENERATE + "- {op: vote, column: a, column: b}", "line 2: `column` is given twice"),
        (GENERATE + "- op: embed\n  model: m\n  template: {a}", "put quotes"),
        (GENERATE + "- {op: score, model: nowhere, prompt: Hi, response: '{a}'}", "a model of its own"),
        (GENERATE.replace("}\n", ", params: {top_p: 2}}"), "stage 1 (generate): params"),
        ("- {op: vote, column: prompt}", "nothing for `run` to load"),
        ("op: vote", "must hold a list"),
        ("- !!python/name:len", "could not determine a constructor"),
        ("- &a [*a, *a]", "more than 1,000,000 values"),
    ],
)
def test_a_mistake_is_told_before_any_model_loads(call, tmp_path, text, words):
    (tmp_path / "stages.yaml").write_text(text)
    result = call("run", EXAMPLES / "questions.jsonl", "--stages", "stages.yaml")
    assert words in mistake_of(result)
    assert "Loading" not in result.stderr


def test_yaml_and_json_say_the_same_and_words_stay_words(tmp_path):
    stages = [
        {"op": "keep", "column": "no", "one_of": ["yes", "12:30", "010", "2026-01-01", 1e-3, True, None]}
    ]
    (tmp_path / "a.json").write_text(json.dumps({"stages": stages}, indent="\t"))
    (tmp_path / "a.yaml").write_text(
        "- {op: keep, column: no, one_of: [yes, 12:30, 010, 2026-01-01, 1e-3, true, ~]}"
    )
    for name in ("a.json", "a.yaml"):
        assert Options.of({"stages": tmp_path / name}).request["stages"] == stages


def test_the_manual_shows_the_example_that_is_run():
    assert (EXAMPLES / "fine_tuning.yaml").read_text() in (ROOT / "docs/stages.md").read_text()


def test_run_loads_two_models_and_gives_a_line_for_each_record_with_its_index(tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHYARD_DATA_DIR", str(tmp_path))
    frame = pd.DataFrame({"q": ["One?", None, "Three?", "Four?"], "a": [1, 2, 3, 4]}, index=[*"wxyz"])
    stages = [
        {"op": "keep", "column": "a", "at_most": 3},
        {
            "op": "generate",
            "model": "chat",
            "template": "{q}",
            "output": "a",
            "params": {"n": 3, "max_tokens": 6},
        },
        {"op": "score", "model": tiny_model("llama", "reward"), "prompt": "{q}", "response": "{a}"},
        {"op": "best", "by": "score", "count": 2},
        {"op": "generate", "model": "chat", "template": "Good?", "continues": "a", "schema": Verdict},
    ]
    with pytest.warns(batchyard.FailedRowsWarning, match=r"stage 2 \(generate\)"):
        out = batchyard.run(frame, stages=stages, models={"chat": tiny_model()}, seed=1, temperature=1)
    assert list(out.columns) == ["q", "input.a", "error", "a", "score", "output", "good"]
    assert list(zip(out.index, out["input.a"], out["error"].isna(), strict=True)) == [
        *[("w", 1, True)] * 2,
        ("x", 2, False),
        *[("y", 3, True)] * 2,
    ]
    assert out.loc["w", "score"].is_monotonic_decreasing
    good = out.drop("x")
    assert list(good["good"]) == [json.loads(text)["good"] for text in good["output"]]
