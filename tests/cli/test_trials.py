"""The examples of a trial and of an update, and what is refused before a model loads."""

import csv
import re

import pytest
from support.commands import EXAMPLES, execute, mistake_of, output_of, read_rows, write_rows
from support.models import tiny_model

QUESTIONS = read_rows(EXAMPLES / "questions.jsonl")


def test_the_trial_example(tmp_path):
    result = execute(tmp_path, EXAMPLES / "trial.sh", tiny_model())
    assert output_of(result) == ""
    tried = read_rows(tmp_path / "trial.jsonl")
    assert len(tried) == 3
    for line in tried:
        prompt = QUESTIONS[line["index"]]["prompt"]
        assert f"Row {line['index']}: [user] Answer briefly. {prompt}\n->" in result.stderr
    bodies = [line["response"]["body"] for line in tried]
    cut = sum(body["choices"][0]["finish_reason"] == "length" for body in bodies) / 3
    tokens = [
        2 * sum(body["usage"][name] for body in bodies) for name in ("prompt_tokens", "completion_tokens")
    ]
    assert f"Trial of 3 random rows: {cut:.0%} cut off, 0% failed." in result.stderr
    assert re.search(r"all 6 rows: about {} tokens in and {} out, and [\d.]+ ".format(*tokens), result.stderr)


def test_the_update_example(tmp_path, call):
    def update(rows):
        result = execute(
            tmp_path, EXAMPLES / "update.sh", tiny_model(), write_rows(tmp_path / "in.jsonl", rows)
        )
        output_of(result)
        with (tmp_path / "answers.csv").open(newline="", encoding="utf-8") as file:
            return result.stderr, {line["topic"]: line["output"] for line in csv.DictReader(file)}

    _, before = update(QUESTIONS[2:])
    said, after = update(QUESTIONS)
    assert "2 rows ran, and 4 kept their earlier answers." in said
    assert list(after) == [row["topic"] for row in QUESTIONS] and before.items() < after.items()

    flags = ["--id-column", "topic", "--update", "-o", "answers.csv"]
    mistake = mistake_of(call("run", "in.jsonl", "-m", tiny_model(), "-p", "max_tokens=8", *flags))
    assert "`max_tokens` 24, and now it is 8" in mistake


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("a.jsonl b.csv --id-column id", "line 2 of a.jsonl and line 3 of b.csv both have '7' in 'id'"),
        ("a.jsonl --id-column ID", "--id-column needs an id in every row, but 'ID' is missing"),
        ("a.jsonl --update -o out.csv", "--update needs --id-column"),
        ("a.jsonl --id-column id --update", "--update needs a file or a folder as --output"),
        ("a.jsonl --id-column id --update -o out.csv --sample 1", "cannot go with --sample"),
        ("a.jsonl --id-column id --update -o b.csv", "b.csv: it was not written with --id-column"),
        ("a.jsonl --limit 1 --sample 1", "give --limit or --sample, not both"),
        ("a.jsonl --limit 0", "--limit: "),
    ],
)
def test_a_mistake_is_told_before_the_model_is_looked_for(call, tmp_path, flags, said):
    write_rows(tmp_path / "a.jsonl", [{"id": 1, "prompt": "a"}, {"id": 7, "prompt": "b"}])
    (tmp_path / "b.csv").write_text("id,prompt\n2,c\n7,d\n")
    assert said in mistake_of(call("run", *flags.split(), "-m", "./no-such-model"))
