import pytest
from batchyard.engine.kernels import cpu
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.verify import verify
from support.models import tiny_model

MODELS = [("llama", "generation"), ("qwen3", "embedding"), ("llama", "reward")]


def verdicts(family, kind, dtype="float32", **arguments):
    report = verify(EngineOptions(str(tiny_model(family, kind)), device="cpu", dtype=dtype), **arguments)
    assert report.passed == all(check.verdict != "FAULT" for check in report.checks)
    return {check.name: check.verdict for check in report.checks}


@pytest.mark.parametrize(("family", "kind"), [*MODELS, ("t5", "generation")])
def test_a_sound_engine_passes(family, kind):
    assert set(verdicts(family, kind).values()) == {"ok"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "kind"), MODELS)
def test_a_planted_fault_is_found(family, kind, dtype, monkeypatch):
    monkeypatch.setattr(cpu, "rotate", lambda *_: None)
    assert "FAULT" in verdicts(family, kind, dtype).values()


def test_rounding_in_half_precision_is_a_near_tie_and_no_fault():
    found = verdicts("llama", "generation", "bfloat16", rows=[f"row {number}" for number in range(24)])
    assert found["same next token"] == "near-tie"
    assert "FAULT" not in found.values()


def test_other_input_ids_than_transformers_are_a_fault():
    def with_second_bos(engine, rows):
        return [[0, *engine.tokenizer.encode(row)] for row in rows]

    assert verdicts("bert", "reward", tokenize=with_second_bos)["same input ids"] == "FAULT"
