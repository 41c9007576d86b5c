import pytest
from batchyard.engine.requests import Sampling
from batchyard.engine.scheduling.stops import StopTexts
from support.models import tiny_model
from transformers import AutoTokenizer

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
    watch = StopTexts(tokenizer, Sampling(99, stop=(stop,), asides=asides), prompt_length := len(tokens))
    for token in tokenizer.encode(written + unwritten):
        tokens.append(token)
        if watch.are_met(tokens):
            break
    assert tokenizer.decode(tokens[prompt_length:]) == written


def test_one_token_may_close_an_aside_and_begin_the_next():
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    tokenizer.add_tokens(["><"])
    tokens = tokenizer.encode("A")
    watch = StopTexts(tokenizer, Sampling(99, stop=("B",), asides=(CALL,)), len(tokens))
    written = tokenizer.encode("<call>B</call><call>B</call>B")
    met = [watch.are_met(tokens + written[:count]) for count in range(1, len(written) + 1)]
    assert met == [False] * (len(written) - 1) + [True]
