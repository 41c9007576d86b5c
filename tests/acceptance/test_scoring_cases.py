"""Embeddings and rewards over HTTP, against sentence-transformers and plain transformers."""

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling
from support.answers import SMOL, Scorer, copy_of, exchange, serving
from support.models import tiny_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["A man is playing a harp.", "Río", "The keeper wrote of storms, ships and gulls. " * 5]
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Gulls nest on cliffs.", "Berlin has 3.7 million inhabitants.", "Berlin is a city."]
POISON = " poison"


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def edited(tmp_path_factory, minilm):
    """MiniLM with CLS pooling, a Dense layer, no Normalize, and named prompts."""
    torch.manual_seed(0)
    modules = [minilm[0], Pooling(384, "cls"), Dense(384, 32)]
    prompts = {"query": "query: ", "document": "passage: "}
    model = SentenceTransformer(
        modules=modules, prompts=prompts, default_prompt_name="document", device="cpu"
    )
    folder = tmp_path_factory.mktemp("edited")
    model.save(str(folder), create_model_card=False)
    return folder, model


@pytest.fixture(scope="module")
def rewarding(tmp_path_factory):
    """A Llama classifier with SmolLM2's tokenizer, whose pad is its EOS, and one token's embedding NaN."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    ids = {"pad_token_id": tokenizer.eos_token_id, "eos_token_id": tokenizer.eos_token_id}
    source = tiny_model("llama", "reward", vocab_size=len(tokenizer), **ids)
    folder = copy_of(source, tmp_path_factory.mktemp("reward") / "reward")
    model = AutoModelForSequenceClassification.from_pretrained(source)
    model.get_input_embeddings().weight.data[tokenizer.encode(POISON)] = torch.nan
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def service(tmp_path_factory, edited, rewarding):
    models = {"minilm": MINILM, "edited": edited[0], "ranker": CROSS_ENCODER, "reward": rewarding}
    with serving(tmp_path_factory.mktemp("service"), **models) as service:
        yield service


def vectors(service, model, texts, **body):
    return np.array(
        [
            item["embedding"]
            for item in service.post("/v1/embeddings", model=model, input=texts, **body)["data"]
        ]
    )


def scores(service, model, **body):
    return [reward["score"] for reward in service.post("/v1/rewards", model=model, **body)["data"]]


def test_embeddings_match_as_base64_floats_and_token_ids(service, minilm):
    expected, token_ids = minilm.encode(TEXTS), minilm.tokenizer(TEXTS).input_ids
    # The package asks for base64 by default, and its own strict validation then expects floats.
    lenient = openai.OpenAI(base_url=service.openai.base_url, api_key="none")
    for reply in (
        lenient.embeddings.create(model="minilm", input=TEXTS),
        lenient.embeddings.create(model="minilm", input=token_ids),
        service.openai.embeddings.create(model="minilm", input=TEXTS, encoding_format="float"),
    ):
        np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=1e-4)
        assert reply.usage.prompt_tokens == sum(map(len, token_ids))


def test_fewer_dimensions_keep_unit_length_only_if_the_model_does(service, minilm, edited):
    expected = minilm.encode(TEXTS, truncate_dim=16, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(service, "minilm", TEXTS, dimensions=16), expected, atol=1e-4)
    expected = edited[1].encode(TEXTS, truncate_dim=16)
    np.testing.assert_allclose(vectors(service, "edited", TEXTS, dimensions=16), expected, atol=1e-4)
    assert "384" in service.refusal("/v1/embeddings", model="minilm", input="a", dimensions=385)["message"]


def test_declared_modules_and_prompts_apply(service, edited):
    _, reference = edited
    assert np.abs(reference.encode(TEXTS) - reference.encode(TEXTS, prompt_name="query")).max() > 0.01
    for choice in ({}, {"prompt_name": "query"}):
        np.testing.assert_allclose(
            vectors(service, "edited", TEXTS, **choice), reference.encode(TEXTS, **choice), atol=1e-4
        )
    assert (
        "query"
        in service.refusal("/v1/embeddings", model="edited", input="a", prompt_name="qurey")["message"]
    )


def test_a_long_text_is_whole_refused_or_cut_and_flagged(service, minilm):
    whole = service.post("/v1/embeddings", model="minilm", input="river " * 200)
    assert whole["usage"]["prompt_tokens"] == 202 and "truncated_tokens" not in whole["data"][0]
    np.testing.assert_allclose(whole["data"][0]["embedding"], minilm.encode("river " * 200), atol=1e-4)

    long = "river " * 354
    message = service.refusal("/v1/embeddings", model="minilm", input=long)["message"]
    assert "356" in message and "256" in message and "truncate" in message
    cut = service.post("/v1/embeddings", model="minilm", input=long, truncate="right")
    assert (cut["usage"]["prompt_tokens"], cut["data"][0]["truncated_tokens"]) == (256, 100)
    np.testing.assert_allclose(cut["data"][0]["embedding"], minilm.encode(long), atol=1e-4)
    without_sep = vectors(service, "minilm", minilm.tokenizer(long).input_ids[:256])
    assert np.abs(without_sep - minilm.encode(long)).max() > 1e-3


def test_a_reward_is_read_at_the_last_token_that_is_not_padding(service, rewarding):
    reference = Scorer(rewarding)
    rows = [reference.chat_ids(exchange(QUERY, answer)) for answer in ("Ten.", "Three.")]
    expected = [reference.score(token_ids) for token_ids in rows]
    assert abs(expected[0] - expected[1]) > 0.01
    assert scores(service, "reward", prompt=QUERY, responses=["Ten.", "Three."]) == pytest.approx(
        expected, abs=1e-4
    )
    ends_in_eos = rows[0][:-1]
    assert ends_in_eos[-1] == reference.model.config.pad_token_id
    assert scores(service, "reward", input=ends_in_eos) == pytest.approx(
        [reference.score(ends_in_eos)], abs=1e-4
    )


def test_a_sentence_pair_gets_its_raw_logit_and_rerank_orders_by_it(service):
    reference = Scorer(CROSS_ENCODER)
    expected = [reference.score_pair(QUERY, document) for document in DOCUMENTS]
    assert min(expected) < -1 and max(expected) > 1
    assert scores(service, "ranker", prompt=QUERY, responses=DOCUMENTS) == pytest.approx(expected, abs=1e-3)
    body = {"query": QUERY, "documents": DOCUMENTS, "top_n": 2, "return_documents": True}
    results = service.post("/v1/rerank", model="ranker", **body)["results"]
    assert [(result["index"], result["document"]["text"]) for result in results] == [
        (1, DOCUMENTS[1]),
        (2, DOCUMENTS[2]),
    ]
    assert [result["relevance_score"] for result in results] == pytest.approx(expected[1:], abs=1e-3)

    long = DOCUMENTS[1] * 80
    (result,) = service.post("/v1/rerank", model="ranker", query=QUERY, documents=[long], truncate="right")[
        "results"
    ]
    assert result["relevance_score"] == pytest.approx(
        reference.score_pair(QUERY, long, truncation=True), abs=1e-3
    )
    assert result["truncated_tokens"] == len(reference.tokenizer(QUERY, long).input_ids) - 512


def test_a_nan_fails_its_row_alone(service, rewarding):
    reference = Scorer(rewarding)
    texts = ["A calm sea.", f"A{POISON} sea.", "A calm sea at night."]
    expected = [reference.score(reference.tokenizer(text).input_ids) for text in texts]
    assert np.isnan(expected[1])
    first, poisoned, last = service.job("reward", "reward", [{"text": text} for text in texts])
    assert poisoned["error"]["code"] == "not_finite"
    assert [first["data"][0]["score"], last["data"][0]["score"]] == pytest.approx(expected[::2], abs=1e-4)
