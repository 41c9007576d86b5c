import numpy as np
import pytest
from batchyard.engine.engine import Engine
from batchyard.engine.model_info import EngineOptions
from batchyard.workers.translation import Translator
from sentence_transformers import SentenceTransformer
from support.answers import copy_of
from support.models import tiny_model, write_modules

TEXTS = ["The River", " ten or three \n"]


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_prefix_is_pooled_and_text_is_cased_as_the_models_files_say(tmp_path, include_prompt):
    folder = copy_of(tiny_model("bert", "embedding"), tmp_path / "model")
    write_modules(folder, include_prompt=include_prompt)
    (folder / "config_sentence_transformers.json").write_text('{"prompts": {"query": "Find:"}}')
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 64, "do_lower_case": true}')
    engine = Engine.load(EngineOptions(str(folder), device="cpu", dtype="float32"))
    translator = Translator("tiny", engine.info, engine.tokenizer_files(), max_n=1)
    prepared = translator.prepare("/v1/embeddings", {"input": TEXTS, "prompt_name": "query"}, 0, "")
    reply = translator.reply(prepared, engine.run(prepared.requests))
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, prompt_name="query")
    np.testing.assert_allclose([item["embedding"] for item in reply.body["data"]], expected, atol=1e-4)
