"""Pictures as users have them, through a real service, against transformers' own answers."""

import functools
import json
import os
import random
import re

import batchyard
import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batchyard.client.checks import first_rows
from batchyard.client.embedded.folders import run_name
from batchyard.client.errors import InputError
from batchyard.client.orders import order_of
from batchyard.engine.model_info import EngineOptions
from batchyard.locations import listing
from batchyard.protocol.warnings import Warnings
from batchyard.rows.parsing import parse_row
from batchyard.rows.spec import JobSpec
from batchyard.settings import Settings
from PIL import Image
from support.commands import EXAMPLES, execute, output_of
from support.engines import reference_model
from support.image_files import b64, saved, shown, url, user, whole_processor
from support.sighted import _processor, asking, drawing, plain_inputs, sighted_model
from support.translating import CHAT

pytestmark = pytest.mark.filterwarnings("ignore::batchyard.FailedRowsWarning")
GREEDY = {"max_tokens": 6, "temperature": 0}
ASK = {"model": "eyes", **GREEDY}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHYARD_DATA_DIR", str(tmp_path_factory.mktemp("served")))
        patch.setenv("BATCHYARD_HELD_IMAGE_BYTES", "40000")  # of three pictures or so
        stack = batchyard.serve(eyes=sighted_model(), dtype="float32")
        client = stack.__enter__()
    yield client
    stack.__exit__(None, None, None)


