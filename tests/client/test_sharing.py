import pytest
from batchyard.client.embedded import host_memory, sharing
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
    (wave,) = sharing.Sharing({name: EngineOptions(name, device="cpu") for name in "abc"}).waves()
    assert [model.memory_fraction for model in wave.values()] == pytest.approx([0.3] * 3)
    assert list(sharing.Sharing({}).waves()) == [{}]


def test_generators_start_last_and_have_equal_room_beside_their_weights(card):
    models = {
        "chat": options("llama", "generation"),
        "embed": options("bert", "embedding"),
        "other": options("gpt2", "generation"),
        "judge": options("llama", "reward"),
    }
    waves = sharing.Sharing(models).waves()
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
    waves = sharing.Sharing(
        {kind: options("llama", kind, memory_fraction=fraction) for kind in kinds}
    ).waves()
    next(waves)
    card["free"] -= 10**7
    assert next(waves)["generation"].memory_fraction == pytest.approx(share)


def test_models_fit_a_gpu_together_only_with_room_to_work_beside_their_weights(card):
    models = {"chat": options("llama", "generation"), "embed": options("llama", "reward")}
    together, needed = sharing.Sharing(models), 2 * 2**31 + sum(map(weight_bytes, models.values()))
    together._weights = {name: sharing.Weights(weight_bytes(model), True) for name, model in models.items()}
    for free, total, fit in [
        (needed, 2 * needed, True),
        (needed - 1, 2 * needed, False),
        (needed, needed, False),
    ]:
        together._at_first = sharing.Memory(free, total)
        assert together.all_fit() is fit
    assert sharing.Sharing({"chat": models["chat"]}).all_fit()


def test_a_host_has_only_the_memory_that_its_control_groups_leave(tmp_path, monkeypatch):
    for group, limit, used in [("", "max", 9), ("job", 5000, 1000), ("job/step", 9000, 500)]:
        (tmp_path / group).mkdir(exist_ok=True)
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text(f"anon {used}\nfile 3000\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_GROUP", tmp_path / "own")
    assert host_memory.available_bytes() == 4000
