"""A long text is read only in part, and must be cut all the same as transformers cuts it."""

import functools
import random
import string

import pytest
from batchyard.engine.loading.tokenizer_files import saved_files
from batchyard.translation import encoding
from batchyard.translation.excerpts import Reach
from batchyard.translation.tokenizer import Tokenizer
from support.translating import encode
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoTokenizer

WORDPIECE, BYTE_LEVEL = "sentence-transformers/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
UNIGRAM, ROBERTA = "google/flan-t5-small", "FacebookAI/roberta-base"
FAMILIES = [WORDPIECE, BYTE_LEVEL, UNIGRAM, ROBERTA, "digits in threes", "no words", "own code"]
SENTENCE = "the ship passed our harbour at noon, unquestionably. It's 1,204 tons; naïve корабль (so) I"
WORDS = SENTENCE.split()
IDEOGRAPHS = "的一是不了人我在有他这为之大来以个中上们到说国和地也子时道出。"


@functools.cache
def tokenizers_of(family):
    """transformers' and ours."""
    name = {"digits in threes": ROBERTA, "no words": ROBERTA, "own code": WORDPIECE}.get(family, family)
    reference = AutoTokenizer.from_pretrained(name)
    backend = reference.backend_tokenizer
    if family == "digits in threes":  # as Llama 3 has them
        threes = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([threes, backend.pre_tokenizer])
    if family == "no words":  # as Llama 2, which also marks a text's start
        backend.normalizer = normalizers.Prepend(" ")
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    code = {"tokenization_own.py": b""} if family == "own code" else {}
    return reference, Tokenizer({**saved_files(reference), **code}, trust_remote_code=True)


def passage(chance, size):
    def drawn(items):
        return chance.choices(items, k=size)

    kinds = [
        lambda: " ".join(drawn(WORDS)),
        lambda: " ".join(drawn(WORDS)),
        lambda: "".join(word + " " * chance.choice([1, 2, 70]) for word in drawn(WORDS)),
        lambda: "".join(drawn(IDEOGRAPHS)),
        lambda: "".join(drawn(string.digits)),
        lambda: "".join(drawn(string.ascii_lowercase)),
        lambda: "".join(drawn(" \n\t")),
        lambda: "".join(letter * chance.randint(1, 9) for letter in drawn("a0.-=s")),
        lambda: "".join(drawn(["🙂", "e\u0301", "\u200b ", "\0", " [SEP]", "</s>", " <mask>", "<|im_end|>"])),
        lambda: chance.choice([" ", "=", "a", "ab", "日", "word ", "\u200b ", "\U0002a6d6"]) * size,
    ]
    return chance.choice(kinds)()[:size]


def mixed_text(chance, length):
    sizes = [chance.randint(1, length * chance.choice([1, 8, 30])) for _ in range(chance.randint(1, 6))]
    return "".join(passage(chance, size) for size in sizes)


def check(family, text, pair, max_length, length, side, special=True):
    """Whether a part stayed unread."""
    reference, tokenizer = tokenizers_of(family)
    texts = [[text]] if pair is None else [[text], [pair]]
    whole = encode(tokenizer, text, pair, reach=Reach(max_length, side), special=special)
    kept = encoding.cut(tokenizer, whole, length, side)
    reference.truncation_side = side
    expected = reference(
        *texts, add_special_tokens=special, truncation=True, max_length=length, return_token_type_ids=True
    )
    assert kept.token_ids == expected.input_ids[0]
    assert pair is None or kept.token_type_ids == expected.token_type_ids[0]
    (token_ids,) = reference(*texts, add_special_tokens=special, verbose=False).input_ids
    if len(token_ids) <= 4 * max_length or not whole.unread_tokens:
        assert (whole.token_ids, whole.count) == (token_ids, len(token_ids))
    else:
        assert whole.count > 4 * max_length
    return bool(whole.unread_tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_text_is_cut_as_transformers_cuts_it_and_counted_exactly_up_to_four_lengths(family):
    chance, shortened = random.Random(family), 0
    for _ in range(200):
        max_length = chance.choice([16, 33, 64])
        text, pair = mixed_text(chance, max_length), None
        if chance.random() < 0.3:
            text, pair = chance.sample([text, chance.choice(["", "a query", mixed_text(chance, 33)])], 2)
        length, side = max_length - chance.choice([0, 0, 1, 9]), chance.choice(["left", "right"])
        shortened += check(family, text, pair, max_length, length, side, chance.random() < 0.8)
    assert shortened > 20 or family == "own code"


@pytest.mark.parametrize("family", [WORDPIECE, BYTE_LEVEL, UNIGRAM, "own code"])
@pytest.mark.parametrize("blank", [0, 40_000])
def test_a_huge_text_is_never_read_whole(family, blank):
    text = " " * blank + "".join(f"Ship {number} passed at noon. " for number in range(8000))
    assert check(family, text, None, 64, 64, "left")
    assert check(family, "query", text, 64, 64, "right")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("family", "items"),
    [
        *((family, [word + " " for word in WORDS]) for family in (WORDPIECE, BYTE_LEVEL, UNIGRAM)),
        *((family, IDEOGRAPHS) for family in (WORDPIECE, BYTE_LEVEL)),
        (WORDPIECE, ["word "]),
    ],
)
def test_of_20_kilobytes_a_fraction_is_read_and_the_rest_is_estimated(family, items, side, monkeypatch):
    reference, tokenizer = tokenizers_of(family)
    text = "".join(random.Random(0).choices(items, k=20_000)).encode()[:20_000].decode(errors="ignore")
    read, ids = [], tokenizer.ids
    monkeypatch.setattr(tokenizer, "ids", lambda texts: read.extend(ids(texts)) or read[-len(texts) :])
    whole = encode(tokenizer, text, reach=Reach(512, side))
    assert sum(map(len, read)) < 3 * 512
    assert whole.count == pytest.approx(len(reference(text, verbose=False).input_ids), rel=0.1)
