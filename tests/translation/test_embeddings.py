"""Whatever sentence-transformers saves gives the vector of its `encode`, or is refused by name."""

import json

import numpy as np
import pytest
import torch
from batchyard.engine.model_info import ModelError
from batchyard.translation import Translator
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules as st
from support.engines import start_engine
from support.models import CHAT_TEMPLATE, tiny_model, write_modules
from support.recipes import edited, merge, saved, with_template

TEXTS = ["The River", " ten or three \n", "ΟΔΟΣ </s> the lighthouse keeper wrote " * 3]
PROMPTS = {"query": "Find: ", "document": "Keep: "}
PARTS_TEMPLATE = CHAT_TEMPLATE.replace("message.content", "message.content[0].text")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def embed(folder, texts=TEXTS, options=None, **fields):
    engine = start_engine(folder, **options or {})
    translator = Translator("tiny", engine.info, engine.tokenizer_files(), max_n=1)
    prepared = translator.prepare("/v1/embeddings", {"input": texts, **fields}, 0, "")
    reply = translator.reply(prepared, engine.run(prepared.requests))
    return np.frombuffer(reply.vectors, "<f4").reshape(len(reply.body["data"]), -1)


def assert_encodes(folder, options=None, method="encode", texts=TEXTS, **fields):
    encode = getattr(SentenceTransformer(str(folder), device="cpu"), method)
    expected = encode(texts, prompt_name=fields.get("prompt_name"), batch_size=1)
    np.testing.assert_allclose(embed(folder, texts, options, **fields), expected, atol=1e-4)


def transformer(family="bert", **settings):
    return st.Transformer(str(tiny_model(family, "embedding")), **settings)


def assembled(tmp_path, *modules, **settings):
    return saved(tmp_path, SentenceTransformer(modules=modules, device="cpu", **settings))


def reading(output, name="token_embeddings"):
    return {
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "module_output_name": name,
    }


def layer_norm(size):
    module = st.LayerNorm(size)
    torch.nn.init.normal_(module.norm.weight)
    return module


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_prefix_is_pooled_and_text_is_cased_as_the_models_files_say(tmp_path, include_prompt):
    folder = edited(
        tmp_path,
        tiny_model("bert", "embedding"),
        config_sentence_transformers={"prompts": {"query": "Find:"}},
        sentence_bert_config={"max_seq_length": 128, "do_lower_case": True},
    )
    write_modules(folder, include_prompt=include_prompt)
    assert_encodes(folder, prompt_name="query")


@pytest.mark.parametrize("backend", ["packed", "padded"])
@pytest.mark.parametrize("template", [CHAT_TEMPLATE, PARTS_TEMPLATE], ids=["flat", "structured"])
def test_a_chat_decoder_embeds_its_text_as_a_message(tmp_path, template, backend):
    plain = with_template(tmp_path, tiny_model("llama", adds_bos=True), "{{ bos_token }}" + template)
    folder = saved(tmp_path, SentenceTransformer(str(plain), device="cpu", prompts=PROMPTS))
    assert "message" in json.loads((folder / "sentence_bert_config.json").read_text())["modality_config"]
    assert_encodes(folder, {"backend": backend})
    assert_encodes(folder, {"backend": backend}, prompt_name="query")
    assert_encodes(plain, {"backend": backend, "kind": "embedding"})


def test_a_plain_decoder_that_is_not_causal_is_pooled_by_the_mean(tmp_path):
    assert_encodes(edited(tmp_path, tiny_model(), config={"is_causal": False}), {"kind": "embedding"})


@pytest.mark.parametrize(
    "settings",
    [
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {"tone": "dry"},
        {"max_length": 30},
        {"max_length": 30, "restore_suffix": False},
        {"max_length": 30, "add_generation_prompt": True},
        {"chat_template": "<|start|>{{ messages[-1].content }}<|end|>"},
    ],
    ids=str,
)
def test_a_templates_saved_arguments_are_applied(tmp_path, settings):
    source = with_template(tmp_path, tiny_model("qwen3"), "{{ tone }}" + CHAT_TEMPLATE)
    body = st.Transformer(str(source), processing_kwargs={"chat_template": settings})
    folder = assembled(tmp_path, body, st.Pooling(64, "mean", include_prompt=False), prompts=PROMPTS)
    assert_encodes(folder, truncate="right", prompt_name="query")


