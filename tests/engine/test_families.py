"""Each family keeps transformers' logprobs when rows share, branch and are preempted."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch
from batchyard.engine.backends import packed, readers
from batchyard.engine.kernels import cpu
from batchyard.engine.loading import loader
from batchyard.engine.model_info import ModelError
from batchyard.engine.requests import Request, Sampling
from batchyard.engine.scheduling.scheduler import Scheduler
from support.engines import greedy, random_ids, reference_generation, reference_logprobs, start_engine
from support.families import DECODERS, WRAPPERS
from support.models import tiny_model


def assert_has_the_reference_logprobs(folder, prompt, choice):
    """Phi-3 reads a row by the length that it had at the time, so each of its tokens takes a pass."""
    ids, answer = (*prompt, *choice.token_ids[:-1]), choice.token_ids
    if "phi3" in folder.name:
        rows = torch.stack(
            [reference_logprobs(folder, ids[: len(prompt) + at])[-1] for at in range(len(answer))]
        )
    else:
        rows = reference_logprobs(folder, ids)[len(prompt) - 1 :]
    expected = rows[range(len(answer)), answer]
    np.testing.assert_allclose([entry.logprob for entry in choice.logprobs], expected, atol=1e-4)


@pytest.mark.parametrize("family", [*DECODERS, *WRAPPERS])
def test_samples_on_a_shared_prefix_keep_their_logprobs_through_preemption(family, device, monkeypatch):
    folder = tiny_model(family)
    engine = start_engine(folder, device, cache_tokens=136, max_model_len=136, backend="packed")
    engine._stepper._overlap = True
    preempted, preempt = [], Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", lambda *arguments: preempted.append(preempt(*arguments)))
    monkeypatch.setattr(Scheduler, "_likely_length", lambda _, sequence: len(sequence.tokens))
    prompts = [random_ids(70) + random_ids(length) for length in (1, 25)] + [(9, 4, 9)]
    results = engine.run([Request(ids, Sampling(20, n=4, seed=1, logprobs=0)) for ids in prompts])
    assert preempted
    assert max(result.cached_tokens for result in results) == 64
    for prompt, result in zip(prompts, results, strict=True):
        assert len({choice.token_ids for choice in result.choices}) == 4
        for choice in result.choices:
            assert_has_the_reference_logprobs(folder, prompt, choice)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "gemma4_edge", "gpt_oss", "phi3"])
def test_prompt_logprobs_are_the_plain_forward_passes(family):
    folder, prompts = tiny_model(family), [random_ids(90) + random_ids(9, seed) for seed in range(2)]
    results = start_engine(folder).run([greedy(ids, 9, logprobs=0, prompt_logprobs=True) for ids in prompts])
    for ids, result in zip(prompts, results, strict=True):
        expected = reference_logprobs(folder, ids)[range(len(ids) - 1), ids[1:]]
        np.testing.assert_allclose([entry.logprob for entry in result.prompt_logprobs], expected, atol=1e-4)


def test_experts_and_states_run_in_a_whole_model_on_each_set_of_kernels(target, caplog):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder, ids = tiny_model("qwen3_5_moe_text", **layers), random_ids(9)
    engine = start_engine(folder, target.device.type, target.kernels, max_step_tokens=8, max_model_len=12)
    assert engine.run([greedy(ids, 3)])[0].choices[0].token_ids == reference_generation(folder, ids, 3)[0]
    assert "the kernel `" not in caplog.text


def test_windows_let_a_row_be_longer_than_the_cache():
    folder, ids = tiny_model("mistral"), random_ids(400)
    (result,) = start_engine(folder, cache_tokens=128).run([greedy(ids)])
    assert result.choices[0].token_ids == reference_generation(folder, ids)[0]


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("lfm2", {}, "convolutional layer"),
        ("mamba", {}, "convolutional layer"),
        ("nemotron_h", {"time_step_limit": (0.1, 0.5)}, "time_step_limit"),
        ("qwen3_moe", {"hidden_act": "relu"}, "its experts"),
    ],
)
def test_what_we_do_not_understand_runs_padded_and_says_why(family, settings, reason, caplog):
    caplog.set_level(logging.INFO)
    folder, ids = tiny_model(family, **settings), random_ids(9)
    engine = start_engine(folder)
    assert engine.info.backend == "padded" and reason in caplog.text
    assert engine.run([greedy(ids)])[0].choices[0].token_ids == reference_generation(folder, ids)[0]
    with pytest.raises(ModelError, match=reason):
        start_engine(folder, backend="packed")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_unlisted_decoder_runs_packed_only_if_it_matches_its_plain_forward_pass(
    dtype, monkeypatch, caplog
):
    folder, language_head = tiny_model("granite"), readers.language_head
    assert start_engine(folder, dtype=dtype).info.backend == "packed"

    def head_that_misses_the_scale(model, kernels):
        model.config.logits_scaling = 3.0
        return language_head(model, kernels)

    monkeypatch.setattr(readers, "language_head", head_that_misses_the_scale)
    assert start_engine(folder, dtype=dtype).info.backend == "padded"
    assert "differs from its plain forward pass" in caplog.text


def test_an_attention_argument_that_we_do_not_know_is_refused_by_name(monkeypatch):
    from transformers.models.olmo2.modeling_olmo2 import Olmo2Attention

    forward = Olmo2Attention.forward
    monkeypatch.setattr(Olmo2Attention, "forward", lambda *given, **named: forward(*given, **named, warp=2.0))
    with pytest.raises(ModelError, match="its attention takes warp"):
        start_engine(tiny_model("olmo2"), backend="packed")


def halved(kernel):
    return lambda *arguments: kernel(*arguments) / 2


def broken(kernel):
    def launch(*_, **__):
        raise RuntimeError("no compiler")

    return launch


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *[(name, halved) for name in ("attend", "recur", "convolve", "normalize", "normalize_gated")],
        *[(name, broken) for name in ("store", "choose", "linear")],
        ("experts", lambda kernel: lambda weights, how: halved(kernel(weights, how))),
    ],
)
def test_a_faulty_kernel_gives_way_to_its_twin_before_any_row_runs(name, fault, monkeypatch, caplog):
    monkeypatch.setattr(cpu, name, fault(getattr(cpu, name)))
    folder, ids = tiny_model("qwen3_5_moe_text"), random_ids(20)
    engine = start_engine(folder)
    assert f"the kernel `{name}`" in caplog.text
    assert engine.run([greedy(ids)])[0].choices[0].token_ids == reference_generation(folder, ids)[0]


def test_graphs_that_give_other_results_are_dropped(caplog):
    engine = start_engine(tiny_model())
    runner, room = engine._stepper._runner, packed.Room(engine._stepper._scheduler.cache.pages.count, 0)

    def capture_stale_buffers(graphs):
        graphs._steps = {size: step().clone for size, step in graphs._steps.items()}

    with torch.inference_mode():
        packed.add_graphs(runner, room, packed.Limits(16, 64), engine.info, capture_stale_buffers)
    assert runner.graphs is None and "whose results differ" in caplog.text


@pytest.mark.parametrize("stated", ["in the text's configuration", "nowhere"])
def test_the_number_type_is_the_one_that_transformers_chooses(stated, tmp_path, monkeypatch):
    from transformers import AutoModelForImageTextToText

    folder = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "model")
    AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    for part in (config, config["text_config"]) if stated == "nowhere" else (config,):
        del part["dtype"]
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(
        loader, "default_dtype", lambda stored, _: str(stored or torch.float32).removeprefix("torch.")
    )
    assert start_engine(folder, dtype=None).info.dtype == "bfloat16"
