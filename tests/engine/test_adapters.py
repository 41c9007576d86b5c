"""Adapters that peft saved give peft's answers, mixed with each other and with their base."""

import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from batchyard.engine.backends import packed
from batchyard.engine.backends.graphs import Graphs
from batchyard.engine.engine import Engine
from batchyard.engine.kernels import twins
from batchyard.engine.loading.loader import load
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.requests import Request
from support.adapters import assert_follows, engine_with, peft_model, plain_model, tiny_adapter
from support.engines import greedy, random_ids, start_engine
from support.models import VOCAB_SIZE, tiny_model

pytest.importorskip("peft")

BACKENDS = pytest.mark.parametrize("backend", ["packed", "padded"])
PROMPTS = [random_ids(1), random_ids(17), random_ids(70) + random_ids(3), random_ids(70) + random_ids(9)]
ATTENTION = ["q_proj", "v_proj"]
SETTINGS = {
    "plain": {},
    "stabilised": {"use_rslora": True, "r": 20, "lora_alpha": 2, "target_modules": ATTENTION},
    "patterns": {
        "rank_pattern": {"k_proj": 1, r"1\.mlp\.up_proj": 33},
        "alpha_pattern": {"down_proj": 1.5, "^model.layers.0.self_attn.k_proj": 3},
    },
    "one layer": {"target_modules": ["up_proj", "o_proj"], "layers_to_transform": [1]},
    "dora": {"use_dora": True, "target_modules": ["q_proj", "gate_proj", "down_proj", "lm_head"]},
    "biases": {"bias": "all", "lora_bias": True, "target_modules": ["k_proj", "o_proj", "lm_head"]},
    "ends": {"target_modules": ["embed_tokens", "lm_head", *ATTENTION]},
    "saved ends": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved layers": {"modules_to_save": ["k_proj", "layers.1.mlp"], "target_modules": ATTENTION},
    "saved norms": {"modules_to_save": ["input_layernorm", "model.norm"]},
    "trained tokens": {"trainable_token_indices": list(PROMPTS[1][:5])},
    "more tokens": {"vocabulary": VOCAB_SIZE + 7, "modules_to_save": ["embed_tokens", "lm_head"]},
}


def mixed(names, prompts=PROMPTS):
    return [replace(greedy(ids, 5, logprobs=0), adapter=name) for ids in prompts for name in names]


def check_generation(base, settings, backend="packed", device="cpu", prompts=PROMPTS):
    adapters = {
        name: tiny_adapter(base, seed=seed, **own) for seed, (name, own) in enumerate(settings.items())
    }
    models = {
        name: peft_model(base, path, vocabulary=settings[name].get("vocabulary"))
        for name, path in adapters.items()
    }
    models[None] = plain_model(base, "generation").requires_grad_(False)
    engine, requests = engine_with(base, adapters, device, backend=backend), mixed(models, prompts)
    results = engine.run(requests)
    for request, result in zip(requests, results, strict=True):
        assert_follows(models[request.adapter], request, result)
    assert len({result.choices[0].logprobs for result in results}) == len(results), (
        "each adapter does something"
    )
    return engine


@BACKENDS
def test_every_setting_gives_pefts_answer_in_one_batch(backend, device):
    engine = check_generation(tiny_model("qwen2"), SETTINGS, backend, device)
    assert engine.adapters["more tokens"].vocab_size == VOCAB_SIZE + 7


def test_the_fused_layers_take_all_but_norms(device):
    settings = {name: own for name, own in SETTINGS.items() if name != "saved norms"}
    engine = check_generation(tiny_model("qwen2"), settings, device=device)
    assert not engine._stepper._runner.model.hooked


@pytest.mark.parametrize("name", SETTINGS)
def test_an_adapter_is_a_model(name, device):
    base = tiny_model("qwen2")
    adapter = tiny_adapter(base, seed=list(SETTINGS).index(name), **SETTINGS[name])
    model, requests = (
        peft_model(base, adapter, vocabulary=SETTINGS[name].get("vocabulary")),
        mixed([None], PROMPTS[1:2]),
    )
    assert_follows(model, requests[0], start_engine(adapter, device).run(requests)[0])


