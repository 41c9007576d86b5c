"""A model that is split over several ranks gives the unsplit model's answers, or is refused by name."""

import gc
import multiprocessing
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from batchyard.engine.model_info import EngineOptions, ModelError
from batchyard.engine.parallel.followers import RankLost
from batchyard.engine.parallel.ranks import Ranks
from batchyard.engine.requests import Generated, Request, Sampling
from support.adapters import tiny_adapter
from support.engines import greedy, random_ids, start_engine
from support.families import DECODERS, WRAPPERS
from support.models import tiny_model
from support.quantised import quantised_model
from support.ranks import held_bytes, on_ranks
from support.recipes import yes_no_model
from support.sighted import asking, drawing, request_for, sighted_model

PROMPTS = [(9,), random_ids(17), random_ids(70) + random_ids(3), random_ids(70) + random_ids(38)]
SCORING = [Request(ids) for ids in PROMPTS]
GENERATING = [
    *(greedy(ids, 3, logprobs=3, prompt_logprobs=len(ids) == 17) for ids in PROMPTS),
    Request(PROMPTS[1], Sampling(3, n=2, seed=1, logprobs=3)),
    Request(PROMPTS[1], labels=(7, 300)),
]
TWO_GPUS = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices"),
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=TWO_GPUS)])
def two(request):
    ranks = Ranks.start(2, torch.device(request.param))
    yield ranks
    ranks.close()


def numbers(result):
    """What must be equal, and what may differ by rounding."""
    if not isinstance(result, Generated):
        return None, result.values.tolist()
    entries = [*(result.prompt_logprobs or ()), *(e for choice in result.choices for e in choice.logprobs)]
    values = [value for entry in entries for value in (entry.logprob, *(rival for _, rival in entry.top))]
    return [choice.token_ids for choice in result.choices], values


def assert_as_unsplit(ranks, folder, requests=GENERATING, **options):
    whole, split = start_engine(folder, ranks.device.type, **options), on_ranks(ranks, folder, **options)
    assert split.info == whole.info
    for ours, theirs in zip(*(map(numbers, engine.run(requests)) for engine in (split, whole)), strict=True):
        assert ours[0] == theirs[0]
        np.testing.assert_allclose(ours[1], theirs[1], rtol=0, atol=1e-4)
    return split


@pytest.mark.parametrize("family", [*DECODERS, *WRAPPERS, "granite", "qwen2_moe"])
def test_each_family_generates_as_unsplit(two, family):
    assert_as_unsplit(two, tiny_model(family))


@pytest.mark.parametrize("reproducible", [True, False])
def test_biases_one_key_head_and_a_tied_vocabulary_that_does_not_divide(two, reproducible):
    config = {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}
    folder = tiny_model(**config, tie_word_embeddings=True, vocab_size=321, pad_token_id=320)
    assert_as_unsplit(two, folder, reproducible=reproducible)


@pytest.mark.parametrize("kind", ["embedding", "reward"])
def test_vectors_and_scores(two, kind):
    assert_as_unsplit(two, tiny_model("qwen3", kind), SCORING)


def test_an_embedder_that_attends_both_ways(two):
    assert_as_unsplit(two, tiny_model("gemma3_text", "embedding", use_bidirectional_attention=True), SCORING)


def test_a_reranker_whose_labels_lie_in_the_last_ranks_vocabulary(two, tmp_path):
    assert_as_unsplit(two, yes_no_model(tmp_path), SCORING, kind="reward")


@pytest.mark.parametrize(
    ("form", "family", "config"),
    [
        ("block FP8", "qwen3_moe", {"moe_intermediate_size": 32}),
        ("compressed FP8 by row", "qwen3_5_text", {}),
        ("ModelOpt by tensor", "phi3", {}),
        ("AWQ", "qwen2", {}),
        ("GPTQ reordered", "mixtral", {}),
    ],
)
def test_quantised_checkpoints(two, form, family, config):
    assert_as_unsplit(two, quantised_model(form, family, **config)[0])


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
def test_weights_are_rounded_to_fp8_as_unsplit(two, family):
    assert_as_unsplit(two, tiny_model(family), quantize="fp8")


def test_a_cut_through_a_group_is_refused_with_the_weights_name():
    folder, _ = quantised_model("AWQ", "llama", intermediate_size=72)
    with pytest.raises(
        ModelError, match=r"--tensor-parallel 2 .* in model.layers.0.mlp.down_proj.* groups of 8"
    ):
        start_engine(folder, tensor_parallel=2)


EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ADAPTERS = {
    "qwen2": [
        {"use_dora": True, "target_modules": ["q_proj", "down_proj"]},
        {"bias": "all", "lora_bias": True, "target_modules": ["k_proj", "o_proj"]},
        {"modules_to_save": ["k_proj", "layers.1.mlp", "input_layernorm"], "target_modules": ["q_proj"]},
    ],
    "llama": [{"target_modules": ["embed_tokens", "lm_head"]}],
    "gpt2": [{"use_dora": True, "bias": "all"}],
    "qwen3_5_text": [{}],
    "qwen3_moe": [EXPERTS],
    "gpt_oss": [EXPERTS],
}


