"""A worker that serves a model and its adapters, around a stand-in engine's process."""

import json
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from batchyard.engine.model_info import EngineOptions, ModelError
from batchyard.processes.tickets import Tickets
from batchyard.rows.results import unpack
from batchyard.settings import Settings
from batchyard.store import models, tables
from batchyard.workers.drain import Drain
from batchyard.workers.held_rows import HeldRows
from batchyard.workers.joining import join
from support.listed import Adapted
from support.yard import SPEC


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path)


def joined_with(yard, *adapters):
    options = EngineOptions("base", lora=tuple((name, name) for name in adapters))
    return join(yard.settings, yard.database, "base", options, Adapted, threading.Event())


def test_rows_of_a_base_and_its_adapters_share_a_batch_and_each_gets_its_own(yard):
    names, joined = ["base", "sql", "law"], joined_with(yard, "sql", "law")
    with (
        closing(
            HeldRows(yard.settings, joined.translator, joined.engine, joined.start_engine, joined.adapters)
        ) as held,
        closing(Tickets(yard.settings)) as tickets,
    ):
        submitted = {yard.submit(40, replace(SPEC, model=name)).number: name for name in names}
        Drain(yard.settings, yard.database, tickets, joined.workers, held).run(threading.Event())
    results = [(submitted[each.job], json.loads(unpack(each.body))) for each in yard.records(tables.results)]
    marks = [body["usage"]["prompt_tokens_details"]["cached_tokens"] for _, body in results]
    assert [names[mark % 10] for mark in marks] == [name for name in names for _ in range(40)]
    assert sum(mark // 10 == 3 for mark in marks) > 60
    fingerprints = {name: models.require(yard.database, name).info.fingerprint for name in names}
    assert len({*fingerprints.values()}) == 3
    assert {(name, body["model"], body["system_fingerprint"][-16:]) for name, body in results} == {
        (name, name, fingerprint) for name, fingerprint in fingerprints.items()
    }


def test_a_worker_that_is_refused_one_name_is_live_under_none(yard):
    yard.submit(1)
    with pytest.raises(ModelError, match="writer has unfinished jobs that began with revision stand-in"):
        joined_with(yard, "writer", "sql")
    assert yard.count(tables.workers) == 0
