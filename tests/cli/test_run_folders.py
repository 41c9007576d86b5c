"""A run's folder is named for its job, so the names that 0.1.0 gave must stay."""

import shlex
from contextlib import contextmanager

import pytest
from batchyard import StackError
from batchyard.client.embedded import folders

RELEASED = {
    "": "1a2d80afca8fcb56794b974f",
    "-p max_tokens=8 -p 'stop=[\"é\"]' -p temperature=0.0 -p seed=null": "03b63511374e01c4f7bdb88d",
    "--template 'Q: {text}' --system S --endpoint chat/completions --dry-run": "a29a66deb2f3973bb980c1be",
    "--kind best_of_n --input-column text -p reward_model=r -p n=2": "c345cea596002a9a1b00f759",
    "--dtype float32 --backend padded --revision v1 --max-model-len 99": "238e211e20c9d5224081a733",
    "--chat-template chat.jinja --stop-token-ids '2, 11'": "3c457643d8595e7f9e1f4860",
}


@pytest.fixture
def name_of(call, tmp_path, monkeypatch):
    (tmp_path / "rows.v2.csv").write_text("text\nHi\n")
    (tmp_path / "chat.jinja").write_text("{{ messages }}")

    @contextmanager
    def tell(data_dir, name, restart):
        raise StackError(name)
        yield

    monkeypatch.setattr(folders, "run_folder", tell)
    return lambda flags: call("run", "rows.v2.csv", "-m", "m", *shlex.split(flags)).stderr.split()[-1]


@pytest.mark.parametrize("flags", RELEASED)
def test_a_released_runs_folder_keeps_its_name(name_of, flags):
    assert name_of(flags) == RELEASED[flags]


def test_only_what_decides_the_answers_changes_the_name(name_of):
    same = "--name Mine -o out.csv --device cpu --max-sequences 2 --skip-lines 0 --sheet '' --restart"
    assert name_of(same) == RELEASED[""]
    others = ["", "--column-names text", "--response-columns ''", "--no-drop-last-answer", "--route query"]
    names = {name_of(flags) for flags in others}
    assert len(names) == len(others)
    assert all(len(name) == 24 for name in names)


def test_the_order_of_a_questions_options_changes_the_name(name_of, tmp_path):
    names = set()
    for options in ("a: null, b: null", "b: null, a: null"):
        (tmp_path / "questions.yaml").write_text(f"which: {{type: choice, criteria: {{{options}}}}}")
        names.add(name_of("--questions questions.yaml"))
    assert [len(name) for name in names] == [24, 24]