def test_a_message_cut_on_the_left_keeps_its_template(tmp_path):
    folder = assembled(tmp_path, transformer("qwen3"), st.Pooling(64, "lasttoken"))
    whole = start_engine(folder).tokenizer.apply_chat_template([{"role": "user", "content": "north"}])
    cut = embed(folder, ["ten\nthree\nnorth"], {"max_model_len": len(whole["input_ids"])}, truncate="left")
    np.testing.assert_allclose(cut, embed(folder, ["north"]), atol=1e-5)


@pytest.mark.parametrize(
    "modules",
    [
        pytest.param(lambda: [st.Pooling(64), st.Dense(64, 64, use_residual=True)], id="residual"),
        pytest.param(lambda: [st.Pooling(64), st.Dense(64, 9, False, use_residual=True)], id="projected"),
        pytest.param(lambda: [st.Pooling(64), st.Dense(64, 9, activation_function=torch.nn.PReLU(init=0.7))]),
        pytest.param(lambda: [st.Pooling(64), st.Dropout(), layer_norm(64), st.Normalize()], id="layer norm"),
        pytest.param(
            lambda: [st.Dense(64, 9, module_input_name="token_embeddings"), st.Pooling(9, ("max", "mean"))],
            id="dense on tokens",
        ),
        pytest.param(lambda: [st.Normalize("token_embeddings"), st.Pooling(64)], id="normalize on tokens"),
        pytest.param(lambda: [st.Pooling(64), st.Normalize("token_embeddings")], id="normalize, unread"),
        pytest.param(
            lambda: [st.Dense(64, 9, module_input_name="token_embeddings"), st.Pooling(9, "lasttoken")],
            id="dense on the last token",
        ),
        pytest.param(
            lambda: [
                st.Pooling(64),
                st.Dense(64, 9, module_output_name="inner"),
                st.Normalize(),
                st.Dense(9, 5, module_input_name="inner", module_output_name="sentence_embedding"),
            ],
            id="named values",
        ),
    ],
)
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_modules_are_applied_to_the_values_that_they_name(tmp_path, family, modules):
    assert_encodes(assembled(tmp_path, transformer(family), *modules()))


def test_another_output_of_the_forward_pass_is_read(tmp_path):
    inner = transformer(**reading(["hidden_states", -2]))
    assert_encodes(assembled(tmp_path / "inner", inner, st.Pooling(64)))
    pooled = transformer(**reading("pooler_output", "sentence_embedding"))
    assert_encodes(assembled(tmp_path / "pooled", pooled, st.Normalize()))


def test_saved_vectors_are_as_short_as_truncate_dim(tmp_path):
    folder = assembled(tmp_path, transformer(), st.Pooling(64), st.Normalize(), truncate_dim=10)
    assert_encodes(folder)
    assert start_engine(folder).info.output_size == 10


@pytest.mark.parametrize(
    "settings",
    [
        {"config_args": {"layer_norm_eps": 0.5, "trust_remote_code": True}},
        {"tokenizer_args": {"split_special_tokens": True}},
        {"processor_kwargs": {"model_max_length": 20}, "max_seq_length": 30},
        {"processing_kwargs": {"text": {"add_special_tokens": False}}},
        {"processing_kwargs": {"common": {"max_length": 20}}},
    ],
    ids=str,
)
def test_the_transformers_saved_arguments_are_applied(tmp_path, settings):
    usual = tiny_model("bert", "embedding")
    folder = edited(tmp_path, usual, sentence_bert_config=settings)
    assert_encodes(folder, truncate="right")
    assert np.abs(embed(folder, truncate="right") - embed(usual)).max() > 1e-3


def test_the_oldest_layout_is_read(tmp_path):
    folder = tmp_path / "old"
    inner = edited(
        folder, tiny_model("bert", "embedding"), "0_BERT", sentence_roberta_config={"do_lower_case": True}
    )
    write_modules(folder)
    listing = folder / "modules.json"
    listing.write_text(listing.read_text().replace('"path": ""', f'"path": "{inner.name}"'))
    assert_encodes(folder)


