import pytest
from batchyard.client.embedded import sharing
from batchyard.engine.model_info import EngineOptions
from safetensors.torch import load_file
from support.models import tiny_model


def options(family, kind, **flags):
    return EngineOptions(str(tiny_model(family, kind)), **flags)


def weight_bytes(model):
    return sum(weight.nbytes for weight in load_file(f"{model.model}/model.safetensors").values())


@pytest.fixture
def card(monkeypatch):
    """Stands in for a GPU, whose free memory the test sets."""
    memory = {"free": 10**8, "total": 10**8}
    monkeypatch.setattr(sharing, "_is_gpu", lambda _: True)
    monkeypatch.setattr(sharing, "_measure", lambda _: sharing.Memory(**memory))
    return memory


def test_on_a_cpu_all_start_at_once_with_equal_shares():
    (wave,) = sharing.in_waves({name: EngineOptions(name, device="cpu") for name in "abc"})
    assert [model.memory_fraction for model in wave.values()] == pytest.approx([0.3] * 3)
    assert list(sharing.in_waves({})) == [{}]


def test_generators_start_last_and_have_equal_room_beside_their_weights(card):
    models = {
        "chat": options("llama", "generation"),
        "embed": options("bert", "embedding"),
        "other": options("gpt2", "generation"),
        "judge": options("llama", "reward"),
    }
    waves = sharing.in_waves(models)
    assert next(waves) == {name: models[name] for name in ("embed", "judge")}
    card["free"] -= 2 * 10**7
    (last,) = waves
    shares = {name: model.memory_fraction * card["total"] for name, model in last.items()}
    assert sum(shares.values()) == pytest.approx(7 * 10**7)
    larger = weight_bytes(models["chat"]) - weight_bytes(models["other"])
    assert larger and shares["chat"] - shares["other"] == pytest.approx(larger)


@pytest.mark.parametrize(("fraction", "share"), [(0.3, 0.2), (0.9, 0.4)])
def test_another_programs_memory_is_not_counted_as_ours_or_as_free(card, fraction, share):
    card["free"] //= 2
    kinds = ("generation", "reward")
    waves = sharing.in_waves({kind: options("llama", kind, memory_fraction=fraction) for kind in kinds})
    next(waves)
    card["free"] -= 10**7
    assert next(waves)["generation"].memory_fraction == pytest.approx(share)
