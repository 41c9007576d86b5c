"""Results have the same bits alone and in any crowd, at any step size, preempted or not, on any engine."""

import random
from dataclasses import replace

import pytest
import torch
from batchyard.engine.model_info import ModelError
from batchyard.engine.requests import Generated, Request, Sampling
from batchyard.engine.scheduling.scheduler import Scheduler
from support.engines import random_ids, start_engine
from support.families import DECODERS, ENCODERS, WRAPPERS
from support.models import tiny_model
from support.quantised import quantised_model

DTYPES = ["float32", "bfloat16"]


def prompts(rng):
    """Half of them share a prefix that is longer than a block of keys."""
    prefix = random_ids(rng.randint(130, 150))
    return [prefix * (row % 2) + random_ids(rng.randint(1, 45), seed=row) for row in range(6)]


def bits(result):
    return replace(result, cached_tokens=0) if isinstance(result, Generated) else result.values.tobytes()


def alone(engine, requests):
    return [bits(engine.run([replace(one, scope=str(row))])[0]) for row, one in enumerate(requests)]


def in_a_crowd(engine, requests, rng):
    """Rows arrive in any order, steps change their size, and rows lose their places at any time."""
    arriving, results = rng.sample(range(len(requests)), len(requests)), {}
    scheduler: Scheduler | None = getattr(engine._stepper, "_scheduler", None)
    preemptions = 4
    while arriving or engine.pending:
        while arriving and rng.random() < 0.7:
            engine.add(arriving[-1], requests[arriving.pop()])
        if scheduler:
            scheduler.max_step_tokens = rng.randint(16, 120)
            if (
                preemptions
                and rng.random() < 0.2
                and (living := [s for s in scheduler.running if s.sequence.alive])
            ):
                scheduler.preempt(rng.choice(living))
                preemptions -= 1
        results.update(engine.step())
    return [bits(results[row]) for row in range(len(requests))]


def assert_reproduces(folder, device, make_request, seed, **options):
    rng = random.Random(seed)
    requests = [make_request(ids, rng) for ids in prompts(rng)]
    options |= {"reproducible": True, "max_step_tokens": 512}
    expected = alone(start_engine(folder, device, **options), requests)
    engine = start_engine(folder, device, **options)
    for scope in "ab":
        assert in_a_crowd(engine, [replace(one, scope=scope) for one in requests], rng) == expected


def generating(ids, rng):
    choices = {"n": rng.choice([1, 3]), "temperature": rng.choice([0, 1]), "prompt_logprobs": len(ids) < 20}
    return Request(ids, Sampling(8, seed=1, logprobs=2, repetition_penalty=rng.choice([1, 1.2]), **choices))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", [*DECODERS, *WRAPPERS])
def test_tokens_and_logprobs(family, dtype, device):
    assert_reproduces(tiny_model(family), device, generating, f"{family} {dtype}", dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["embedding", "reward"])
@pytest.mark.parametrize("family", [*ENCODERS, "qwen3", "qwen3_moe"])
def test_vectors_and_scores(family, kind, dtype, device):
    assert_reproduces(tiny_model(family, kind), device, lambda ids, _: Request(ids), family, dtype=dtype)


@pytest.mark.parametrize(
    "options", [{"dtype": "float16"}, {"quantize": "int8"}, {"quantize": "fp8"}], ids=str
)
def test_other_number_types(options):
    assert_reproduces(tiny_model("qwen3_moe"), "cpu", generating, 0, **options)


@pytest.mark.parametrize(("form", "family"), [("MXFP4", "gpt_oss"), ("GPTQ reordered", "qwen3_moe")])
def test_quantised_checkpoints(form, family, device):
    pytest.importorskip("compressed_tensors")
    assert_reproduces(quantised_model(form, family)[0], device, generating, 0, dtype="bfloat16")


def test_the_number_of_threads_does_not_matter():
    rng, threads = random.Random(0), torch.get_num_threads()
    engine, requests = (
        start_engine(tiny_model("qwen3_5_moe_text")),
        [generating(p, rng) for p in prompts(rng)],
    )
    expected = alone(engine, requests)
    try:
        torch.set_num_threads(threads + 3)
        assert in_a_crowd(engine, requests, rng) == expected
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("flag", [{"reproducible": True}, {"quantize": "int8"}], ids=str)
@pytest.mark.parametrize("family", ["t5", "lfm2"])
def test_a_padded_model_is_refused_by_name(family, flag):
    with pytest.raises(ModelError, match="packed back end"):
        start_engine(tiny_model(family), **flag)
