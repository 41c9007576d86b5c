"""A reranker gives the scores of sentence-transformers' `predict`, before their activation."""

import numpy as np
import pytest
import torch
from batchyard.engine.model_info import ModelError
from batchyard.protocol.errors import RequestError
from batchyard.translation import Translator
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules as st
from support.engines import start_engine
from support.models import CHAT_TEMPLATE, tiny_model
from support.recipes import PAIR_TEMPLATE, edited, merge, saved, with_template, yes_no_model

QUERY = "Where is the river?"
DOCUMENTS = ["In the north.", "There are ten of them.", "the lighthouse keeper wrote that " * 6]
PROMPTS = {"strict": "Be strict. ", "kind": "Be kind. "}
BACKENDS = pytest.mark.parametrize("backend", ["packed", "padded"])


def served(folder, **options):
    engine = start_engine(folder, **options)
    translator = Translator("tiny", engine.info, engine.tokenizer_files(), max_n=1)

    def post(endpoint, **body):
        prepared = translator.prepare(endpoint, body, 0, "")
        return translator.reply(prepared, engine.run(prepared.requests)).body

    return post


def assert_predicts(folder, options=None, **fields):
    expected = CrossEncoder(str(folder), device="cpu").predict(
        [(QUERY, document) for document in DOCUMENTS],
        prompt_name=fields.get("prompt_name"),
        activation_fn=torch.nn.Identity(),
        batch_size=1,
    )
    assert np.ptp(expected) > 0.01
    post = served(folder, **options or {})
    ranked = post("/v1/rerank", query=QUERY, documents=DOCUMENTS, **fields)["results"]
    scores = {entry["index"]: entry["relevance_score"] for entry in ranked}
    np.testing.assert_allclose([scores[index] for index in range(3)], expected, atol=1e-4)
    rewards = post("/v1/rewards", prompt=QUERY, responses=DOCUMENTS, **fields)["data"]
    np.testing.assert_allclose([entry["score"] for entry in rewards], expected, atol=1e-4)


@pytest.mark.parametrize("content", ["m.content", "m.content[0].text"])
def test_a_classifiers_template_gets_the_roles_query_and_document(tmp_path, content):
    plain = with_template(
        tmp_path, tiny_model("qwen3", "reward"), PAIR_TEMPLATE.replace("m.content", content)
    )
    assert_predicts(plain)
    folder = saved(tmp_path, CrossEncoder(str(plain), prompts=PROMPTS, default_prompt_name="strict"))
    assert_predicts(folder)
    assert_predicts(folder, prompt_name="kind")


@BACKENDS
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_causal_model_is_scored_by_yes_and_no(tmp_path, family, backend):
    plain = yes_no_model(tmp_path, family)
    merge(plain / "config.json", {"attn_implementation": "eager"})  # or transformers drops Gemma's softcap
    assert_predicts(plain, {"kind": "reward", "backend": backend})
    assert_predicts(saved(tmp_path, CrossEncoder(str(plain))), {"backend": backend})


@BACKENDS
def test_a_causal_model_is_scored_by_one_token_of_a_tied_head(tmp_path, backend):
    source = with_template(tmp_path, tiny_model("qwen3", tie_word_embeddings=True), PAIR_TEMPLATE)
    modules = [st.Transformer(str(source), transformer_task="text-generation"), LogitScore(77)]
    folder = saved(tmp_path, CrossEncoder(modules=modules))
    assert_predicts(folder, {"backend": backend})
    assert start_engine(folder, kind="generation").info.kind == "generation"


def test_a_cut_pair_keeps_the_end_of_its_template(tmp_path):
    folder = saved(tmp_path, CrossEncoder(str(yes_no_model(tmp_path)), max_length=85))
    assert_predicts(folder, truncate="right")
    with pytest.raises(RequestError, match="takes 85"):
        assert_predicts(folder)


@BACKENDS
def test_a_head_made_of_modules_is_applied(tmp_path, backend):
    torch.manual_seed(0)
    head = [st.Dense(64, 16), st.LayerNorm(16), st.Dense(16, 1, True, None, module_output_name="scores")]
    modules = [st.Transformer(str(tiny_model("bert", "embedding"))), st.Pooling(64, "cls"), *head]
    folder = saved(tmp_path, CrossEncoder(modules=modules, prompts=PROMPTS, default_prompt_name="kind"))
    assert_predicts(folder, {"backend": backend})


def test_a_module_after_a_classifiers_own_head_is_applied(tmp_path):
    torch.manual_seed(0)
    body = st.Transformer(
        str(tiny_model("bert", "reward", num_labels=3)), transformer_task="sequence-classification"
    )
    assert_predicts(saved(tmp_path, CrossEncoder(modules=[body, st.Dense(3, 1, module_input_name="scores")])))


def test_a_cross_encoders_files_decide_between_a_pair_and_messages(tmp_path):
    folder = saved(tmp_path, CrossEncoder(str(tiny_model("llama", "reward"))))
    assert_predicts(folder)
    bare = {"modality_config": {"text": {"method": "forward", "method_output_name": "logits"}}}
    assert_predicts(edited(tmp_path, folder, sentence_bert_config=bare))


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, CHAT_TEMPLATE.replace(".role", ".role | capitalize")])
def test_a_chat_template_that_prints_any_role_still_gets_a_conversation(tmp_path, template):
    post = served(with_template(tmp_path, tiny_model("llama", "reward"), template))
    turns = [{"role": "user", "content": QUERY}, {"role": "assistant", "content": DOCUMENTS[0]}]
    paired = post("/v1/rewards", prompt=QUERY, responses=DOCUMENTS[:1])["data"][0]["score"]
    assert paired == pytest.approx(post("/v1/rewards", messages=turns)["data"][0]["score"], abs=1e-5)


def test_a_template_that_drops_the_document_is_refused(tmp_path):
    folder = saved(tmp_path, CrossEncoder(str(yes_no_model(tmp_path))))
    with pytest.raises(ModelError, match="drops the role query or document"):
        start_engine(folder, chat_template=PAIR_TEMPLATE.replace("'document'", "'passage'"))


def test_a_causal_model_without_yes_and_no_is_refused():
    with pytest.raises(ModelError, match='no tokens "yes" and "no"'):
        start_engine(tiny_model(), kind="reward", chat_template=PAIR_TEMPLATE)
