"""Rows with images keep transformers' logprobs, however they are batched, cut, shared and preempted."""

import json
import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from batchyard.engine.backends import packed
from batchyard.engine.backends.graphs import Graphs
from batchyard.engine.loading.loader import describe
from batchyard.engine.model_info import EngineOptions
from batchyard.engine.requests import Request, Sampling
from batchyard.engine.scheduling.scheduler import Scheduler
from batchyard.engine.verify import verify
from batchyard.engine.vision import encoding, viewer
from batchyard.engine.vision.preparing import PictureError
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from support.engines import greedy, random_ids, reference_generation, reference_model, start_engine
from support.models import VOCAB_SIZE, tiny_model
from support.sighted import (
    LISTED,
    OTHERS,
    asking,
    drawing,
    plain_inputs,
    plain_logprobs,
    request_for,
    sighted_model,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = Sampling(6, temperature=0, logprobs=0)


def conversations():
    """Two differ only in their image, two only in their question, one has three images, and one none."""
    first, second, tall = drawing(1), drawing(2), drawing(3, (40, 100))
    return [
        asking("the river", first, "is in the north"),
        asking("the river", second, "is in the north"),
        asking("the river", first, "and there are ten of them"),
        asking(tall, "or", second, tall),
        asking("the keeper wrote"),
    ]


def assert_as_in_transformers(folder, rows, requests, results):
    for messages, request, result in zip(rows, requests, results, strict=True):
        assert list(request.token_ids) == plain_inputs(folder, messages)["input_ids"][0].tolist()
        for choice in result.choices:
            answer = choice.token_ids
            expected = plain_logprobs(folder, messages, answer[:-1])[-len(answer) :][
                range(len(answer)), answer
            ]
            np.testing.assert_allclose([entry.logprob for entry in choice.logprobs], expected, atol=1e-4)


def run_and_compare(engine, folder, rows, sampling=GREEDY):
    """No answer may hold a token that stands for an image: transformers' forward pass would want one more."""
    special = tuple((token, -100.0) for token in range(VOCAB_SIZE, engine.info.vocab_size))
    requests = [request_for(engine, messages, replace(sampling, logit_bias=special)) for messages in rows]
    results = engine.run(requests)
    assert_as_in_transformers(folder, rows, requests, results)
    return requests, results


@pytest.fixture
def chunks(monkeypatch):
    """Every chunk that is scheduled from now on."""
    seen, next_step = [], Scheduler.next_step

    def noted(scheduler):
        seen.extend(step := next_step(scheduler))
        return step

    monkeypatch.setattr(Scheduler, "next_step", noted)
    return seen


@pytest.fixture
def encoded(monkeypatch):
    """The pictures of each call of a listed tower."""
    calls, encode = [], encoding.Batched.__call__
    monkeypatch.setattr(encoding.Batched, "__call__", lambda *given: calls.append(given[1]) or encode(*given))
    return calls


@pytest.mark.parametrize("family", [*LISTED, *OTHERS])
def test_each_family_matches_with_images_that_span_chunks(family, device, chunks):
    folder = sighted_model(family)
    engine = start_engine(folder, device, max_step_tokens=12)
    assert engine.info.backend == "packed"
    chunks.clear()
    run_and_compare(engine, folder, conversations())
    cut = any(run.start < chunk.end < run.end for chunk in chunks for run in chunk.seat.runs)
    # Tokens that see one another cannot be computed apart, so the step grows.
    assert cut == (family not in ("gemma3", "gemma4"))
    assert cut == (max(chunk.end - chunk.start for chunk in chunks) == 12)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma4"])
def test_samples_keep_their_logprobs_through_preemption(family, device, monkeypatch):
    folder = sighted_model(family)
    engine = start_engine(folder, device, cache_tokens=168, max_model_len=168, max_step_tokens=40)
    engine._stepper._overlap = True
    preempted, preempt = [], Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", lambda *arguments: preempted.append(preempt(*arguments)))
    monkeypatch.setattr(Scheduler, "_likely_length", lambda _, sequence: len(sequence.tokens))
    monkeypatch.setattr(encoding, "KEPT_BYTES", 0)
    _, results = run_and_compare(engine, folder, conversations()[:3], Sampling(24, n=4, seed=1, logprobs=0))
    assert preempted
    assert all(len({choice.token_ids for choice in result.choices}) == 4 for result in results)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma4", "llava_next", "qwen2_5_vl"])
def test_the_padded_back_end_takes_images_too(family, device):
    folder = sighted_model(family)
    engine = start_engine(folder, device, backend="padded", max_step_tokens=512)
    run_and_compare(engine, folder, conversations(), Sampling(6, n=2, seed=1, logprobs=0))


@pytest.mark.parametrize("backend", ["packed", "padded"])
def test_prompt_logprobs_and_labels_see_the_image(backend):
    folder, (messages, *_) = sighted_model("qwen3_vl"), conversations()
    engine = start_engine(folder, backend=backend)
    scored = request_for(engine, messages, replace(GREEDY, prompt_logprobs=True))
    generated, labelled = engine.run([scored, request_for(engine, messages, labels=(7, 9))])
    expected, ids = plain_logprobs(folder, messages), scored.token_ids
    ours = [entry.logprob for entry in generated.prompt_logprobs]
    np.testing.assert_allclose(ours, expected[range(len(ids) - 1), ids[1:]], atol=1e-4)
    np.testing.assert_allclose(np.diff(labelled.values), expected[-1, 9] - expected[-1, 7], atol=1e-4)


def test_a_prefix_is_shared_up_to_an_image_that_differs_and_through_one_that_does_not():
    engine, opening = start_engine(sighted_model()), "the lighthouse keeper wrote that " * 8

    def cached_tokens(seed, question):
        request = request_for(engine, asking(opening, drawing(seed), question), GREEDY)
        places = np.flatnonzero(np.array(request.token_ids) == engine.info.image_token_id)
        return engine.run([request])[0].cached_tokens, places[0], places[-1]

    cached_tokens(1, "the river is in the north")
    cached, first, _ = cached_tokens(2, "the river is in the north")
    assert first - 8 < cached <= first
    cached, _, last = cached_tokens(1, "the river is in the south")
    assert cached > last - 8


def test_an_image_that_rows_share_is_encoded_once_and_with_others(encoded):
    engine = start_engine(sighted_model(), max_step_tokens=512, reproducible=False)
    rows = [asking(opening, drawing(seed)) for opening in ("a", "b", "c") for seed in range(4)]
    run_and_compare(engine, sighted_model(), rows)
    assert sum(map(len, encoded)) == 4 > len(encoded)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4"])
def test_pictures_of_unlike_sizes_go_through_the_tower_together(family, encoded):
    engine = start_engine(sighted_model(family), max_step_tokens=512, reproducible=False)
    run_and_compare(engine, sighted_model(family), conversations())
    assert max(map(len, encoded)) == 3


def test_features_are_dropped_past_their_limit(monkeypatch):
    engine = start_engine(sighted_model())
    kept = engine._stepper._runner._viewer._features._kept
    engine.run([request_for(engine, asking(drawing(0)), GREEDY)])
    monkeypatch.setattr(encoding, "KEPT_BYTES", 3 * next(iter(kept.values())).nbytes)
    engine.run([request_for(engine, asking(drawing(seed)), GREEDY) for seed in range(20)])
    assert 3 <= len(kept) <= 5


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_reproducible_rows_have_the_same_bits_in_any_batch(family, device):
    sampling, results = Sampling(6, seed=3, logprobs=3), []
    for step_tokens, together in ((512, True), (9, False)):
        engine = start_engine(
            sighted_model(family), device, dtype="bfloat16", reproducible=True, max_step_tokens=step_tokens
        )
        requests = [request_for(engine, messages, sampling) for messages in conversations()]
        batches = [requests] if together else [[replace(one, scope=str(n))] for n, one in enumerate(requests)]
        results.append([result.choices for batch in batches for result in engine.run(batch)])
    assert results[0] == results[1]


def test_steps_in_a_graphs_buffers_count_on_from_each_rows_images():
    folder = sighted_model("qwen3_vl")
    engine = start_engine(folder)
    runner = engine._stepper._runner
    with torch.inference_mode():
        runner.graphs = Graphs(runner.forward, runner.model, packed.Limits(16, 64), 64)
    run_and_compare(engine, folder, conversations())


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_text_alone_keeps_the_answers_of_transformers(family):
    folder, ids = sighted_model(family), random_ids(40)
    (result,) = start_engine(folder).run([greedy(ids)])
    assert result.choices[0].token_ids == reference_generation(folder, ids)[0]


def test_a_copy_without_its_tower_still_answers_text(tmp_path, caplog):
    folder, ids = shutil.copytree(sighted_model("qwen3_5"), tmp_path / "model"), random_ids(9)
    weights = load_file(folder / "model.safetensors")
    save_file({name: x for name, x in weights.items() if "visual" not in name}, folder / "model.safetensors")
    engine = start_engine(folder)
    assert engine.info.image_token_id is None and "it has no vision tower" in caplog.text
    expected, _ = reference_generation(sighted_model("qwen3_5"), ids)
    assert engine.run([greedy(ids)])[0].choices[0].token_ids == expected


def test_another_size_of_image_makes_another_model(tmp_path):
    folder, cpu = shutil.copytree(sighted_model(), tmp_path / "model"), torch.device("cpu")
    before = describe(EngineOptions(str(folder)), cpu).info
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps(settings | {"size": {"longest_edge": 32}}))
    after = describe(EngineOptions(str(folder)), cpu).info
    assert after.image_tokens < before.image_tokens and after.fingerprint != before.fingerprint


