"""The output's options from Python, on real models."""

from typing import Literal

import batchyard
import pandas as pd
import pytest
from pydantic import BaseModel, Field


class Part(BaseModel):
    broken: bool


class Verdict(BaseModel):
    label: Literal["yes", "no"]
    score: int = Field(ge=1, le=5)
    part: Part


@pytest.fixture
def frame():
    return pd.DataFrame({"question": ["One", "Two"], "label": [1, 2], "score": [0.5, 0.25]}, index=["a", "b"])


def test_a_pydantic_class_gives_typed_columns_once_a_retry_has_room_for_them(served, frame):
    job = served.submit(frame, model="chat", input_column="question", schema=Verdict, max_tokens=2, seed=1)
    with pytest.warns(batchyard.FailedRowsWarning, match="cut short"):
        assert job.to_pandas()["part"].isna().all()
    job.retry(max_tokens=200).wait()
    out = job.to_pandas(merged=True)
    pd.testing.assert_frame_equal(out[frame.columns], frame)
    fields = out[["output.label", "output.score", "part"]].set_axis(Verdict.model_fields, axis=1)
    assert fields.to_dict("records") == [
        Verdict.model_validate_json(text).model_dump() for text in out["output"]
    ]


def test_one_runs_frame_feeds_the_next(served, frame):
    for source, target in [("question", "answer"), ("answer", "critique"), ("critique", "final")]:
        frame = served.run(
            frame, model="chat", template=f"On {{{source}}}", output_column=target, max_tokens=2
        )
    assert list(frame) == [
        "question",
        "label",
        "score",
        "answer",
        "critique",
        "error",
        "final",
        "finish_reason",
    ]


def test_a_frame_gives_only_what_is_asked_for(served, frame):
    job = served.submit(frame, model="chat", input_column="question", keep=["label"], n=2, max_tokens=2)
    out = job.to_pandas()
    assert (list(out), list(out.index)) == (["label", "error", "output", "finish_reason"], ["a", "b"])
    talks = job.to_pandas(shape="messages")
    assert list(talks["label"]) == [1, 1, 2, 2]
    assert [turns[-1]["content"] for turns in talks["messages"]] == list(out["output"].explode())
    with pytest.raises(batchyard.OptionError, match="`keep` names 'lable'"):
        served.submit(frame, model="chat", input_column="question", keep=["lable"])
