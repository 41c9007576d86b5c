"""As much of the GPU benchmarks as a CPU can run, so that they do not rot between GPUs."""

import copy
import itertools
import time
from importlib import import_module
from pathlib import Path

import pytest
import torch
from batchyard.engine.kernels import twins
from batchyard.engine.networks import language_head
from batchyard.engine.networks.steps import PackedStep
from support.families import DECODERS, ENCODERS

SMALL = {"gemma4_text": DECODERS["gemma4_experts"]}
DEPTH = ("model_type", "num_hidden_layers", "layer_types", "hybrid_override_pattern")


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("gpu")


def shrink(benchmark, monkeypatch, name):
    work = benchmark.WORKLOADS[name]
    shape = benchmark.SHAPES[work.shape]
    small = copy.deepcopy((DECODERS | ENCODERS | SMALL)[shape.model_type])
    settings = {key: value for key, value in small.items() if key not in DEPTH} | {"vocab_size": 30000}
    monkeypatch.setitem(benchmark.SHAPES, work.shape, shape._replace(repeats=1, settings=settings))
    work = work._replace(rows=3, own_tokens=30, new_tokens=min(work.new_tokens, 3), dtype="float32")
    monkeypatch.setitem(benchmark.WORKLOADS, name, work)
    return work


@pytest.mark.parametrize(
    "name", ["0.6B-penalties", "experts", "hybrid", "gemma4", "gpt-oss", "nemotron", "BERT-float32"]
)
def test_each_familys_workload_runs_and_is_reported(benchmark, monkeypatch, name):
    ceilings = benchmark.Ceilings(8e14, 3e12)
    assert 0.01 < ceilings.roofline_seconds(benchmark.WORKLOADS[name]) < 5
    work = shrink(benchmark, monkeypatch, name)
    timing = dict(benchmark.time_engine([name], device="cpu"))[name]
    assert [len(output) for output in timing.outputs] == [work.new_tokens or 64] * 3
    assert "roofline" in benchmark.summary(name, timing, ceilings)


def test_an_engine_that_disagrees_with_transformers_is_not_timed(benchmark, monkeypatch):
    shrink(benchmark, monkeypatch, "experts")
    forward = language_head._Given.forward
    monkeypatch.setattr(
        language_head._Given,
        "forward",
        lambda self, inputs_embeds, **_: forward(self, inputs_embeds=-inputs_embeds),
    )
    with pytest.raises(AssertionError, match="differ from transformers"):
        next(benchmark.time_engine(["experts"], device="cpu"))


@pytest.mark.parametrize("name", ["8B-reproducible", "BERT-reproducible"])
def test_a_reproducible_engine_is_timed_only_if_it_is(benchmark, monkeypatch, name):
    shrink(benchmark, monkeypatch, name)
    ((_, timing),) = benchmark.time_engine([name], device="cpu")
    assert "2.00 times as long as" in benchmark.comparison(
        name, timing, timing._replace(seconds=2 * timing.seconds)
    )
    attend = PackedStep.attend
    monkeypatch.setattr(PackedStep, "attend", lambda *given: (out := attend(*given)) + 1e-6 * len(out))
    with pytest.raises(AssertionError, match="other bits in a crowd"):
        next(benchmark.time_engine([name], device="cpu"))


def test_a_variant_is_reported_beside_the_workload_that_it_varies(benchmark, monkeypatch, capsys):
    names = ["8B-short", "8B-sampled"]
    for name in names:
        shrink(benchmark, monkeypatch, name)
    monkeypatch.setattr(benchmark, "apart", lambda _, results, names: results(names, device="cpu"))
    benchmark.run_part(benchmark.Part("engine", names, 1), 0, benchmark.Ceilings(8e14, 3e12), {})
    plain, sampled, ratio = capsys.readouterr().out.splitlines()
    assert [plain.split()[0], sampled.split()[0]] == names and ratio.endswith("times as long as 8B-short")


def test_the_plan_holds_each_workload_once_and_after_the_one_that_it_varies(benchmark):
    parts, works = [part.names for part in benchmark.PLAN if part.kind == "engine"], benchmark.WORKLOADS
    order = list(itertools.chain(*parts))
    assert sorted(order) == sorted(works)
    assert all(order.index(work.against or name) <= order.index(name) for name, work in works.items())
    for names in parts:
        assert (
            len({(w.shape, w.dtype, w.reproducible, w.shares_attention) for w in map(works.get, names)}) == 1
        )


def test_the_plan_goes_on_past_a_failure_and_names_what_has_no_time(benchmark):
    spent, plan = [], [benchmark.Part("engine", [str(seconds)], seconds) for seconds in (50, 20, 90, 40, 10)]

    def run(part):
        spent.append(part.seconds)
        if sum(spent) > 100:
            raise TimeoutError
        assert part.seconds != 20

    assert benchmark.follow(plan, 100, run, lambda: sum(spent)) == ([plan[1]], plan[2:])
    assert spent == [50, 20, 40]


def test_a_process_gives_its_results_as_they_come_and_is_ended_on_time(benchmark):
    results = benchmark.apart(time.monotonic() + 200, map, int, ["1", "2", "three"])
    assert [next(results), next(results)] == [1, 2]
    with pytest.raises(RuntimeError, match="its process failed"):
        next(results)
    with pytest.raises(TimeoutError):
        next(benchmark.apart(time.monotonic(), map, time.sleep, [200]))


def test_the_roofline_of_qwen3_8b_is_the_one_worked_out_by_hand(benchmark):
    """Prefill: 3.7 PFLOP. Decode: 1,023 steps that read 15.1 GB of weights and on average 58 GB of cache."""
    by_hand = 3.72e15 / 790e12 + 1023 * (15.1e9 + 58e9) / 4.3e12
    ours = benchmark.Ceilings(790e12, 4.3e12).roofline_seconds(benchmark.WORKLOADS["8B"])
    assert ours == pytest.approx(by_hand, rel=0.01)


@pytest.mark.parametrize("new_tokens", [1, 40, None])
def test_the_attention_benchmark_times_attention(benchmark, monkeypatch, triton_target, new_tokens):
    script = import_module("attention")
    monkeypatch.setitem(script.CASES, "small", (4, 4, 16, 2, 40, new_tokens))
    run = script.prepare(
        "small", script.Tuner(False), script.Blocks(16, 32, 4, 2), device=triton_target.device.type
    )
    torch.testing.assert_close(run(), twins.attend(*run.args[:5]), atol=0.02, rtol=0)
