"""Times the engine on `gpu.py`'s workloads, once it has shown that its answers are right."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import bare  # noqa: F401
import numpy as np
import torch
from batchyard.engine.engine import Engine
from batchyard.engine.kernels.gpu import attention_plans
from batchyard.engine.loading.loader import Loaded
from batchyard.engine.model_info import EngineOptions, ModelInfo
from batchyard.engine.networks.heads import Pooler
from batchyard.engine.requests import Request, Sampling
from gpu_workloads import SAMPLINGS, WORKLOADS, Workload
from shapes import SHAPES


class Timing(NamedTuple):
    seconds: float
    peak_gib: float
    outputs: Any  # None if it was stopped


def timed(run: Callable[[list[list[int]]], Any], work: Workload, repeats: int) -> Timing:
    seconds = []
    for seed in reversed(range(repeats)):  # fresh prompts each time, ending with those that the peer gets
        prompts = work.prompts(seed)
        started = time.perf_counter()
        outputs = run(prompts)  # which are on the host, so the device has finished
        seconds.append(time.perf_counter() - started)
    return Timing(statistics.median(seconds), torch.cuda.max_memory_reserved() / 2**30, outputs)


def build_engine(work: Workload, device: str) -> Engine:
    """A decoder has to agree with its own plain forward pass."""
    shape = SHAPES[work.shape]
    model, kind = shape.build(device, work.dtype), "embedding" if shape.encoder else "generation"
    length = min(model.config.max_position_embeddings, 32768)
    options = EngineOptions(work.shape, reproducible=work.reproducible)
    info = ModelInfo(kind, "random", work.dtype, "packed", length, model.config.vocab_size)
    if shape.encoder:
        return Engine(Loaded(model, info, pooler=Pooler(("mean",), torch.nn.Identity())), options)
    prompt = work.prompts(98)[0][-192:]
    ids = torch.tensor(prompt, device=device)
    plain = model(ids[None], use_cache=False).logits[0, :-1].float().log_softmax(1).gather(1, ids[1:, None])
    engine = Engine(Loaded(model, info), options)
    (scored,) = engine.run([Request(tuple(prompt), Sampling(0, logprobs=0, prompt_logprobs=True))])
    ours, theirs = torch.tensor([entry.logprob for entry in scored.prompt_logprobs]), plain.flatten().cpu()
    gap = float((ours - theirs).abs().median() / theirs.std())  # near 1 for unrelated models
    assert gap < 0.15, f"{work.shape}'s logprobs differ from transformers' by {gap:.0%} of their spread"
    return engine


def require_same_bits(engine: Engine, work: Workload) -> None:
    """In a crowd and alone. A decoder's row is decoded in the crowd, and read as a prompt alone."""
    prompts = [tuple(prompt) for prompt in work.prompts(97)[:48]]
    if work.new_tokens:
        crowd = engine.run([Request(prompt, Sampling(16, logprobs=0)) for prompt in prompts])[-1].choices[0]
        scoring = Sampling(0, logprobs=0, prompt_logprobs=True)
        (alone,) = engine.run([Request(prompts[-1] + crowd.token_ids, scoring)])
        same = list(alone.prompt_logprobs[-16:]) == list(crowd.logprobs)
    else:
        crowd, alone = (engine.run(map(Request, rows))[-1] for rows in (prompts, prompts[-1:]))
        same = np.array_equal(crowd.values, alone.values)
    assert same, f"{work.shape} gives a row other bits in a crowd than alone"


def time_engine(names: list[str], device: str = "cuda") -> Iterator[tuple[str, Timing]]:
    """The workloads differ only in their rows, so one engine serves them all."""
    first, tiling = WORKLOADS[names[0]], attention_plans.tiling

    def unshared(*sizes: Any, **named: Any) -> Any:
        return dataclasses.replace(tiling(*sizes, **named), shared_tokens=0)

    with mock.patch.object(attention_plans, "tiling", tiling if first.shares_attention else unshared):
        engine = build_engine(first, device)
    if first.reproducible:
        require_same_bits(engine, first)

    def run(prompts: list[list[int]], work: Workload) -> Any:
        if not work.new_tokens:
            return [result.values for result in engine.run([Request(tuple(prompt)) for prompt in prompts])]
        requests = [
            Request(tuple(prompt), Sampling(work.new_tokens, seed=row, **SAMPLINGS[work.sampling]))
            for row, prompt in enumerate(prompts)
        ]
        return [result.choices[0].token_ids for result in engine.run(requests)]

    for name in names:
        work = WORKLOADS[name]
        run(
            [prompt[:1024] for prompt in work.prompts(99)[:64]],
            work._replace(new_tokens=min(work.new_tokens, 4)),
        )
        yield name, timed(functools.partial(run, work=work), work, work.repeats)
