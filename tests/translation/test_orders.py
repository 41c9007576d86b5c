import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from batchyard.engine.loading.tokenizer_files import saved_files
from batchyard.engine.model_info import ModelInfo
from batchyard.engine.requests import Choice, Generated
from batchyard.protocol.errors import RequestError
from batchyard.translation import Order, Prepared, Translator
from batchyard.translation.tokenizer import Tokenizer
from support.models import tiny_model
from support.translating import CHAT, Desk
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

COMPLETIONS = "/v1/completions"


@pytest.mark.parametrize("pinned", [16, 64])
def test_a_row_goes_by_the_length_that_its_job_pinned(pinned):
    desk, text = Desk(max_length=32), "river " * 100
    bodies = [
        {"prompt": text, "max_tokens": 4},
        {"prompt": text, "max_tokens": 4, "truncate": "left"},
        {"prompt": [5] * 10, "max_tokens": 1000},
    ]
    refused, cut, short = desk.translator.prepare_all(
        [Order(COMPLETIONS, body, 0, "", pinned) for body in bodies]
    )
    assert isinstance(refused, RequestError) and f"takes {pinned}," in refused.message
    assert cut.requests[0].token_ids == desk.ids(text)[4 - pinned :]
    assert short.requests[0].sampling.max_tokens == pinned - 10


def outcome(prepared):
    return prepared.message if isinstance(prepared, RequestError) else (prepared.requests, prepared.remarks)


def alone(desk, order):
    try:
        return desk.translator.prepare(order.endpoint, order.body, order.seed, order.scope)
    except RequestError as error:
        return error


def watch_batches(monkeypatch):
    batches, ids = [], Tokenizer.ids
    monkeypatch.setattr(Tokenizer, "ids", lambda self, texts: batches.append(texts) or ids(self, texts))
    return batches


@pytest.mark.parametrize(
    ("kind", "endpoint", "body"),
    [
        ("generation", CHAT, lambda text: {"messages": [{"role": "user", "content": text}], "max_tokens": 2}),
        ("generation", COMPLETIONS, lambda text: {"prompt": ["a", text], "max_tokens": 2}),
        ("generation", "/v1/responses", lambda text: {"input": text, "max_output_tokens": 16}),
        ("embedding", "/v1/embeddings", lambda text: {"input": [text, "b"]}),
        ("reward", "/v1/rewards", lambda text: {"prompt": "a", "responses": [text, "b"]}),
        ("reward", "/v1/rerank", lambda text: {"query": "a", "documents": [text, "b"]}),
        ("reward", "/v1/score", lambda text: {"queries": ["a", "b"], "documents": [text, "c"]}),
    ],
)
def test_rows_share_the_tokenizers_calls_and_come_out_as_they_do_alone(kind, endpoint, body, monkeypatch):
    desk = Desk(kind=kind, max_length=64, output_size=1)
    texts = ["half \ud83d", 5, *(f"ship {number} " * number for number in range(1, 200, 9))]
    orders = [
        Order(endpoint, body(text) | {"truncate": side}, seed, "owner")
        for seed, text in enumerate(texts)
        for side in (None, "left", "right")
    ]
    expected = [alone(desk, order) for order in orders]
    assert {type(each) for each in expected} == {Prepared, RequestError}
    batches = watch_batches(monkeypatch)
    assert [*map(outcome, desk.translator.prepare_all(orders))] == [*map(outcome, expected)]
    assert len(batches) < len(orders) / 6


def test_a_text_on_which_the_tokenizer_fails_fails_alone():
    backend = Backend(models.WordLevel({"a": 0, "1": 1}, unk_token="missing"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    files = saved_files(PreTrainedTokenizerFast(tokenizer_object=backend))
    translator = Translator("tiny", ModelInfo("embedding", "", "float32", "packed", 8, 2), files, max_n=1)
    first, failed, last = translator.prepare_all(
        [
            Order("/v1/embeddings", {"input": text, "truncate": "left"}, 0, "")
            for text in ("a", "b", "1 a " * 40)
        ]
    )
    assert isinstance(failed, Exception)
    assert (first.requests[0].token_ids, last.requests[0].token_ids) == ((0,), (1, 0) * 4)


@pytest.mark.parametrize("truncate", [None, "left"])
def test_huge_rows_are_not_all_in_memory_at_once(truncate):
    desk = Desk(max_length=64)
    body = {"messages": [{"role": "user", "content": "a ship " * 150_000}], "max_tokens": 1}
    orders = [Order(CHAT, body | {"truncate": truncate}, 0, "")] * 40
    desk.translator.prepare_all(orders[:1])
    tracemalloc.start()
    try:
        outcomes = desk.translator.prepare_all(orders)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert all(isinstance(each, Prepared if truncate else RequestError) for each in outcomes)
    assert peak < 10_000_000


@pytest.mark.parametrize("code", [{}, {"tokenization_own.py": b""}], ids=["plain", "own code"])
def test_one_thread_replies_while_others_prepare(code):
    reference = AutoTokenizer.from_pretrained(tiny_model())
    info = ModelInfo("generation", "", "float32", "packed", 64, len(reference))
    files = {**saved_files(reference), **code}
    translator = Translator("tiny", info, files, max_n=1, trust_remote_code=True)
    text = "".join(f"Ship {number} passed. " for number in range(30))
    token_ids = tuple(reference(text).input_ids)

    def prepare(side):
        orders = [Order(COMPLETIONS, {"prompt": text, "truncate": side, "max_tokens": 4}, 0, "")] * 4
        return {each.requests[0].token_ids for _ in range(40) for each in translator.prepare_all(orders)}

    asked = translator.prepare(COMPLETIONS, {"prompt": "a"}, 0, "")
    results, answers = [Generated((Choice(token_ids, "length"),))], set()
    with ThreadPoolExecutor() as threads:
        left, right = threads.submit(prepare, "left"), threads.submit(prepare, "right")
        while not (answers and left.done() and right.done()):
            answers.add(translator.reply(asked, results).body["choices"][0]["text"])
    assert (left.result(), right.result(), answers) == ({token_ids[-60:]}, {token_ids[:60]}, {text})