def test_an_unlisted_family_whose_images_differ_when_packed_runs_padded(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    folder, encode = sighted_model("llava"), encoding.OneByOne._encode
    monkeypatch.setattr(encoding.OneByOne, "_encode", lambda *given: encode(*given) / 2)
    engine = start_engine(folder)
    assert engine.info.backend == "padded" and "with an image, it differs" in caplog.text
    run_and_compare(engine, folder, conversations()[:1])
    assert start_engine(folder, backend="packed").info.image_token_id is None
    assert "takes no images on the packed back end" in caplog.text


def test_rows_that_do_not_fit_their_images_fail_alone():
    engine = start_engine(sighted_model("qwen3_vl"))
    sound = request_for(engine, asking(drawing(1)), GREEDY)
    extra = replace(sound, token_ids=(*sound.token_ids, engine.info.image_token_id))
    failed, answered = engine.run([extra, sound])
    assert "image tokens, but its images fill" in failed.message and answered.choices
    with pytest.raises(PictureError, match=r"has 2 of <\|image_pad\|> for 1 images"):
        request_for(engine, asking(drawing(1), "<|image_pad|>"))
    with pytest.raises(PictureError, match="refused an image of 900x2"):
        request_for(engine, asking(drawing(1, (900, 2))))
    (blind,) = start_engine(tiny_model()).run([Request((7, 8), GREEDY, images=sound.images)])
    assert blind.message == "this model takes no images"


def test_verify_checks_image_rows(monkeypatch):
    options = EngineOptions(str(sighted_model("gemma3")), device="cpu", dtype="float32", cache_tokens=8192)
    report = verify(options)
    assert report.passed and "2 rows had images" in report.reach
    show = viewer.Viewer.show
    monkeypatch.setattr(viewer.Viewer, "show", lambda *given: show(*given)._replace(horizons=()))
    assert not verify(options).passed


def test_smolvlm_gives_the_greedy_answers_of_transformers_alone_and_mixed(tmp_path):
    """Its processor is told to make one tile of a picture, and not 13 of a second each."""
    source = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    for path in source.iterdir():
        if path.name != "preprocessor_config.json":
            (tmp_path / path.name).symlink_to(path)
    settings = json.loads((source / "preprocessor_config.json").read_text())
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | {"size": {"longest_edge": 512}}))
    engine, question = start_engine(tmp_path, max_step_tokens=48, cache_tokens=1024), "Name the colours."
    rows = [asking(drawing(seed, (320, 240)), question) for seed in (1, 2)] + [asking(question)]
    requests = [request_for(engine, messages, Sampling(8, temperature=0)) for messages in rows]
    mixed = [result.choices[0].token_ids for result in engine.run(requests)]
    alone = [engine.run([replace(one, scope="alone")])[0].choices[0].token_ids for one in requests]
    generate = partial(reference_model(tmp_path).generate, max_new_tokens=8, do_sample=False, eos_token_id=[])
    expected = [tuple(generate(**plain_inputs(tmp_path, messages))[0, -8:].tolist()) for messages in rows]
    reference_model.cache_clear()
    assert engine.info.backend == "packed"
    assert mixed == alone == expected and len(set(expected)) == 3
