"""The libraries that `gpu.py` compares the engine with, on the same models and prompts."""

import tempfile
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from gpu_engine import Timing, timed
from gpu_workloads import WORKLOADS
from shapes import SHAPES

PEER_SECONDS = 45  # after which a peer is stopped


def time_peer(name: str) -> Iterator[tuple[str, Timing]]:
    if WORKLOADS[name].new_tokens:
        yield "generate_batch", time_generate_batch(name)
    else:
        yield "sentence-transformers", time_sentence_transformers(name)


def time_generate_batch(name: str) -> Timing:
    """The manager behind `generate_batch`, so that its start-up is not timed and it can be stopped."""
    work = WORKLOADS[name]
    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=work.new_tokens)
    # Without FlashAttention it attends densely over the whole batch, so a small step is what suits it.
    batching = transformers.ContinuousBatchingConfig(max_batch_tokens=1024)
    with (
        SHAPES[work.shape]
        .build("cuda")
        .continuous_batching_context_manager(
            settings, block=False, continuous_batching_config=batching, warmup=False
        ) as manager
    ):

        def run(prompts: list[list[int]], new_tokens: int = work.new_tokens) -> Any:
            keys = [manager.add_request(prompt, max_new_tokens=new_tokens) for prompt in prompts]
            deadline, answers = time.perf_counter() + PEER_SECONDS, {}
            while len(answers) < len(keys) and time.perf_counter() < deadline:
                if (result := manager.get_result(timeout=0.5)) and result.is_finished():
                    assert not result.error, result.error
                    answers[result.request_id] = result.generated_tokens
                assert manager.is_running(), "generate_batch stopped"
            for key in set(keys) - set(answers):
                manager.cancel_request(key)
            return [answers[key] for key in keys] if len(answers) == len(keys) else None

        run(work.prompts(99)[:16], 4)
        return timed(run, work, 1)


def time_sentence_transformers(name: str) -> Timing:
    """Its modules on batches that are already sorted, padded and on the GPU, so it need not tokenize."""
    from sentence_transformers import SentenceTransformer

    work = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder:
        SHAPES[work.shape].build("cuda", work.dtype).save_pretrained(folder)
        transformers.BertTokenizer().save_pretrained(folder)
        model = SentenceTransformer(folder, device="cuda", model_kwargs={"dtype": work.dtype})
    prompts = work.prompts(0)
    order = np.argsort([len(prompt) for prompt in prompts], kind="stable")
    batches = [
        torch.nn.utils.rnn.pad_sequence([torch.tensor(prompts[row]) for row in rows], batch_first=True).cuda()
        for rows in np.array_split(order, len(order) // 256)
    ]

    @torch.inference_mode()
    def run(_: Any) -> Any:
        vectors = [
            model({"input_ids": ids, "attention_mask": (ids > 0).long()})["sentence_embedding"]
            for ids in batches
        ]
        return torch.cat(vectors).float().cpu().numpy()[np.argsort(order)]

    run(None)
    return timed(run, work, 3)