@pytest.mark.parametrize("family", ADAPTERS)
def test_adapters_mixed_with_their_base(two, family):
    pytest.importorskip("peft")
    base = tiny_model(family)
    lora = {str(seed): str(tiny_adapter(base, seed=seed, **own)) for seed, own in enumerate(ADAPTERS[family])}
    requests = [replace(GENERATING[1], adapter=name) for name in (None, *lora)]
    assert_as_unsplit(two, base, requests, lora=tuple(lora.items()))


@pytest.mark.parametrize(("family", "kind"), [("granite", "generation"), ("llama", "reward")])
def test_an_adapter_as_the_model(two, family, kind):
    pytest.importorskip("peft")
    adapter = tiny_adapter(tiny_model(family), kind)
    assert_as_unsplit(two, adapter, SCORING if kind == "reward" else GENERATING)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "llava"])
def test_images(two, family):
    folder = sighted_model(family)
    messages = [asking(drawing(1), "Where?", drawing(2)), asking("the river")]
    engine, sampling = start_engine(folder), Sampling(3, temperature=0, logprobs=3)
    assert_as_unsplit(two, folder, [request_for(engine, each, sampling) for each in messages])


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text", "gpt_oss", "nemotron_h"])
def test_each_rank_holds_little_more_than_half(two, family):
    options = EngineOptions(str(tiny_model(family)), device="cpu", dtype="float32")
    whole = held_bytes(options)
    assert all(0.5 < own / whole < 0.53 for own in two.everywhere(held_bytes, options, two))


def test_three_ranks_give_the_same_bits_in_any_batch_and_end_together_when_memory_runs_out():
    """A sum of two terms has only one order."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
    folder, three = tiny_model("qwen3_moe", **sizes), Ranks.start(3, torch.device("cpu"))
    try:
        assert_as_unsplit(three, quantised_model("MXFP4", "gpt_oss", **sizes)[0])
        engine = on_ranks(three, folder, dtype="bfloat16", reproducible=True)
        alone = [engine.run([replace(one, scope=str(row))])[0] for row, one in enumerate(GENERATING)]
        assert [*map(numbers, engine.run(GENERATING))] == [*map(numbers, alone)]

        def run_out(_):
            raise torch.OutOfMemoryError

        three.gather = run_out
        with pytest.raises(RankLost, match="rank 0 ran out of memory"):
            engine.run(GENERATING)
    finally:
        three.close()


@pytest.mark.parametrize(
    ("family", "kind", "config", "size", "reason"),
    [
        ("llama", "generation", {}, 3, "its 4 attention heads do not divide by 3"),
        ("llama", "generation", {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}, 2,
         "its 3 key and value heads do not divide by 2"),
        ("llama", "generation", {"intermediate_size": 97}, 2, "its 97 inner columns of an MLP"),
        ("qwen3_moe", "generation", {"moe_intermediate_size": 25}, 2, "its 25 inner columns of an expert"),
        ("qwen3_5_text", "generation", {}, 4, "its 2 key heads of linear attention"),
        ("nemotron_h", "generation", {}, 4, "its 2 groups of Mamba heads"),
        ("olmo2", "generation", {}, 2, "no way to split its Olmo2Attention"),
        ("gpt_neox", "generation", {}, 2, "no way to split its GPTNeoXAttention"),
        ("bert", "embedding", {}, 2, "bert is an encoder"),
        ("t5", "generation", {}, 2, "needs the packed back end, but t5"),
    ],
)  # fmt: skip
def test_what_cannot_be_split_is_refused_with_no_weights_and_leaves_no_rank(
    tmp_path, family, kind, config, size, reason
):
    folder = shutil.copytree(tiny_model(family, kind, **config), tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"")
    before = {*multiprocessing.active_children()}, torch.get_num_threads()
    with pytest.raises(ModelError, match=f"--tensor-parallel.*{reason}"):
        start_engine(folder, tensor_parallel=size)
    assert ({*multiprocessing.active_children()}, torch.get_num_threads()) == before


def test_the_other_ranks_end_with_the_last_use_of_the_first():
    before, ranks = {*multiprocessing.active_children()}, Ranks.start(2, torch.device("cpu"))
    while {*multiprocessing.active_children()} == before:
        time.sleep(0.01)
    del ranks
    gc.collect()
    assert {*multiprocessing.active_children()} == before


def test_too_few_gpus_are_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with pytest.raises(ModelError, match="needs cuda:2 to cuda:5, but torch sees 4 CUDA devices"):
        Ranks.start(4, torch.device("cuda:2"))
