"""Each operation, against plain jobs and plain Python."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from batchyard.stages.extract import LastMatch
from batchyard.stages.split import chunks
from batchyard.store import models
from batchyard.translation.tokenizer import Tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from support.staged import ROWS, SEED, counts, embed, generate, lines, ran, records, score, split
from support.stand_in import StandIn, StandInEngine, hub_tokenizer_files, tokenizer_files

quick = settings(derandomize=True, deadline=None, database=None, max_examples=300)
DIGIT = {"op": "extract", "column": "a", "pattern": "([0-3])[a-c]", "output": "d"}  # null for most answers


def user(text):
    return {"role": "user", "content": text}


def test_generate_and_score_give_what_plain_jobs_give(api):
    sampled = api.bodies(api.ran(inputs=ROWS, template="{q}", system="Hi", params=SEED | {"n": 4}))
    answers = [[choice["message"]["content"] for choice in body["choices"]] for body in sampled]
    pairs = [{"prompt": row["q"], "responses": each} for row, each in zip(ROWS, answers, strict=True)]
    scored = api.bodies(api.ran(model="judge", inputs=pairs))
    assert records(api, generate(system="Hi"), score()) == [
        [row | {"a": text, "r": item["score"]} for text, item in zip(texts, body["data"], strict=True)]
        for row, texts, body in zip(ROWS, answers, scored, strict=True)
    ]


def test_best_of_n_ranks_as_the_stages_do(api):
    params = SEED | {"n": 4, "reward_model": "judge"}
    bodies = api.bodies(api.ran(kind="best_of_n", inputs=ROWS, template="{q}", params=params))
    ranked = records(api, generate(), score(), {"op": "best", "by": "r", "count": 4})
    assert [[(each["message"]["content"], each["score"]) for each in body["choices"]] for body in bodies] == [
        [(record["a"], record["r"]) for record in row] for row in ranked
    ]


def test_copies_of_a_prompt_get_different_answers_and_a_stages_seed_repeats_them(api):
    stages = generate(params={"n": 3, "seed": 9}), generate(2, output="b")
    first, second = (records(api, *stages, params={}) for _ in range(2))
    assert first == second
    assert len({record["b"] for row in first for record in row}) == 3 * 3 * 2


def test_a_second_turn_is_asked_with_the_whole_conversation(api):
    first = generate(
        2, template="{q[0]}", system_template="You are {id}.", output="q"
    )  # it hides the input's
    second = generate(1, template="{input.q[1]}", continues="q", output="b")
    job = ran(api, first, second, inputs=[{"id": 7, "q": ["One", "Two"]}])
    made, talks = lines(api, job), [line["messages"] for line in lines(api, job, shape="messages")]
    assert made[0]["input.q"] == ["One", "Two"]
    assert [[turn["content"] for turn in talk] for talk in talks] == [
        ["You are 7.", "One", line["q"], "Two", line["b"]] for line in made
    ]
    assert job["stages"][1]["usage"]["input_tokens"] == 2 * len("You are 7.\nOne\n12345678\nTwo\n")
    assert [line["messages"] for line in lines(api, job, shape="messages", output_column="q")] == [
        talk[:3] for talk in talks
    ]


def test_a_column_of_messages_is_a_conversation(api):
    turns = [user("Hi") | {"name": "Ann"}, {"role": "assistant", "content": "Yes?"}, user("Bye")]
    job = ran(api, generate(1), inputs=[{"q": turns}])
    [plain] = api.bodies(api.ran(inputs=[{"messages": turns}], params=SEED))
    answer = {"role": "assistant", "content": plain["choices"][0]["message"]["content"]}
    assert lines(api, job, shape="messages") == [{"messages": [*turns, answer]}]
    assert b"Ann" in api.export(job, shape="messages", format="csv")


def test_answers_that_were_cut_off_can_be_dropped_and_warn_once_for_a_row(api):
    cut = {"params": {"max_tokens": 2}}
    keep = {"op": "keep", "column": "b_finish_reason", "equals": "stop"}
    job = ran(api, generate(**cut), generate(output="b", **cut), keep)
    assert counts(job)[2] == (3, 0, 3, 0)
    assert [(each["code"], each["count"], each["message"][:19]) for each in job["warnings"]] == [
        ("answer_cut", 3, "stage 1 (generate):")
    ]


def test_best_and_keep_choose_as_python_does(api):
    every = records(api, generate(8), score())
    best = [sorted(row, key=lambda record: -record["r"])[:3] for row in every]
    limits = {"op": "keep", "column": "r", "at_least": 0.6, "at_most": 0.9}
    kept = [[record for record in row if 0.6 <= record["r"] <= 0.9] for row in best]
    job = ran(api, generate(8), score(), {"op": "best", "by": "r", "count": 3}, limits)
    assert [body["records"] for body in api.bodies(job)] == kept
    assert 0 < (left := sum(map(len, kept))) < 9
    assert counts(job) == [(3, 24, 0, 0), (24, 24, 0, 0), (24, 9, 15, 0), (9, left, 9 - left, 0)]


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ({"equals": 1}, [1, 1.0, "1"]),
        ({"equals": "1"}, ["1"]),
        ({"equals": True}, [True, "true"]),
        ({"equals": 0}, [0]),
        ({"equals": False}, [False]),
        ({"one_of": ["x", None]}, ["x", "", None]),
        ({"is_null": True}, ["", None]),
        ({"is_null": False, "one_of": [0, None]}, [0]),
    ],
)
def test_keep_tells_types_apart_but_reads_what_a_text_spells(api, condition, kept):
    rows = [{"m": {"x": x}} for x in (1, 1.0, "1", True, "true", 0, False, "x", "", None, [1])]
    found = records(api, {"op": "keep", "column": "m.x", **condition}, inputs=rows)
    assert repr([record["m"]["x"] for row in found for record in row]) == repr(kept)


def test_a_vote_keeps_the_first_of_the_commonest_and_nulls_do_not_win(api):
    rows = [{"q": str(number)} for number in range(30)]
    every = records(api, generate(6), DIGIT, inputs=rows)
    voted = records(api, generate(6), DIGIT, {"op": "vote", "column": "d", "output": "s"}, inputs=rows)
    for row, [winner] in zip(every, voted, strict=True):
        digits = [record["d"] for record in row]
        tally = [0 if digit is None else digits.count(digit) for digit in digits]
        assert winner == row[tally.index(max(tally))] | {"s": max(tally) / 6}
    assert {0, 1 / 6, 2 / 6} <= {winner["s"] for [winner] in voted}


def test_a_match_is_ranked_as_a_number_with_nulls_last(api):
    number = {"op": "extract", "column": "chunk", "pattern": r"-?\d+", "output": "n"}
    best = {"op": "best", "by": "n", "count": 9}
    [row] = records(api, split(), number, best, inputs=[{"q": "none  -3   9  10"}])
    assert [record["n"] for record in row] == ["10", "9", "-3", None]


@quick
@given(
    st.sampled_from(
        [r"\d+", r"a(\d)?", "a*b|a", r"(?i)(A)|b", r"(?m)^é.", r"\ba(b*?)", r"(a|ab)(1|b1)$", "1.+?a"]
    ),
    st.text("ab12 é\n", max_size=30).map(lambda text: text + " "),
)
def test_the_last_match_is_the_one_that_python_finds(pattern, text):
    *_, last = None, *re.finditer(pattern, text, re.ASCII)
    assert LastMatch(pattern).in_text(text) == (last and last[min(last.re.groups, 1)])


@pytest.mark.timeout(60)
@pytest.mark.parametrize(("pattern", "found"), [("(a+)+b", None), ("a*b|a", "a"), ("(a|aa)*c", None)])
def test_patterns_that_backtrack_or_rescan_end_on_a_long_text(pattern, found):
    assert LastMatch(pattern).in_text("a" * 500_000) == found


@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"],
)
def test_chunks_cover_the_text_and_fit_when_they_are_tokenized_alone(name):
    tokenizer = Tokenizer(hub_tokenizer_files(name))
    words = st.sampled_from(
        ["the ", "antidisestablishment", " ", "\n\n", "12.5%", "東京", "🙂", "é", " " * 300]
    )

    @settings(quick, max_examples=60)
    @given(st.lists(words, max_size=80).map("".join), st.integers(5, 40), st.integers(0, 4))
    def check(text, tokens, overlap):
        found = list(chunks(text, tokenizer.spans, tokens, overlap))
        assert (found[0][0], found[-1][1]) == (0, len(text))
        assert max(map(len, tokenizer.ids([text[start:end] for start, end in found]))) <= tokens
        assert all(a < c <= b and (overlap or b == c) for (a, b), (c, _) in pairwise(found))

    check()
    text = "one two three four five six seven eight nine men"
    assert [text[start:end].split() for start, end in chunks(text, tokenizer.spans, 4, 1)] == [
        text.split()[start : start + 4] for start in (0, 3, 6)
    ]


@pytest.mark.parametrize("scale", ["raw", "unit"])
def test_pool_is_the_mean_of_the_vectors_of_a_plain_job(api, monkeypatch, scale):
    real = StandInEngine.answer

    def answer(engine, request, prompt):
        pooled = real(engine, request, prompt)
        pooled.values[0] = 1
        pooled.values[:] /= np.linalg.norm(pooled.values) if scale == "unit" else 1
        return pooled

    monkeypatch.setattr(StandInEngine, "answer", answer)
    rows = [{"text": "0123456789", "id": 1}]
    pieces = api.bodies(api.ran(model="embed", inputs=[{"text": text} for text in ("0123", "3456", "6789")]))
    vectors = [body["data"][0]["embedding"] for body in pieces]
    chunked = lines(api, api.ran(model="embed", inputs=rows, chunk=4, overlap=1))
    assert [(each["chunk_start"], each["chunk_end"], each["embedding"]) for each in chunked] == [
        *zip((0, 3, 6), (4, 7, 10), vectors, strict=True)
    ]
    [pooled] = lines(api, api.ran(model="embed", inputs=rows, chunk=4, overlap=1, pool=True))
    mean = np.mean(vectors, axis=0)
    np.testing.assert_allclose(
        pooled.pop("embedding"), mean / np.linalg.norm(mean) ** (scale == "unit"), 1e-6
    )
    assert pooled == rows[0] | {"index": 0, "error": None}


def test_pool_keeps_only_what_the_records_share(api):
    stages = generate(1), split(column="a"), embed(), {"op": "pool", "column": "v"}
    assert {tuple(record) for [record] in records(api, *stages)} == {("id", "q", "a", "v")}


def test_chunks_of_the_models_whole_length_leave_room_for_its_prefix(api):
    info = replace(
        StandIn("embedding").info, prompts={"p": "passage: "}, default_prompt_name="p", max_length=32
    )
    models.register(api.database, "prefixed", info, tokenizer_files())
    job = api.planned(
        api.submit(model="prefixed", inputs=[{"text": "x" * 100}], chunk=32, dry_run=True).json()["id"]
    )
    assert job["request_counts"] == {"total": 1, "completed": 1, "failed": 0}
    assert job["usage"]["input_tokens"] == 100 + 5 * len("passage: ")
