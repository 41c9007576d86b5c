"""Published checkpoints, against transformers and sentence-transformers in float32."""

from dataclasses import replace

import numpy as np
import pytest
from batchyard.engine.requests import Request
from support.engines import greedy, reference_generation, reference_model, reference_scores, start_engine

TEXTS = [
    "The lighthouse keeper wrote",
    "Translate to German: the river freezes in January.",
    "A baker has 12 trays of 9 rolls and sells 40 of them. " * 3 + "How many are left?",
]


@pytest.fixture(autouse=True)
def free_the_reference():
    yield
    reference_model.cache_clear()


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "packed"),
        ("openai-community/gpt2", "packed"),
        ("google/flan-t5-small", "padded"),
    ],
)
def test_greedy_tokens_equal_transformers(name, backend):
    engine = start_engine(name, cache_tokens=1024)
    assert engine.info.backend == backend
    prompts = [engine.tokenizer.encode(text) for text in TEXTS]
    results = engine.run([greedy(ids, 16) for ids in prompts])
    assert [result.choices[0].token_ids for result in results] == [
        reference_generation(name, ids, 16)[0] for ids in prompts
    ]


@pytest.mark.parametrize(
    ("name", "backend", "max_length"),
    [("all-MiniLM-L6-v2", "packed", 256), ("all-mpnet-base-v2", "packed", 384)],
)
def test_embeddings_equal_sentence_transformers(name, backend, max_length):
    from sentence_transformers import SentenceTransformer

    engine = start_engine(f"sentence-transformers/{name}")
    assert (engine.info.backend, engine.info.max_length) == (backend, max_length)
    results = engine.run([Request(tuple(engine.tokenizer.encode(text))) for text in TEXTS])
    expected = SentenceTransformer(f"sentence-transformers/{name}", device="cpu").encode(TEXTS)
    np.testing.assert_allclose([result.values for result in results], expected, atol=1e-5)


def test_cross_encoder_scores_equal_transformers():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    engine = start_engine(name)
    pairs = [engine.tokenizer("When does the river freeze?", text) for text in TEXTS]
    requests = [Request(tuple(pair.input_ids), token_type_ids=tuple(pair.token_type_ids)) for pair in pairs]
    scores = [result.values for result in engine.run(requests)]
    np.testing.assert_allclose(scores, [reference_scores(name, request) for request in requests], atol=1e-4)


def test_int8_vectors_stay_close():
    engines = [start_engine("sentence-transformers/all-MiniLM-L6-v2", quantize=how) for how in (None, "int8")]
    requests = [Request(tuple(engines[0].tokenizer.encode(text))) for text in TEXTS]
    exact, rounded = (np.array([result.values for result in engine.run(requests)]) for engine in engines)
    assert all(0.98 < cosine < 0.99999 for cosine in (exact * rounded).sum(1))


def test_bfloat16_logprobs_have_the_same_bits_alone_and_together():
    engine = start_engine("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16", reproducible=True)
    requests = [greedy(engine.tokenizer.encode(TEXTS[2] + text), 8, logprobs=5) for text in TEXTS]
    alone = [engine.run([replace(one, scope=str(row))])[0].choices for row, one in enumerate(requests)]
    assert [result.choices for result in engine.run(requests)] == alone
