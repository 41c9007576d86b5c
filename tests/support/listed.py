"""Listed models that are stand-ins, and a real worker that loads them: python -m support.listed '{TERMS}'

Such a model is a file of `StandIn`'s settings. With `fault`, its load raises or hangs.
Given NAME FILE SECONDS, it is a worker of that one model, which exits after so much idleness.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

from batchyard.engine.model_info import EngineOptions, ModelError
from batchyard.store import listings
from support.stand_in import StandIn, StandInEngine, tokenizer_files


def add(database, name, path="unread", adapters=(), flags=None, **config):
    if path != "unread":
        Path(path).write_text(json.dumps(config))
    config.pop("fault", None)
    info = StandIn(**config).info
    options = EngineOptions(str(path), lora=tuple((each, f"/{each}") for each in adapters), **flags or {})
    infos = {name: info} | {each: replace(info, revision=each) for each in adapters}
    listings.add(database, name, options, {each: (info, tokenizer_files()) for each, info in infos.items()})


class Adapted(StandInEngine):
    """An answer's `cached_tokens` tell its adapter's number, and times ten, how many shared its step."""

    def __init__(self, options):
        super().__init__(StandIn(step_seconds=0.05))
        self.adapters = {name: replace(self.info, revision=name) for name, _ in options.lora}
        self.tokenizer_files = lambda adapter=None: tokenizer_files()

    def step(self):
        self.together = len({entry.request.adapter for _, entry, _ in self._next_batch()})
        return super().step()

    def answer(self, request, prompt):
        mark = [None, *self.adapters].index(request.adapter) + 10 * self.together
        return replace(super().answer(request, prompt), cached_tokens=mark)


def load(options):
    config = json.loads(Path(options.model).read_text())
    match config.pop("fault", None):
        case "raises":
            raise ModelError("its weights are cut short")
        case "hangs":
            time.sleep(3600)
    return StandIn(**config)(options)


if __name__ == "__main__":
    from batchyard.settings import Settings
    from batchyard.workers.on_demand import OnDemand, run_on_demand
    from batchyard.workers.worker import after_idle, run_worker
    from support import listed

    match sys.argv[1:]:
        case [terms]:
            run_on_demand(Settings(), OnDemand(**json.loads(terms)), listed.load)
        case [name, path, seconds]:
            run_worker(Settings(), name, EngineOptions(path), listed.load, leaves=after_idle(float(seconds)))
