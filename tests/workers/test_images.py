"""A worker prepares images only a little ahead of its engine, which holds a bounded number of their bytes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.pictures import Picture
from batchyard.engine.vision.preparing import Preparer
from batchyard.processes.tickets import Tickets
from batchyard.rows.spec import JobSpec
from batchyard.settings import Settings
from batchyard.translation import Translator
from batchyard.translation.images import IMAGES_AT_ONCE
from batchyard.workers.drain import Drain
from batchyard.workers.engine_process import EngineProcess
from batchyard.workers.held_rows import HeldRows
from support.image_files import SeeingStandIn, url
from support.servers import wait_for
from support.stand_in import tokenizer_files
from support.yard import WRITER


@pytest.fixture
def settings(tmp_path):
    return Settings(data_dir=tmp_path, held_image_bytes=3000)


def test_images_are_held_to_their_budget_and_a_shared_one_counts_once(yard, tmp_path, monkeypatch):
    prepared = []

    def prepare(_, digest, decode):
        prepared.append(digest)
        return Picture(digest, "", 0, 0, {"pixel_values": np.zeros(1000, np.uint8)})

    monkeypatch.setattr(Preparer, "prepare", prepare)
    monkeypatch.setattr(Preparer, "expand", lambda _, prompt, pictures: prompt)
    spec = JobSpec("generation", "writer", "/v1/chat/completions", takes_images=True)
    job = yard.submit([{"prompt": text, "image": url(seed)} for text in "ab" for seed in range(30)], spec)
    (pause := tmp_path / "pause").touch()
    stand_in = SeeingStandIn(pause=str(pause), pulse=str(pulse := tmp_path / "pulse"))
    start_engine = partial(EngineProcess, yard.settings, EngineOptions("writer"), stand_in)
    engine, stopping = start_engine(), threading.Event()
    wait_for(lambda: engine.receive(0) or engine.started, "the engine")
    translator = Translator("writer", stand_in.info, tokenizer_files(), max_n=1)
    held = HeldRows(yard.settings, translator, engine, start_engine)
    with ThreadPoolExecutor(1) as thread:
        try:
            drain = Drain(yard.settings, yard.database, Tickets(yard.settings), [WRITER], held)
            draining = thread.submit(drain.run, stopping)
            wait_for(lambda: engine.stats.steps >= 8, "the engine to have idled")
            assert pulse.stat().st_size == 3 * 2
            assert len(set(prepared)) <= 2 + IMAGES_AT_ONCE
            pause.unlink()
            draining.result(60)
        finally:
            stopping.set()
            held.close()
    assert (yard.job(job).completed, len(set(prepared))) == (60, 30)
