"""Ranks take seconds to start, so the tests load one model after another on the same ones."""

from batchyard.engine.engine import Engine
from batchyard.engine.loading.loader import load
from batchyard.engine.model_info import EngineOptions

SMALL_STEPS = {"dtype": "float32", "max_step_tokens": 64, "max_sequences": 16, "cache_tokens": 4096}


def on_ranks(ranks, folder, **options):
    options = EngineOptions(str(folder), tensor_parallel=ranks.size, **SMALL_STEPS | options)
    return ranks.everywhere(Engine.load, options, None, ranks)


def held_bytes(options, ranks=None):
    model = load(options, ranks).model
    own = sum(weight.untyped_storage().nbytes() for weight in model.parameters())
    return ranks.exchange(own) if ranks else own
