"""Generation on the padded back end, whose rows leave and join a running batch, against `generate`."""

import random

import numpy as np
import pytest
import torch
import transformers
from batchyard.engine.requests import Request, Sampling
from support.engines import greedy, random_ids, reference_generation, start_engine
from support.models import VOCAB_SIZE, tiny_model


def start(folder, device="cpu", **options):
    return start_engine(folder, device, backend="padded", **{"max_step_tokens": 1024} | options)


def drain(engine):
    results = {}
    while engine.pending:
        results.update(engine.step())
    return results


def assert_is_the_reference(folder, request, result):
    tokens, logprobs = reference_generation(folder, request.token_ids, request.sampling.max_tokens)
    (choice,) = result.choices
    assert choice.token_ids == tokens
    chosen = [entry.logprob for entry in choice.logprobs]
    np.testing.assert_allclose(chosen, logprobs.max(-1).values, atol=1e-4)


def save_model(folder, family, **settings):
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "vocab_size": VOCAB_SIZE}
    shape |= {"pad_token_id": 1, "eos_token_id": 2, "initializer_range": 0.15}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(folder)


def unlike_requests(count):
    """Prompts and answers on both sides of the tiny models' window of 24."""
    rng = random.Random(0)
    lengths = [(rng.choice([1, 3, 9, 22, 23, 24, 50]), rng.choice([1, 2, 5, 11, 30])) for _ in range(count)]
    return [greedy(random_ids(prompt, n), answer, logprobs=0) for n, (prompt, answer) in enumerate(lengths)]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2", "t5", "mamba", "lfm2"])
def test_rows_that_come_and_go_at_any_step_get_generates_answers(family, device):
    folder, requests, results = tiny_model(family), unlike_requests(16), {}
    engine, aborted = start(folder, device, max_sequences=4), set()
    for key, request in enumerate(requests):
        engine.add(key, request, urgent=key % 5 == 4)
        for _ in range(key % 4):
            results.update(engine.step())
            assert engine.stats().running <= 4
        if key % 6 == 5:
            aborted.add(min(set(range(key + 1)) - results.keys() - aborted, default=None))
            for unwanted in aborted:
                engine.abort(unwanted)
    results |= drain(engine)
    assert results.keys() == set(range(16)) - aborted
    for key, result in results.items():
        assert_is_the_reference(folder, requests[key], result)


@pytest.mark.parametrize(
    ("family", "order"), [("llama", [1, 0]), ("gemma2", [1, 0]), ("t5", [0, 1]), ("lfm2", [0, 1])]
)
def test_a_short_row_passes_a_long_one_where_the_cache_allows_it(family, order):
    engine = start(tiny_model(family))
    engine.add(0, greedy(random_ids(40), 20))
    engine.step()
    engine.add(1, greedy(random_ids(5), 3))
    assert list(drain(engine)) == order


def test_a_row_that_has_ended_costs_the_others_no_row_and_no_column():
    engine, masks = start(tiny_model()), []
    engine._stepper._model.register_forward_pre_hook(
        lambda _, __, inputs: masks.append(tuple(inputs["attention_mask"].shape)), with_kwargs=True
    )
    engine.add(0, greedy(random_ids(5), 4))
    engine.add(1, greedy(random_ids(100), 2))
    drain(engine)
    assert masks == [(1, 5), (1, 6), (1, 100), (2, 101), (1, 8)]


def test_a_long_prompt_is_not_padded_into_a_full_batch_and_is_not_passed_over():
    engine = start(tiny_model(), max_step_tokens=100)
    for key in range(4):
        engine.add(key, greedy(random_ids(5, key), 6))
    engine.step()
    engine.add(4, greedy(random_ids(300), 1))
    engine.add(5, greedy(random_ids(5, 5), 1))
    assert list(drain(engine)) == [0, 1, 2, 3, 4, 5]


def test_rows_that_end_at_once_do_not_hold_up_a_running_one():
    engine = start(tiny_model(), max_sequences=2)
    engine.add(0, greedy(random_ids(5), 3))
    for key in range(1, 9):
        engine.add(key, greedy(random_ids(50, key), 1))
    assert list(drain(engine)).index(0) < 3


@pytest.mark.parametrize("failing_pass", range(1, 8))
def test_running_out_of_memory_while_rows_join_changes_no_answer(failing_pass):
    sampled = Request(random_ids(12), Sampling(7, temperature=1.0, n=2, seed=3))
    requests = [greedy(random_ids(12, 1), 9), sampled, greedy(random_ids(30), 6), greedy(random_ids(60), 4)]
    folder, passes = tiny_model("gemma2"), []
    expected = start(folder, max_sequences=1).run(requests)
    engine = start(folder)

    def fail_once(*_):
        passes.append(None)
        if len(passes) == failing_pass:
            raise torch.OutOfMemoryError

    engine._stepper._model.model.layers[1].register_forward_pre_hook(fail_once)
    for key, request in enumerate(requests):
        engine.add(key, request)
    results = drain(engine)
    assert engine.stats().capacity < 16
    assert [results[key].choices for key in range(4)] == [result.choices for result in expected]


@pytest.mark.parametrize("family", ["phi3", "phimoe", "llama"])
def test_an_answer_that_passes_longropes_short_length_is_generates(family, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    settings = {
        "phi3": {"original_max_position_embeddings": 32},
        "phimoe": {
            "num_local_experts": 4,
            "rope_parameters": rope | {"short_mscale": 1.0, "long_mscale": 1.5},
        },
    }.get(family, {})
    save_model(tmp_path, family, **{"rope_parameters": rope} | settings)
    lengths = [(10, 8), (28, 10), (28, 2), (32, 4), (33, 4), (40, 4)]
    requests = [greedy(random_ids(prompt, answer), answer, logprobs=0) for prompt, answer in lengths]
    for request, result in zip(requests, start(tmp_path).run(requests), strict=True):
        assert_is_the_reference(tmp_path, request, result)


def test_a_model_whose_convolution_reads_padding_is_given_none(tmp_path):
    save_model(tmp_path, "recurrent_gemma", block_types=["recurrent", "attention"], w_init_variance_scale=1.0)
    requests = [greedy(random_ids(length), 4, logprobs=0) for length in (3, 6, 6, 9)]
    for request, result in zip(requests, start(tmp_path).run(requests), strict=True):
        assert_is_the_reference(tmp_path, request, result)
