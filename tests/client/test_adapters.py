"""Which worker gets each adapter, and what `run` and `serve` load for one."""

import json

import batchyard
import pytest
from batchyard.client.embedded.adapters import with_adapters
from batchyard.client.embedded.job_models import models_of
from batchyard.client.errors import OptionError, StackError
from batchyard.client.options import engine_options
from batchyard.engine.model_info import EngineOptions
from support.adapters import tiny_adapter
from support.models import tiny_model
from support.tuned import answers, tuned


@pytest.fixture
def adapter(tmp_path):
    def write(base):
        (folder := tmp_path / f"adapter {len(list(tmp_path.iterdir()))}").mkdir()
        settings = {"peft_type": "LORA", "base_model_name_or_path": base, "target_modules": ["q_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(settings | {"r": 4, "lora_alpha": 4}))
        return str(folder)

    return write


def placed(models):
    return {name: [adapter for adapter, _ in options.lora] for name, options in models.items()}


def test_an_adapter_goes_to_the_base_that_it_names_or_to_the_only_model(adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local").mkdir()
    models = {"chat": EngineOptions("Org/Chat"), "mine": EngineOptions("./local")}
    adapters = {"a": adapter(f"{tmp_path}/local/"), "b": adapter("org/chat"), "c": adapter("Org/Chat")}
    assert placed(with_adapters(models, adapters)) == {"chat": ["b", "c"], "mine": ["a"]}
    assert placed(with_adapters({"mine": models["mine"]}, adapters)) == {"mine": ["a", "b", "c"]}
    with pytest.raises(OptionError, match="names Org/Other as its base, which is not among chat, mine"):
        with_adapters(models, {"a": adapter("Org/Other")})
    with pytest.raises(OptionError, match="a model has that name too"):
        with_adapters(models, {"chat": adapters["b"]})
    with pytest.raises(StackError, match=r"local has no adapter_config\.json"):
        with_adapters(models, {"a": "local"})


def test_run_loads_the_base_of_each_adapter_that_its_job_uses(adapter):
    def loaded(*stages, **request):
        flags = engine_options({"lora": {"a": adapter("Org/Chat")}, "max_model_len": 99})
        return models_of({"stages": list(stages)} if stages else request, flags, notes.append)

    def generate(model):
        return {"op": "generate", "model": model, "template": "{q}", "output": model}

    notes, score = [], {"op": "score", "model": "judge", "prompt": "{q}", "response": "{a}"}
    assert placed(loaded(model="a")) == {"Org/Chat": ["a"]}
    assert placed(loaded(generate("a"), generate("copy"))) == {"copy": ["a"]}
    judged = loaded(generate("a"), score)
    assert placed(judged) == {"Org/Chat": ["a"], "judge": []}
    assert [options.max_model_len for options in judged.values()] == [99, None]
    assert notes == []
    assert placed(loaded(model="Org/Chat")) == {"Org/Chat": []}
    assert notes == ["The job does not use the adapter a. To run it, give a as the model."]


def test_a_missing_adapter_is_raised_as_an_error_of_ours(home):
    with pytest.raises(StackError, match=r"no adapter_config\.json"):
        batchyard.run(["Why?"], model="sql", lora={"sql": home})
    with pytest.raises(StackError, match=r"no adapter_config\.json"), batchyard.serve("m", lora={"a": home}):
        pass


def test_serve_on_demand_loads_an_adapter_with_its_base_and_no_model_without_work(home):
    base, questions = tiny_model(), ["One?", "Two?"]
    models = {"chat": base, "embed": tiny_model("bert", "embedding")}
    with batchyard.serve(**models, lora={"sql": tiny_adapter(base)}, on_demand=True, device="cpu") as client:
        out = client.run(questions, model="sql", temperature=0, max_tokens=6)
        served = client._connection.call("GET", "models")["data"]
    assert [row["output"] for row in out] == answers(tuned(base, tiny_adapter(base)), questions, 6)
    assert {model["id"]: model["live_workers"] for model in served} == {"chat": 1, "sql": 1, "embed": 0}
