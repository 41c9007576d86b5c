"""What a failed load on demand costs the model's other names, and what it tells clients."""

import threading
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
from batchyard.engine.model_info import EngineOptions
from batchyard.settings import Settings
from batchyard.store import models
from batchyard.workers import on_demand
from batchyard.workers.load_errors import adapter_in, without_paths
from support import listed
from support.servers import wait_for
from support.yard import SPEC

OPTIONS = EngineOptions(
    "/srv/my models/v2", lora=(("sql", "/srv/my models/v2/sql"), ("all", "/srv/my models"))
)


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path)


@pytest.mark.parametrize(
    ("message", "adapter", "shown"),
    [
        ("/srv/my models/v2 has no config.json", None, "chat has no config.json"),
        ("the adapter /srv/my models/v2/sql has no weights", "sql", "the adapter sql has no weights"),
        ("/srv/my models: a.bin is damaged", "all", "all: a.bin is damaged"),
        ("cannot load /srv/my models/v2: '/srv/my models/v2/a.bin'", None, "cannot load chat: 'chat/a.bin'"),
        ("Permission denied: '/home/ann/.cache/a.bin'", None, "Permission denied: 'a.bin'"),
        ("see https://example.org/a/b, /v1/chat/completions and/or a/b/c", None, None),
    ],
)
def test_an_error_is_laid_to_the_adapter_that_it_names_and_shows_no_folder(message, adapter, shown):
    assert adapter_in(message, OPTIONS) == adapter
    assert without_paths(message, "chat", OPTIONS) == (shown or message)


def test_a_faulty_adapter_holds_up_only_its_own_jobs_and_is_tried_again(yard, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    names = ["chat", "fine", "law", "sql"]
    listed.add(yard.database, "chat", adapters=names[1:])
    submitted = {name: yard.submit(2, replace(SPEC, model=name)) for name in names}
    (file := tmp_path / "faulty").touch()
    load = partial(import_module("faulty_adapters").load, file)
    standby = on_demand._Standby(yard.settings, yard.database, on_demand.OnDemand(), load, threading.Event())

    def completed():
        standby.look()
        return [name for name, job in submitted.items() if yard.job(job).status == "completed"]

    def errors():
        return {model.name: model.load_error for model in models.list_all(yard.database) if model.load_error}

    with closing(standby):
        wait_for(lambda: completed() == ["chat", "fine"], "the sound ones' jobs")
        assert errors().keys() == {"law", "sql"}
        assert errors()["sql"] == "the adapter sql has no weights"
        assert errors()["law"].startswith(
            "law was listed with revision law, but this worker has revision retr"
        )
        file.unlink()
        for experience in standby._experiences.values():
            experience.retry_at = 0
        wait_for(lambda: completed() == names, "the mended ones' jobs")
        assert errors() == {}
