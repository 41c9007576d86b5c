"""What a model's generation and tokenizer files set reaches a request, or its job hears that it did not."""

import pytest
from batchyard.translation import Translator
from batchyard.translation.tokenizer import Tokenizer
from support.engines import start_engine
from support.models import tiny_model
from support.recipes import edited
from support.translating import encode
from transformers import AutoTokenizer


def complete(folder, **fields):
    engine = start_engine(folder)
    translator = Translator("tiny", engine.info, engine.tokenizer_files(), max_n=1)
    body = {"prompt": "the river", "temperature": 0, "max_tokens": 30, **fields}
    prepared = translator.prepare("/v1/completions", body, 0, "")
    return translator.reply(prepared, engine.run(prepared.requests))


def test_a_checkpoints_stop_strings_end_an_answer(tmp_path):
    usual = complete(tiny_model()).body["choices"][0]["text"]
    stop = next(character for character in usual[5:] if character.isascii() and character not in usual[:5])
    folder = edited(tmp_path, tiny_model(), generation_config={"stop_strings": [stop]})
    (choice,) = complete(folder).body["choices"]
    assert (choice["text"], choice["finish_reason"]) == (usual.partition(stop)[0], "stop")
    assert complete(folder, ignore_eos=True).body["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    "setting", [{"num_beams": 4}, {"guidance_scale": 2.0}, {"token_healing": True}], ids=str
)
def test_a_search_that_we_lack_is_named_in_the_jobs_warnings(tmp_path, setting):
    remarks = complete(edited(tmp_path, tiny_model(), generation_config=setting)).remarks
    (message,) = [remark.message for remark in remarks if remark.code == "setting_not_applied"]
    assert next(iter(setting)) in message
    assert "setting_not_applied" not in {remark.code for remark in complete(tiny_model()).remarks}


@pytest.mark.parametrize(
    "setting",
    [
        {"split_special_tokens": True},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"added_tokens_decoder": {"320": {"content": "keeper wrote", "lstrip": True, "special": False}}},
        {"extra_special_tokens": ["river"]},
    ],
    ids=str,
)
def test_a_tokenizers_settings_survive_the_trip_to_the_service(tmp_path, setting):
    folder, text = (
        edited(tmp_path, tiny_model(), tokenizer_config=setting),
        "the keeper wrote <|end|> a rivere\u0301",
    )
    expected = AutoTokenizer.from_pretrained(folder).encode(text)
    ours = encode(Tokenizer(start_engine(folder).tokenizer_files()), text).token_ids
    assert ours == expected != AutoTokenizer.from_pretrained(tiny_model()).encode(text)