@functools.cache
def answer(*parts, max_tokens=6):
    """Plain transformers' answer to texts and the seeds of drawings."""
    folder = sighted_model()
    inputs = plain_inputs(
        folder, asking(*(part if isinstance(part, str) else drawing(part) for part in parts))
    )
    made = reference_model(folder).generate(
        **inputs, max_new_tokens=max_tokens, do_sample=False, eos_token_id=[2, 4]
    )
    return _processor(folder).tokenizer.decode(
        made[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
    )


@pytest.fixture
def photos(home):
    (folder := home / "photos").mkdir()
    for seed in range(3):
        (folder / f"{seed}.png").write_bytes(saved(seed))
    assert len({answer(seed, "Q") for seed in range(3)} | {answer("Q")}) == 4
    return folder


def test_the_example_takes_a_folder_to_a_parquet_file_of_captions(photos, home):
    (photos / "2.png").rename(photos / "Ünï 2.PNG")
    (photos / "more").mkdir()
    (photos / "more/3.webp").write_bytes(saved(3, "WEBP", lossless=True))
    (photos / ".DS_Store").write_bytes(b"\0")
    (photos / "notes.txt").write_text("Holidays")
    result = execute(
        home, EXAMPLES / "caption_pictures.sh", "photos", sighted_model(), BATCHYARD_DTYPE="float32"
    )
    output_of(result)
    table = pq.read_table(home / "captions.parquet")
    assert table.column_names == ["picture", "index", "error", "caption", "finish_reason"]
    assert table["picture"].to_pylist() == [
        f"photos/{name}" for name in ("0.png", "1.png", "more/3.webp", "Ünï 2.PNG")
    ]
    question = "Describe this picture in one sentence."
    assert table["caption"].to_pylist() == [answer(seed, question, max_tokens=48) for seed in (0, 1, 3, 2)]
    assert "notes.txt" in result.stderr


def test_a_table_of_paths_keeps_its_paths_and_its_lines_and_a_bad_one_fails_its_row(
    client, photos, monkeypatch
):
    monkeypatch.setenv("BATCHYARD_MAX_LINE_BYTES", "100000")
    (photos / "cut.png").write_bytes(saved(1)[:200])
    (photos / "huge.png").write_bytes(saved(1) + bytes(100_000))
    (photos / "letter.png").write_text("Dear Ada")
    cells = [
        "0.png",
        "",
        '["1.png", "2.png"]',
        "photos/1.png",
        "gone.png",
        "cut.png",
        "huge.png",
        "letter.png",
    ]
    lines = ["My photos", *(f'Q;"{cell}"' for cell in (cell.replace('"', '""') for cell in cells))]
    (photos / "list.csv").write_text("\r\n".join(lines))
    options = {"skip_lines": 1, "column_names": ["prompt", "file"], "image_column": "file"}
    table = client.run(photos, **options, **ASK)
    assert table.column_names[:3] == ["prompt", "file", "index"]
    assert table["file"].to_pylist() == cells
    assert table["output"].to_pylist()[:4] == [answer(0, "Q"), answer("Q"), answer(1, 2, "Q"), answer(1, "Q")]
    causes = [
        "no file 'gone.png'",
        "damaged or cut short",
        "MAX_LINE_BYTES",
        "type of 'letter.png' is unknown",
    ]
    for line, (error, cause) in enumerate(zip(table["error"].to_pylist()[4:], causes, strict=True), 6):
        assert error.startswith(f"line {line}: ") and cause in error


def test_hugging_faces_columns_run_as_they_are_and_come_back_as_images(client, photos, home):
    features = datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
    rows = {"prompt": ["Q"] * 3, "images": [[drawing(0)], [], [drawing(1), drawing(2)]]}
    datasets.Dataset.from_dict(rows, features).to_parquet(home / "rows.parquet")
    client.run(home / "rows.parquet", output=home / "out.parquet", **ASK)
    back = datasets.Dataset(pq.read_table(home / "out.parquet"))
    assert list(back["output"]) == [answer(0, "Q"), answer("Q"), answer(1, 2, "Q")]
    assert back[2]["images"][1].tobytes() == drawing(2).tobytes()

    on_disk = datasets.Dataset.from_dict({"prompt": ["Q"], "scan": [str(photos / "1.png")]})
    assert client.run(on_disk.cast_column("scan", datasets.Image()), **ASK)[0]["output"] == answer(1, "Q")


def test_a_parquet_file_of_paths_keeps_its_types(client, photos, home):
    kinds = pd.Categorical(["b", "a"], ["b", "c", "a"], ordered=True)
    frame = pd.DataFrame(
        {"file": [["0.png", url(1)], None], "kind": kinds, "at": pd.to_datetime([1, 2])}, [7, 5]
    )
    frame.to_parquet(photos / "rows.parquet")
    client.run(photos / "rows.parquet", image_column="file", template="Q", output=home / "out.parquet", **ASK)
    back = pd.read_parquet(home / "out.parquet")
    pd.testing.assert_frame_equal(back[["file", "kind", "at"]], pd.read_parquet(photos / "rows.parquet"))
    assert back["output"].tolist() == [answer(0, 1, "Q"), answer("Q")]


@pytest.mark.parametrize(
    "kind", [list, pd.DataFrame, functools.partial(pl.DataFrame, schema={"image": pl.Object})]
)
def test_pil_images_are_sent_as_they_are_now(client, photos, kind):
    (photos / "cut.png").write_bytes(saved(1)[:200])
    painted, exif = Image.open(photos / "0.png"), Image.Exif()
    painted.paste(drawing(2))
    exif[274] = 3
    turned = drawing(1).rotate(180)
    turned.info["exif"] = exif.tobytes()
    with Image.open(photos / "0.png") as unread, Image.open(photos / "cut.png") as cut:
        given = [unread, painted, turned, None, cut]
        rows = [{"image": each} for each in given] if kind is list else {"image": given}
        out = client.run(kind(rows), image_column="image", template="Q", **ASK)
    out = pd.DataFrame(out) if kind is list else out
    assert list(out["output"])[:4] == [answer(0, "Q"), answer(2, "Q"), answer(1, "Q"), answer("Q")]
    assert "cut short" in out["error"][4] and out["image"][1] is painted


def test_many_rows_of_many_images_pass_through_a_small_budget(client):
    rows = [{"prompt": text, "image": url(seed)} for text in ("Q", "R") for seed in range(20)]
    out = client.run(rows, **ASK | {"max_tokens": 2})
    assert [row["output"] for row in out] == [
        answer(seed, text, max_tokens=2) for text in "QR" for seed in range(20)
    ]


def test_single_requests_take_images(client):
    body = {"model": "eyes", "messages": [user(shown(1), "Q")], **GREEDY}
    reply = client._connection.call("POST", "chat/completions", json=body)
    assert reply["choices"][0]["message"]["content"] == answer(1, "Q")
    tokens = plain_inputs(sighted_model(), asking(drawing(1), "Q"))["input_ids"].shape[1]
    assert reply["usage"]["prompt_tokens"] == tokens


def test_decisions_equal_the_pipelines(client, photos):
    from transformers import pipeline
    from transformers.decision import DecisionConfig

    questions = {"label": {"type": "choice", "criteria": {"cat": None, "dog": None}}}
    processor = whole_processor()
    plain = DecisionConfig(sanitize_control_tokens=False)  # or this processor fails; no text here needs it
    model = reference_model(sighted_model())
    decide = pipeline("decision", model, tokenizer=processor.tokenizer, decision_config=plain)
    decide.processor = processor
    asked = ({"state": "@", "assets": {"@": drawing(seed)}, "questions": questions} for seed in range(3))
    expected = [decide(request)["label"]["probabilities"]["cat"] for request in asked]
    table = client.run(photos, image_column="picture", labels=["cat", "dog"], model="eyes")
    assert table["p_cat"].to_pylist() == pytest.approx(expected, abs=1e-4)
    stage = {"op": "decide", "model": "eyes", "state": "{picture}", "questions": questions}
    table = client.run(photos, image_column="picture", stages=[stage])
    assert table["label_p_cat"].to_pylist() == pytest.approx(expected, abs=1e-4)


def test_stages_show_the_images_once_in_a_conversation_and_only_where_asked(client, photos, home):
    look = {"op": "generate", "model": "eyes", "template": "Q", "output": "seen"}
    more = {"op": "generate", "model": "eyes", "template": "R", "continues": "seen", "output": "more"}
    job = client.submit(photos, image_column="picture", stages=[look, more], **GREEDY)
    table = job.to_arrow()
    assert table["seen"].to_pylist() == [answer(seed, "Q") for seed in range(3)]
    assert table["error"].null_count == 3
    job.save(home / "train.parquet", shape="messages")
    turns = pq.read_table(home / "train.parquet")["messages"][1].as_py()
    turns = json.loads(turns) if isinstance(turns, str) else turns
    contents = [turn["content"] for turn in turns]
    assert (len(contents), json.dumps(contents).count(url(1))) == (4, 1)

    blind = look | {"template": "{name}", "output": "blind"}
    rows = [{"name": "Q", "a": "photos/2.png"}, {"name": "Q", "a": None}]
    out = client.run(rows, stages=[look | {"image_column": "a"}, blind], **GREEDY)
    assert [(row["seen"], row["blind"]) for row in out] == [(answer(2, "Q"), answer("Q")), (answer("Q"),) * 2]


def test_a_trial_uploads_only_its_rows_images_and_a_retry_needs_no_files(client, photos):
    for seed in range(3, 12):
        (photos / f"{seed:x}.png").write_bytes(saved(seed))
    options = {"image_column": "picture", "template": "Q", "sample": 2, "seed": 5, **ASK}
    with order_of(photos, options) as order:
        assert b"".join(order.source.files[0].blocks()).count(b"iVBOR") == 2
    table = client.run(photos, **options)
    assert table["output"].to_pylist() == [answer(seed, "Q") for seed in table["index"].to_pylist()]

    job = client.submit(photos / "[01].png", image_column="picture", template="the river " * 500, **ASK)
    job.wait()
    assert job.info.request_counts.failed == 2
    for path in photos.iterdir():
        path.unlink()
    assert job.retry(template="Q").to_arrow()["output"].to_pylist() == [answer(0, "Q"), answer(1, "Q")]


def test_an_update_and_a_resumed_run_go_by_a_pictures_bytes(client, photos, home):
    options = {"image_column": "picture", "template": "Q", "id_column": "picture", **ASK}

    def name():
        with order_of(photos, options) as order:
            return run_name(order, EngineOptions("eyes"))

    client.run(photos, output=home / "out.parquet", update=True, **options)
    before = name()
    os.utime(photos / "1.png", (1, 1))
    assert name() == before
    (photos / "1.png").write_bytes(saved(7))
    assert name() != before
    client.run(photos, output=home / "out.parquet", update=True, **options)
    assert pq.read_table(home / "out.parquet")["output"].to_pylist() == [
        answer(seed, "Q") for seed in (0, 7, 2)
    ]
    assert next(client.jobs()).info.reused == 2


def test_mistakes_are_named_before_any_row_runs(client, photos):
    with pytest.raises(InputError, match="--image-column"):
        client.submit(photos, **ASK)
    with pytest.raises(InputError, match="names 'fille', but the rows have 'file'"):
        client.submit([{"file": "photos/1.png"}], image_column="fille", **ASK)
    with pytest.raises(InputError, match=r"No image could be read.*there is no file '1\.png'"):
        client.submit([{"file": "1.png"}], image_column="file", **ASK)


def test_a_folder_of_pictures_is_read_wherever_it_lies_and_may_have_more_than_a_job_has_files(
    place, monkeypatch
):
    monkeypatch.setattr(listing, "MAX_FILES", 1)
    for seed in range(3):
        place.put(f"{seed}.png", saved(seed))
    with order_of(place.url, {"image_column": "picture", "model": "eyes"}) as order:
        [file] = order.source.files
        assert re.findall(r"iVBOR[^\"]*", b"".join(file.blocks()).decode()) == [*map(b64, range(3))]


def test_files_with_paths_and_files_without_make_one_table(client, photos, home):
    pq.write_table(pa.table({"file": ["photos/1.png"], "n": pa.array([1], pa.int8())}), home / "a.parquet")
    pq.write_table(pa.table({"file": [url(2)], "n": pa.array([2], pa.int8())}), home / "b.parquet")
    (home / "c.jsonl").write_text('\n{"file": "photos/0.png", "n": 3} \r\n{"file": \n')
    table = client.run(["a.parquet", "b.parquet", "c.jsonl"], image_column="file", template="Q", **ASK)
    assert table.column_names[:3] == ["file", "n", "index"]
    assert table["output"].to_pylist() == [answer(1, "Q"), answer(2, "Q"), answer(0, "Q"), None]
    assert table["error"][3].as_py().startswith("c.jsonl, line 3: not valid JSON")


def test_one_bad_image_stops_no_other_row_before_the_upload(home, monkeypatch):
    def errors(rows):
        with order_of(rows, {"image_column": "a", "template": "Q", "model": "eyes"}) as order:
            opened, found = first_rows(order.source.files[0], 9, {}, Settings(), Warnings())
        spec = opened.described_in(JobSpec("generation", "eyes", CHAT, template="Q", image_column="a"))
        return [(error := parse_row(row, spec, Settings()).error) and error.message for row in found]

    monkeypatch.setenv("BATCHYARD_MAX_LINE_BYTES", "30000")
    noise = Image.frombytes("L", (200, 200), random.Random(0).randbytes(40_000))
    for rows, words in [
        (pa.table({"a": [saved(1), b"\xff" * 999]}), "known type"),
        ([{"a": None}, {"a": "gone.png"}], "no file"),
        ([drawing(1), noise], "MAX_LINE_BYTES"),
    ]:
        good, bad = errors(rows)
        assert good is None and words in bad
