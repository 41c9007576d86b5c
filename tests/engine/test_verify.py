"""`verify` passes a sound engine, and finds each fault that is planted in it."""

import functools
from dataclasses import replace

import pytest
from batchyard.engine.engine import Engine
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.verify import verify
from support.engines import greedy, start_engine
from support.models import tiny_model
from support.recipes import change_weights, edited, mislead_engine

DTYPES = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
LONG_WINDOW = {"sliding_window": 300}  # which no short row reaches
SLOW_ROPE = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 1.02}


def report_on(folder, dtype, device="cpu"):
    return verify(EngineOptions(str(folder), device=device, dtype=dtype, cache_tokens=8192))


def faults(folder, dtype):
    report = report_on(folder, dtype)
    found = {check.name for check in report.checks if check.verdict == "FAULT"}
    assert report.passed == (not found)
    return found


@DTYPES
@pytest.mark.parametrize(
    ("family", "kind", "config"),
    [
        ("gemma2", "generation", {}),
        ("mistral", "generation", LONG_WINDOW),
        ("t5", "generation", {}),
        ("gemma3_text", "reward", {}),
        ("bert", "reward", {}),
    ],
)
def test_a_sound_engine_passes(family, kind, config, dtype, device):
    report = report_on(tiny_model(family, kind, **config), dtype, device)
    assert report.passed, report.checks
    assert ("The window of 300 tokens was reached" in report.reach) == (config == LONG_WINDOW)


@DTYPES
@pytest.mark.parametrize(
    ("family", "kind", "config", "misread"),
    [
        ("gemma2", "generation", {}, {"attn_logit_softcapping": None}),
        ("gemma2", "generation", {"final_logit_softcapping": 10.0}, {"final_logit_softcapping": None}),
        ("gemma3_text", "reward", {}, {"query_pre_attn_scalar": 16}),
        ("mistral", "generation", LONG_WINDOW, {"sliding_window": None}),
        (
            "llama",
            "generation",
            {"rope_parameters": SLOW_ROPE},
            {"rope_parameters": SLOW_ROPE | {"factor": 1.0}},
        ),
    ],
    ids=["attention softcap", "final softcap", "attention scale", "window", "rope scale"],
)
def test_a_setting_that_the_engine_loses_is_found(
    tmp_path, monkeypatch, family, kind, config, misread, dtype
):
    folder = tiny_model(family, kind, **config)
    mislead_engine(monkeypatch, edited(tmp_path, folder, config=misread))
    assert f"largest {'score' if kind == 'reward' else 'logprob'} gap" in faults(folder, dtype)


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1.005), ("bfloat16", 1.15)])
@pytest.mark.parametrize("kind", ["generation", "reward"])
def test_one_weight_that_has_lost_its_scale_is_found(tmp_path, monkeypatch, kind, dtype, scale):
    folder, name = tiny_model("llama", kind), "model.layers.1.mlp.down_proj.weight"
    scaled = change_weights(edited(tmp_path, folder), lambda weights: {name: weights[name] * scale})
    mislead_engine(monkeypatch, scaled)
    assert faults(folder, dtype)


@DTYPES
@pytest.mark.parametrize(
    "is_hit",
    [
        pytest.param(lambda request, result: result.cached_tokens, id="a shared prefix"),
        pytest.param(lambda request, result: len(request.token_ids) > 256, id="a second chunk"),
    ],
)
def test_a_fault_on_one_path_through_the_engine_is_found(monkeypatch, is_hit, dtype):
    """Where it hits, the engine reads one page of the prompt twice, in place of the next."""
    run = Engine.run

    def misread(request):
        ids = request.token_ids
        return replace(request, token_ids=ids[:16] * 2 + ids[32:], scope="fault")

    def faulty(engine, requests):
        pairs = zip(requests, run(engine, requests), strict=True)
        return [run(engine, [misread(one)])[0] if is_hit(one, result) else result for one, result in pairs]

    monkeypatch.setattr(Engine, "run", faulty)
    assert "largest logprob gap" in faults(tiny_model(), dtype)


@functools.cache
def common_token():
    engine = start_engine(tiny_model())
    ids = engine.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hello"}], add_generation_prompt=True
    )
    return engine.run([greedy(ids["input_ids"])])[0].choices[0].token_ids[3]


@pytest.mark.parametrize(
    ("settings", "check"),
    [
        (lambda: {"repetition_penalty": 1.3}, "same next token"),
        (lambda: {"suppress_tokens": [common_token()]}, "same next token"),
        (lambda: {"eos_token_id": common_token()}, "same ending"),
    ],
)
def test_a_generation_setting_is_checked(tmp_path, monkeypatch, settings, check):
    folder = edited(tmp_path, tiny_model(), generation_config={"_from_model_config": False} | settings())
    assert not faults(folder, "float32")
    mislead_engine(monkeypatch, tiny_model())
    assert faults(folder, "float32") == {check}


def test_results_that_are_not_finite_are_a_fault(tmp_path, monkeypatch):
    name = "model.norm.weight"
    mislead_engine(monkeypatch, change_weights(edited(tmp_path, tiny_model()), lambda w: {name: w[name] / 0}))
    assert faults(tiny_model(), "float32") == {"finite results"}


@pytest.mark.parametrize(("family", "kind"), [("qwen3_moe", "generation"), ("bert", "embedding")])
def test_it_reports_what_int8_costs_apart_from_faults(family, kind):
    report = verify(EngineOptions(str(tiny_model(family, kind)), device="cpu", quantize="int8"))
    exact, rounded = (float(c.value.split()[0]) for c in report.checks if c.name.startswith("mean"))
    assert report.passed and report.checks[-1].verdict == "cost"
    assert exact < 1e-4 < 1e-3 < rounded < 0.3
