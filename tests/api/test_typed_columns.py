"""A job's `schema`. The stand-in says what its prompt says, so each test chooses its answers."""

import enum
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batchyard.engine.requests import Choice
from batchyard.stages.typed_answers import shape_of
from pydantic import BaseModel
from support.local_api import envelope, refusal
from support.stand_in import EOS, StandInEngine


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Place(BaseModel):
    city: str
    floor: int | None = None


class Review(BaseModel):
    label: Mood
    stars: int
    weight: float
    urgent: bool
    tags: list[str]
    place: Place | None
    either: int | str = 0


class Tree(BaseModel):
    name: str
    children: list["Tree"]


SCHEMA = Review.model_json_schema()
FULL = {"label": "good", "stars": 4, "weight": 2, "urgent": True, "tags": ["a"], "place": {"city": "Brest"}}
BARE = {"label": "bad", "stars": 1, "weight": 0.5, "urgent": False, "tags": [], "place": None, "either": "7"}


@pytest.fixture
def settings(embedded, monkeypatch):
    def repeat(self, prompt, sampling, index):
        said = prompt.strip()
        whole = len(said) < sampling.max_tokens
        return Choice((*said, EOS), "stop", None) if whole else Choice(tuple(said[:3]), "length", None)

    monkeypatch.setattr(StandInEngine, "_choice", repeat)
    return embedded


def answered(api, *answers, params=None, schema=SCHEMA, **request):
    rows = [{"prompt": json.dumps(answer), "label": place} for place, answer in enumerate(answers)]
    limit = "max_output_tokens" if request.get("endpoint") == "/v1/responses" else "max_tokens"
    return api.ran(inputs=rows, schema=schema, params={limit: 200} | (params or {}), **request)


def table(api, job, **query):
    return pq.read_table(io.BytesIO(api.export(job, format="parquet", **query)))


@pytest.mark.parametrize("endpoint", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_each_field_is_a_column_of_its_type(api, endpoint):
    found = table(api, answered(api, FULL, BARE, endpoint=endpoint), shape="columns")
    expected = {
        "label": pa.array([0, 1]),
        "output.label": pa.array(["good", "bad"]),
        "stars": pa.array([4, 1]),
        "weight": pa.array([2.0, 0.5]),
        "urgent": pa.array([True, False]),
        "tags": pa.array([["a"], []]),
        "place": pa.array([{"city": "Brest"}, None], pa.struct({"city": pa.string(), "floor": pa.int64()})),
        "either": pa.array([None, '"7"']),
    }
    assert found.select(list(expected)).equals(pa.table(expected))


def test_the_types_are_the_schemas_even_if_no_row_succeeded(api):
    failed = answered(api, FULL, params={"max_tokens": 5})
    assert table(api, failed).schema == table(api, answered(api, FULL)).schema


def test_several_answers_give_a_list_or_a_line_each(api):
    job = answered(api, FULL, params={"n": 2})
    assert table(api, job, shape="columns")["tags"].to_pylist() == [[["a"], ["a"]]]
    assert table(api, job)["stars"].to_pylist() == [4, 4]
    assert json.loads(api.export(job, shape="columns"))["place"] == [{"city": "Brest", "floor": None}] * 2


def test_an_answer_cut_short_or_too_large_for_its_column_fails_only_its_row(api):
    job = answered(api, FULL | {"tags": ["long" * 60]}, FULL | {"stars": 2**63}, BARE)
    cut, large, fine = api.bodies(job)
    assert (cut["error"]["code"], large["error"]["code"]) == ("answer_cut_short", "invalid_answer")
    assert "choices" in fine
    assert (job["request_counts"]["failed"], table(api, job)["stars"].to_pylist()) == (2, [None, None, 1])
    retry = api.post(f"/v1/jobs/{job['id']}/retry", json={"params": {"max_tokens": 500}}).json()
    api.finished(retry["id"])
    assert table(api, job, merged=True)["stars"].to_pylist() == [4, None, 1]


def test_a_schema_without_fields_types_the_answers_own_column(api):
    job = answered(api, [1, 2], schema={"type": "array", "items": {"type": "integer"}}, output_column="ids")
    assert table(api, job)["ids"].to_pylist() == [[1, 2]]


def test_a_field_gives_way_to_a_column_of_ours(api):
    schema = {"type": "object", "properties": {"error": {"type": "boolean"}, "index": {"type": "integer"}}}
    line = json.loads(api.export(answered(api, {"error": True, "index": 9}, schema=schema), shape="columns"))
    assert [line[name] for name in ("error", "index", "output.error", "output.index")] == [None, 0, True, 9]


def test_a_schema_that_holds_itself_or_doubles_at_each_step_has_a_small_shape():
    assert "mixed" in json.dumps(shape_of(Tree.model_json_schema()))
    levels = {
        str(at): {"properties": {key: {"$ref": f"#/$defs/{at + 1}"} for key in "ab"}} for at in range(30)
    }
    assert len(json.dumps(shape_of({"$ref": "#/$defs/0", "$defs": levels}))) < 200_000


@pytest.mark.parametrize(
    "fields",
    [
        {"schema": {"stars": 5}},
        {"schema": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"schema": {"type": "whole number"}},
        {"schema": {"$ref": "#/$defs/missing"}},
        {"schema": SCHEMA, "model": "embed"},
        {"schema": SCHEMA, "params": {"response_format": {"type": "json_object"}}},
    ],
)
def test_a_schema_that_cannot_apply_is_refused_before_any_row_runs(api, fields):
    assert refusal(api.submit(**fields))["param"] == "schema"


def test_a_rows_own_format_is_not_passed_over(api):
    job = api.ran(inputs=[envelope("a", response_format={"type": "json_object"})], schema=SCHEMA)
    assert api.bodies(job)[0]["error"]["param"] == "schema"