@pytest.mark.parametrize("towers", [1, 2])
def test_each_route_of_a_router_can_be_served(tmp_path, towers):
    if towers == 1:
        router = st.Router.for_query_document([st.Dense(64, 8)], [st.Dense(64, 8), st.Normalize()])
        modules = [transformer(query_length=20), st.Pooling(64), router]
    else:
        routes = {
            "short": [transformer(), st.Pooling(64)],
            "long": [transformer("qwen3"), st.Pooling(64, "max")],
        }
        mappings = {("query", None): "short", (None, "text"): "long"}
        modules = [st.Router(routes, route_mappings=mappings), st.Normalize()]
    folder = assembled(tmp_path, *modules, prompts=PROMPTS)
    assert_encodes(folder)
    for route in ("query", "document"):
        assert_encodes(folder, {"route": route}, f"encode_{route}", truncate="right")
    assert len({start_engine(folder, route=route).info.fingerprint for route in ("query", "document")}) == 2


def test_a_route_reaches_the_template_as_its_task(tmp_path):
    source = with_template(tmp_path, tiny_model("qwen3"), "{{ task }}" + CHAT_TEMPLATE)
    assert_encodes(saved(tmp_path, SentenceTransformer(str(source))), {"route": "query"}, "encode_query")


def test_a_route_that_is_missing_or_not_there_is_asked_for(tmp_path):
    router = st.Router({"north": [st.Normalize()], "south": [st.Dense(64, 8)]}, allow_empty_key=False)
    folder = assembled(tmp_path, transformer(), st.Pooling(64), router)
    for route in (None, "east"):
        with pytest.raises(ModelError, match="--route north or south"):
            start_engine(folder, route=route)
    with pytest.raises(ModelError, match="no route east"):
        start_engine(tiny_model("bert", "embedding"), route="east")


@pytest.mark.parametrize(
    ("file", "changes", "name"),
    [
        ("sentence_bert_config", {"transformer_task": "fill-mask"}, "transformer_task fill-mask"),
        ("sentence_bert_config", {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        ("sentence_bert_config", {"newer_setting": 1}, "newer_setting"),
        ("sentence_bert_config", {"model_args": {"variant": "small"}}, "variant"),
        ("sentence_bert_config", {"processing_kwargs": {"text": {"text_pair": "x"}}}, "text_pair"),
        (
            "sentence_bert_config",
            {"modality_config": {"text": {"method": "get_text_features"}}},
            "get_text_f",
        ),
        ("sentence_bert_config", reading("attentions"), "method_output_name attentions"),
        ("sentence_bert_config", {"modality_config": {"message": {"method": "forward"}}}, "--chat-template"),
        ("config_sentence_transformers", {"model_type": "SparseEncoder"}, "model_type SparseEncoder"),
        ("config_sentence_transformers", {"default_prompt_name": "title"}, "default_prompt_name"),
        ("config_sentence_transformers", {"requirements": {"transformers": ">=99"}}, "transformers>=99"),
        ("1_Pooling/config", {"pooling_mode": "median"}, "median in the pooling_mode"),
        ("1_Pooling/config", {"skip_padding": False}, "skip_padding"),
        ("2_Dense/config", {"activation_function": "own.Swish"}, "activation_function own.Swish"),
        ("2_Dense/config", {"bias": False}, "linear.bias"),
        ("2_Dense/config", {"module_input_name": "other"}, "makes the other"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(tmp_path, file, changes, name):
    folder = assembled(tmp_path, transformer(), st.Pooling(64), st.Dense(64, 8))
    merge(folder / f"{file}.json", changes)
    with pytest.raises(ModelError, match=name):
        start_engine(folder)


def test_a_model_with_no_transformer_is_refused_by_its_module(tmp_path):
    static = st.StaticEmbedding(start_engine(tiny_model()).tokenizer, embedding_dim=8)
    with pytest.raises(ModelError, match="module StaticEmbedding"):
        start_engine(assembled(tmp_path, static))
