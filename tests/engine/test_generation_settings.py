"""A checkpoint's generation settings act as they do in transformers' `generate`."""

from collections import Counter

import pytest
import torch
import transformers
from batchyard.engine.requests import Request, Sampling
from support.engines import greedy, random_ids, reference_model, start_engine
from support.models import EOS, tiny_model
from support.recipes import edited

ENDS = frozenset({EOS})


def with_settings(tmp_path, family, settings):
    return edited(tmp_path, tiny_model(family), generation_config={"_from_model_config": False} | settings)


def answer(folder, prompt):
    request = greedy(prompt, 30, model_rules=True, stop_token_ids=ENDS, repetition_penalty=1.2)
    return list(start_engine(folder).run([request])[0].choices[0].token_ids)


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(
    "setting",
    [
        lambda usual: {"sequence_bias": [[[usual[0], 77], 30.0], [[usual[0]], 0.5]]},
        lambda usual: {"encoder_repetition_penalty": 3.0},
        lambda usual: {"exponential_decay_length_penalty": [3, 1.5]},
        lambda usual: {"watermarking_config": {"bias": 4.0, "seeding_scheme": "lefthash"}},
    ],
)
def test_settings_that_shift_logits_give_the_tokens_of_generate(tmp_path, family, setting):
    prompt = random_ids(40)
    usual = answer(tiny_model(family), prompt)
    folder = with_settings(tmp_path, family, setting(usual))
    theirs = reference_model(folder).generate(
        torch.tensor([prompt]), max_new_tokens=30, repetition_penalty=1.2
    )
    assert answer(folder, prompt) == theirs[0, 1 if family == "t5" else len(prompt) :].tolist() != usual


def test_a_decoder_that_has_read_one_token_is_forced_to_its_bos(tmp_path):
    folder = with_settings(tmp_path, "llama", {"forced_bos_token_id": 77})
    assert answer(folder, (9,))[0] == 77
    assert answer(folder, (9, 10)) == answer(tiny_model(), (9, 10))


@pytest.mark.parametrize(
    "setting", [{"typical_p": 0.3}, {"epsilon_cutoff": 0.04}, {"eta_cutoff": 0.04}, {"top_h": 0.5}], ids=str
)
def test_settings_that_cut_off_tokens_leave_the_distribution_of_generate(tmp_path, setting):
    folder = with_settings(tmp_path, "llama", {"do_sample": True} | setting)
    prompt, knobs, draws = random_ids(9), {"temperature": 0.8, "top_k": 30, "top_p": 0.95}, 600
    theirs = reference_model(folder).generate(
        torch.tensor([prompt]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **knobs
    )
    expected = theirs.scores[0][0].softmax(-1)
    requests = [
        Request(prompt, Sampling(1, n=10, seed=seed, model_rules=True, **knobs)) for seed in range(60)
    ]
    drawn = Counter(
        choice.token_ids[0] for result in start_engine(folder).run(requests) for choice in result.choices
    )
    assert set(drawn) == set(expected.nonzero()[:, 0].tolist()) and 1 < len(drawn) < 20
    assert max(abs(count / draws - expected[token]) for token, count in drawn.items()) < 0.06


def test_an_older_checkpoint_keeps_its_settings_in_config_json(tmp_path):
    folder = edited(tmp_path, tiny_model(), config={"do_sample": True, "top_k": 7, "repetition_penalty": 1.4})
    (folder / "generation_config.json").unlink()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).generation_config
    expected = {"top_k": theirs.top_k, "repetition_penalty": theirs.repetition_penalty}
    assert start_engine(folder).info.sampling_defaults == expected == {"top_k": 7, "repetition_penalty": 1.4}


def test_a_template_that_is_kept_with_the_processor_is_used(tmp_path):
    folder = edited(tmp_path, tiny_model(), chat_template={"chat_template": "Say {{ messages[0].content }}"})
    (folder / "chat_template.jinja").unlink()
    engine = start_engine(folder)
    assert engine.info.template_hash and engine.tokenizer.chat_template.startswith("Say")