def test_tied_embeddings_stay_tied_as_in_peft():
    tokens = {"trainable_token_indices": list(range(5, 200))}
    settings = {
        "embedding alone": {"modules_to_save": ["embed_tokens"]},
        "both": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        "term": {"target_modules": ["embed_tokens"]},
        "tied term": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        "tokens": tokens,
        "new tokens": {"vocabulary": VOCAB_SIZE + 7, **tokens},
        "resized": {"vocabulary": VOCAB_SIZE + 7},
    }
    check_generation(tiny_model("gemma3_text", tie_word_embeddings=True), settings, prompts=PROMPTS[1:2])


@pytest.mark.parametrize(
    ("family", "second"),
    [
        ("gemma3_text", {"modules_to_save": ["q_norm", "k_norm", "post_feedforward_layernorm"]}),
        ("gpt2", {"use_dora": True, "bias": "all"}),
        ("phi3", {}),
        ("qwen3_5", {"target_modules": ["in_proj_z", "in_proj_b", "out_proj"]}),
        ("gemma4_edge", {}),
        ("olmo2", {}),
        ("qwen3_moe", {"target_modules": ATTENTION}),
        ("gpt_oss", {"target_parameters": ["experts.gate_up_proj", "1.mlp.experts.down_proj"]}),
    ],
)
def test_each_way_of_running_a_family_takes_adapters(family, second, device):
    prompts = [random_ids(4), *PROMPTS[2:]]  # as many tokens as heads
    check_generation(
        tiny_model(family), {"first": {}, "second": {"r": 2, **second}}, device=device, prompts=prompts
    )


@pytest.mark.parametrize("family", ["t5", "qwen3_moe"])
def test_padded_families_take_adapters(family):
    check_generation(tiny_model(family), {"first": {}, "second": {"r": 2}}, "padded", prompts=PROMPTS[1:2])


def scores(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].numpy()


def vector(model, ids, mode):
    states = model(input_ids=torch.tensor([ids])).last_hidden_state[0]
    return (states.mean(0) if mode == "mean" else states[-1]).numpy()


@BACKENDS
@pytest.mark.parametrize("family", ["llama", "bert", "roberta", "modernbert"])
def test_heads_of_their_own_score_beside_a_base_of_another_kind(family, backend, device):
    base = tiny_model(family, "generation" if family == "llama" else "embedding")
    saved = {"modules_to_save": ["head"]} if family == "modernbert" else {}
    labels = {"one": 1, "other": 1, "three": 3}
    adapters = {
        name: tiny_adapter(base, "reward", seed=seed, labels=labels[name], **saved)
        for seed, name in enumerate(labels)
    }
    adapters["vectors"] = tiny_adapter(base, "embedding")
    engine = engine_with(base, adapters, device, backend=backend)
    assert [(own.kind, own.output_size) for own in engine.adapters.values()] == [
        *(("reward", count) for count in labels.values()),
        ("embedding", 64),
    ]
    requests = [Request(ids, adapter=name) for ids in PROMPTS for name in adapters]
    beside = greedy(PROMPTS[1], logprobs=0) if family == "llama" else Request(PROMPTS[1])
    *results, own = engine.run([*requests, beside])
    for (ids, name), result in zip(((r.token_ids, r.adapter) for r in requests), results, strict=True):
        if name in labels:
            expected = scores(peft_model(base, adapters[name], "reward", labels=labels[name]), ids)
        else:
            model = peft_model(base, adapters[name], "embedding")
            expected = vector(model, ids, "last" if family == "llama" else "mean")
            expected /= 1 if family == "llama" else np.linalg.norm(expected)  # as the base's modules say
        np.testing.assert_allclose(result.values, expected, atol=1e-4)
    if family == "llama":
        assert_follows(plain_model(base, "generation").requires_grad_(False), beside, own)
    else:
        np.testing.assert_allclose(own.values, start_engine(base).run([beside])[0].values, atol=1e-5)


def several(base, count=3, kind="generation"):
    kinds = [
        {},
        {"use_dora": True, "target_modules": ATTENTION},
        {"r": 17, "modules_to_save": ["embed_tokens"]},
    ]
    return {str(seed): tiny_adapter(base, kind, seed=seed, **kinds[seed]) for seed in range(count)}


