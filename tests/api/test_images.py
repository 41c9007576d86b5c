"""What the API says of images before any worker has the rows."""

import pytest
from batchyard.store import models
from support.image_files import model_of, shown, url, user
from support.local_api import local_api, refusal
from support.sighted import asking, drawing, plain_inputs, sighted_model

LOOK = {"op": "generate", "model": "eyes", "template": "Q", "output": "seen"}
RETELL = {"op": "generate", "model": "chat", "template": "{seen}", "output": "retold"}
ROWS = [{"photo": url(1)}]


@pytest.fixture
def api(embedded):
    with local_api(embedded) as api:
        models.register(api.database, "eyes", *model_of("idefics3"))
        yield api


def test_a_dry_run_counts_an_images_tokens_and_finds_a_bad_one(api):
    rows = [{"prompt": "Q", "image": url(1)}, {"prompt": "Q", "image": url(b"?")}]
    job = api.planned(api.submit(model="eyes", inputs=rows, dry_run=True).json()["id"])
    tokens = plain_inputs(sighted_model(), asking(drawing(1), "Q"))["input_ids"].shape[1]
    assert job["usage"]["input_tokens"] == tokens
    assert [(error["line"], error["code"]) for error in job["errors"]["data"]] == [(2, "unsupported_image")]
    counted = api.post("/tokenize", json={"model": "eyes", "messages": [user(shown(1))]})
    assert "dry_run" in refusal(counted)["message"]


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"model": "chat"}, '"chat" takes no images'),
        ({"model": "embed"}, '"embed" takes no images'),
        ({"model": "eyes", "endpoint": "/v1/completions"}, "need a conversation"),
        ({"stages": [LOOK | {"model": "chat"}]}, 'stage 1 (generate): "chat" takes no images'),
        (
            {"stages": [{"op": "embed", "model": "embed", "template": "{text}"}]},
            "a generate or a decide stage",
        ),
    ],
)
def test_a_job_whose_images_no_model_would_see_is_refused(api, request_, words):
    assert words in refusal(api.submit(inputs=ROWS, image_column="photo", **request_))["message"]


def test_a_jobs_images_go_to_the_stages_that_can_see_unless_one_names_them(api):
    def given(*stages):
        job = api.submit(inputs=ROWS, image_column="photo", stages=stages).raise_for_status().json()
        assert job["image_column"] == "photo"
        return [stage["fields"].get("image_column") for stage in job["stages"]]

    again = RETELL | {"model": "eyes", "output": "again"}
    assert given(LOOK, RETELL, again) == ["photo", None, "photo"]
    assert given(LOOK | {"template": "{photo}Q"}, again) == [None, None]
    assert given(LOOK | {"image_column": "photo"}, again) == ["photo", None]
