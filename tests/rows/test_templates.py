"""Templates that reach into columns, and the files that people keep them in."""

import json

import pytest
from batchyard.client.errors import OptionError
from batchyard.client.options import Options
from batchyard.rows.lines import Row
from batchyard.rows.parsing import parse_row
from batchyard.rows.spec import JobSpec
from support.files import LIMITS

ROW = {
    "turns": ["first", "second"],
    "meta": {"title": "T", "by": [{"name": "N"}], "a.b": 1, "none": None},
    "cell": '{"in": ["csv"]}',
    "input.output": ["earlier"],
}


def parsed(row, **options):
    spec = JobSpec("generation", "m", "/v1/chat/completions", **options)
    return parse_row(Row(0, 1, json.dumps(row).encode()), spec, LIMITS)


def said(row, **options):
    return [turn["content"] for turn in parsed(row, **options).body["messages"]]


@pytest.mark.parametrize(
    ("path", "text"),
    {
        "turns[0]": "first",
        "turns[-1]": "second",
        "meta.title": "T",
        "meta.by[0].name": "N",
        "meta.a.b": "1",
        "cell.in[0]": "csv",
        "input.output[0]": "earlier",
    }.items(),
)
def test_both_templates_reach_into_a_column_unless_one_has_that_very_name(path, text):
    templates = {"template": f"<{{{path}}}>", "system_template": f"{{{{{{{path}}}}}}}"}
    assert said(ROW, **templates) == [f"{{{text}}}", f"<{text}>"]
    assert said(ROW | {path: "own"}, **templates) == ["{own}", "<own>"]


@pytest.mark.parametrize(
    ("path", "cause"),
    {
        "turns[2]": "is a list of 2",
        "meta.titel": "has 'title'",
        "meta.none": "is null",
        "meta.title[0]": "neither a list nor an object",
        "turns.__class__": "is a list of 2",
        '"stars": 5': "{{ and }}",
    }.items(),
)
def test_a_part_that_is_not_there_is_the_rows_error(path, cause):
    error = parsed(ROW, template=f"{{{path}}}").error
    assert (error.code, cause in error.message) == ("missing_column", True), error.message


def test_system_stays_literal_and_warns():
    row = parsed(ROW | {"prompt": "Q"}, system="On {meta.title}")
    assert row.body["messages"][0]["content"] == "On {meta.title}"
    assert [remark.code for remark in row.remarks] == ["literal_system"]


def test_a_system_template_may_frame_the_rows_own_system_column():
    row = {"prompt": "Q", "System": "Be kind."}
    assert said(row, system_template="{System} Be brief.") == ["Be kind. Be brief.", "Q"]


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize(("newline", "end"), [("\n", ""), ("\n", "\n"), ("\r\n", "\r\n"), ("\r", "\r")])
def test_a_file_is_read_the_same_however_it_was_saved(tmp_path, start, newline, end):
    (text := tmp_path / "text").write_bytes(f"{start}Résumé:{newline}{newline} {{q}} {end}".encode())
    (schema := tmp_path / "schema").write_bytes(f'{start}{{{newline}"type": "string"}}{end}'.encode())
    request = Options.of(
        {"model": "m", "template_file": text, "system_file": str(text), "schema": schema}
    ).request
    assert request["template"] == request["system_template"] == "Résumé:\n\n {q} "
    assert request["schema"] == {"type": "string"}


@pytest.mark.parametrize(
    ("option", "content", "more", "cause"),
    [
        ("template_file", None, {}, "No such file"),
        ("template_file", "{q}".encode("utf-16"), {}, "not UTF-8"),
        ("template_file", b"{q}", {"template": "{q}"}, "not both"),
        ("system_file", b"Hi", {"system": "Hi"}, "not both"),
        ("system_file", b"\r\n", {}, "empty"),
        ("schema", b'{\n"type": "string" // text\n}', {}, "line 2: JSON has no comments"),
        ("schema", b"[]", {}, "dictionary"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, option, content, more, cause):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(OptionError, match=f"`{option}`.*{cause}"):
        Options.of({"model": "m", option: tmp_path / "file", **more})
