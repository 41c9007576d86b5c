import random
import re
from collections import Counter

import pytest
from batchyard.engine.requests import Sampling
from batchyard.engine.scheduling.stops import Spellings, StopTexts
from support.models import tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

THINK, OPENED, CALL = ("<think>", "</think>"), ("", "</think>"), ("<call>", "</call>")


@pytest.mark.parametrize("marks_are_tokens", [False, True])
@pytest.mark.parametrize(
    ("asides", "stop", "written", "unwritten"),
    [
        ((), "\n", "<think>\n", "A\n</think>B"),
        ((THINK,), "\n", "\n<think>\nA\n</think>\n\nB\n", "C"),
        ((OPENED,), "\n", "A\n</think>" + "\n" * 40 + "B\n", "C"),
        ((THINK,), "k", "<think>look</think>ok", "ay"),
        ((THINK,), "é☃", "<think>é☃</think>é☃", "!"),
        ((THINK,), "\n", "A\n", "<think>"),
        ((THINK,), "\n", "\nA", "B"),
        ((("", ""), THINK), "\n", "\n\nA\n", "B"),
        ((THINK,), "</think>", "<think>A</think>", "B"),
        ((THINK,), "<", "A<b", "B"),
        ((OPENED, CALL), "\n", "A</think>\n<call>\nB\n</call>\n<call>\n</call>C\n", "D"),
    ],
)
def test_a_stop_text_counts_only_outside_asides(asides, stop, written, unwritten, marks_are_tokens):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.add_tokens([*THINK, *CALL] * marks_are_tokens)
    tokens = tokenizer.encode(f"<think>{stop}")
    watch = StopTexts(
        Spellings(tokenizer), Sampling(99, stop=(stop,), asides=asides), prompt_length := len(tokens)
    )
    for token in tokenizer.encode(written + unwritten):
        tokens.append(token)
        if watch.are_met(tokens):
            break
    assert tokenizer.decode(tokens[prompt_length:]) == written


def test_one_token_may_close_an_aside_and_begin_the_next():
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.add_tokens(["><"])
    tokens = tokenizer.encode("A")
    watch = StopTexts(Spellings(tokenizer), Sampling(99, stop=("B",), asides=(CALL,)), len(tokens))
    written = tokenizer.encode("<call>B</call><call>B</call>B")
    met = [watch.are_met(tokens + written[:count]) for count in range(1, len(written) + 1)]
    assert met == [False] * (len(written) - 1) + [True]


@pytest.mark.parametrize("name", ["tiny", "byte fallback", "word pieces", "word ends"])
def test_skipping_the_decoding_never_moves_a_stop(name):
    """Against a watch that decodes after every token, on tokens that split characters and marks."""
    tokenizer, rng = tokenizer_of(name), random.Random(0)
    spellings, stopped, decodings = Spellings(tokenizer), 0, Counter()
    words = [*THINK, *CALL, *"aabbcc  \n.é☃\u2003", "ab c", "<", "> ", "\n\n", "think"]
    stops = ["\n", "a b", "b ", " c", "é☃", "☃a", "cab", "</think>", "\n\n", "<", "b.", "  "]
    for _ in range(400):
        asides = rng.choice([(), (), (THINK,), (OPENED, THINK, CALL), (("", ""), THINK)])
        sampling = Sampling(99, stop=tuple(rng.sample(stops, rng.randint(1, 2))), asides=asides)
        tokens = tokenizer.encode("".join(rng.choices(words, k=60)), add_special_tokens=False)
        tokens = [token for token in tokens if rng.random() > 0.03]
        quick, thorough = (StopTexts(spellings, sampling, 3) for _ in range(2))
        for end in range(4, len(tokens)):
            thorough._sought = re.compile("")
            met = thorough.are_met(tokens[:end])
            assert quick.are_met(tokens[:end]) == met, (sampling, tokens[:end])
            decodings[bool(quick._sought.pattern)] += 1
            if met:
                stopped += 1
                break
    assert stopped > 100
    assert decodings[True] > 1000


def test_text_far_from_any_stop_is_not_decoded(monkeypatch):
    spellings = Spellings(tokenizer := tokenizer_of("tiny"))
    tokens = tokenizer.encode("Some text, and\nsome more. " * 9)
    assert [spellings[token] for token in tokens]
    decoded, decode = [], spellings.decode
    monkeypatch.setattr(spellings, "decode", lambda ids: decoded.append(ids) or decode(ids))
    watch = StopTexts(spellings, Sampling(999, stop=("\n\n", "some text"), asides=(THINK,)), 1)
    assert not any(watch.are_met(tokens[:end]) for end in range(2, len(tokens)))
    assert len(decoded) == 2  # for the first token


def tokenizer_of(name):
    if name == "tiny":
        return AutoTokenizer.from_pretrained(tiny_model())
    letters = [*"abcthinkl<>/.\n"]
    if name == "byte fallback":
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *letters[:-1], "▁", "▁a", "ab"]
        vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
        backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        backend.decoder = decoders.Sequence(steps)
    else:
        form = "##{}" if name == "word pieces" else "{}</w>"
        pieces = dict.fromkeys(["?", *letters, *"é☃", *map(form.format, [*letters, *"é☃"])])
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        if name == "word pieces":
            backend, decoder = Tokenizer(models.WordPiece(vocabulary, unk_token="?")), decoders.WordPiece()
        else:
            backend = Tokenizer(models.BPE(vocabulary, [], unk_token="?", end_of_word_suffix="</w>"))
            decoder = decoders.BPEDecoder()
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(" ", "removed"), decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend)
