"""Adapters on quantised weights, with images, and under `verify`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from batchyard.engine.engine import Engine
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.requests import Request, Sampling
from batchyard.engine.verify import verify
from support.adapters import assert_follows, engine_with, peft_model, plain_model, tiny_adapter
from support.engines import greedy, random_ids
from support.models import VOCAB_SIZE, tiny_model
from support.quantised import quantised_model
from support.recipes import edited
from support.sighted import asking, drawing, plain_inputs, request_for, sighted_model

pytest.importorskip("peft")

IDS = random_ids(20)


@pytest.mark.parametrize(
    ("form", "family", "settings"),
    [
        ("AWQ", "llama", {"use_dora": True, "modules_to_save": ["k_proj"]}),
        ("MXFP4", "gpt_oss", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_a_quantised_base_gives_pefts_answer_on_its_weights_multiplied_out(form, family, settings):
    base, plain = quantised_model(form, family)
    adapters = {"text": tiny_adapter(plain, **settings), "score": tiny_adapter(plain, "reward")}
    requests = [replace(greedy(IDS, 4, logprobs=0), adapter="text"), Request(IDS, adapter="score")]
    text, score = engine_with(base, adapters, backend="packed").run(requests)
    assert_follows(peft_model(plain, adapters["text"]), requests[0], text)
    expected = peft_model(plain, adapters["score"], "reward")(input_ids=torch.tensor([IDS])).logits[0]
    np.testing.assert_allclose(score.values, expected, atol=1e-4)


def test_an_image_is_seen_by_each_adapters_own_tower():
    base, messages = sighted_model("qwen3_vl"), asking(drawing(1), "the river")
    adapters = {"all": tiny_adapter(base), "text": tiny_adapter(base, target_modules=["q_proj"])}
    models = {name: peft_model(base, path) for name, path in adapters.items()}
    models[None] = plain_model(base, "generation").requires_grad_(False)
    engine = engine_with(base, adapters, backend="packed")
    request = request_for(engine, messages, Sampling(1, temperature=0, logprobs=0))
    results = engine.run([replace(request, adapter=name) for name in models])
    for model, result in zip(models.values(), results, strict=True):
        best = model(**plain_inputs(base, messages)).logits[0, -1].log_softmax(-1).max()
        assert result.choices[0].logprobs[0].logprob == pytest.approx(float(best), abs=2e-4)


def faults(model, **options):
    report = verify(EngineOptions(str(model), dtype="float32", device="cpu", cache_tokens=8192, **options))
    assert report.checks
    return {check.name for check in report.checks if check.verdict == "FAULT"}


def test_verify_passes_an_adapter_with_tokens_and_a_template_of_its_own(tmp_path):
    source = tiny_adapter(tiny_model(), vocabulary=VOCAB_SIZE + 3, modules_to_save=["lm_head"], use_dora=True)
    adapter = edited(tmp_path, source, tokenizer_config={"eos_token": "<|end|>"})
    (adapter / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    assert not faults(adapter)


def test_verify_names_the_one_adapter_that_is_misread(tmp_path, monkeypatch):
    base = tiny_model("bert", "embedding")
    kinds = {"vectors": "embedding", "labels": "reward", "misread": "embedding"}
    lora = {name: str(tiny_adapter(base, kind, labels=3)) for name, kind in kinds.items()}
    wrong = lora | {"misread": str(edited(tmp_path, lora["misread"], adapter_config={"lora_alpha": 6.1}))}
    load = Engine.load
    monkeypatch.setattr(Engine, "load", lambda options: load(replace(options, lora=tuple(wrong.items()))))
    assert faults(base, lora=tuple(lora.items())) == {
        "misread: mean vector gap",
        "misread: largest vector gap",
    }