def test_a_prefix_is_shared_within_an_adapter_and_never_between_two():
    engine = engine_with(tiny_model(), several(tiny_model(), 2))
    requests = mixed([None, "0", "1", "0"], PROMPTS[2:3])
    assert [engine.run([request])[0].cached_tokens for request in requests] == [0, 0, 0, 72]


def test_one_step_holds_the_rows_of_every_adapter():
    engine = engine_with(tiny_model(), several(tiny_model()))
    engine.run(mixed([None, *engine.adapters], [random_ids(9)]))
    assert engine.stats().steps == 5


def test_graphs_and_overlapped_steps_give_the_same_answers(device):
    base = tiny_model()
    adapters = several(base) | {"own head": tiny_adapter(base, modules_to_save=["lm_head", "norm"])}
    engine = engine_with(base, adapters, device, eager=True, reproducible=True)
    requests = mixed([*adapters, None])
    expected, stepper = engine.run(requests), engine._stepper
    room, limits = packed.Room(stepper._scheduler.cache.pages.count, 0), packed.Limits(16, 64)
    with torch.inference_mode():
        packed.add_graphs(
            stepper._runner, room, limits, engine.info, Graphs.capture if device == "cuda" else id
        )
    stepper._overlap = True
    results = engine.run([replace(request, scope="again") for request in requests])
    assert stepper._runner.graphs and [one.choices for one in results] == [one.choices for one in expected]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "kind"), [("llama", "generation"), ("qwen3_moe", "generation"), ("bert", "reward")]
)
def test_a_row_has_the_same_bits_alone_and_among_other_adapters(family, kind, dtype, device):
    base = tiny_model(family, kind)
    adapters = (
        several(base, 3, kind)
        if family == "llama"
        else {str(n): tiny_adapter(base, kind, seed=n) for n in range(2)}
    )
    engine = engine_with(base, adapters, device, dtype=dtype, reproducible=True)
    requests = mixed([*adapters, None], PROMPTS[1:3])
    requests = [replace(one, sampling=None) for one in requests] if kind == "reward" else requests
    alone = [engine.run([replace(one, scope="alone")])[0] for one in requests]
    bits = [
        [one.values.tobytes() if kind == "reward" else one.choices for one in own]
        for own in (alone, engine.run(requests))
    ]
    assert bits[0] == bits[1]


def test_the_triton_kernels_run_a_whole_model(triton_target):
    base, adapters = tiny_model(), several(tiny_model(), 2)
    kernels = SimpleNamespace(**vars(twins) | {"low_rank": triton_target.kernels.low_rank})
    requests = [replace(greedy(PROMPTS[1], 2, logprobs=0), adapter=name) for name in adapters]
    results = engine_with(base, adapters, str(triton_target.device), kernels=kernels, eager=True).run(
        requests
    )
    for request, result in zip(requests, results, strict=True):
        assert_follows(peft_model(base, adapters[request.adapter]), request, result)


def test_adapters_hold_no_copy_of_the_bases_weights():
    base = tiny_model()
    adapters = {
        "all": tiny_adapter(base),
        "ends": tiny_adapter(base, target_modules=["q_proj"], saves_ends=True),
    }
    loaded = load(EngineOptions(str(base), lora=tuple((name, str(path)) for name, path in adapters.items())))
    theirs = {weight.data_ptr() for weight in loaded.model.parameters()}
    assert all(
        {weight.data_ptr() for weight in own.model.parameters()} == theirs for own in loaded.adapters.values()
    )


def test_no_adapter_keeps_the_weights_that_packing_has_replaced():
    base = tiny_model()
    lora = (("text", str(tiny_adapter(base))), ("score", str(tiny_adapter(base, "reward"))))
    loaded = load(options := EngineOptions(str(base), device="cpu", lora=lora, cache_tokens=512))
    held = {
        name: weakref.ref(weight) for name, weight in loaded.model.named_parameters() if weight.dim() == 2
    }
    engine = Engine(loaded, options)
    del loaded
    gc.collect()
    assert engine.adapters and [name for name in held if held[name]() is not None] == [
        "model.embed_tokens.weight"
    ]
