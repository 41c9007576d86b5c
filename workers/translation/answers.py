"""A choice's tokens as text: without what stopped it, and with reasoning kept apart."""

import bisect
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ...engine.requests import Choice, Sampling
from ...engine.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    finish_reason: Literal["stop", "length"]
    token_count: int  # without a final stop token


@dataclass(frozen=True, slots=True)
class Thinking:
    """The marks that a model puts around its reasoning."""

    opener: str
    closer: str


THINKING_MARKS = (Thinking("<think>", "</think>"), Thinking("[THINK]", "[/THINK]"))


def read_answer(
    tokenizer: Tokenizer, sampling: Sampling, choice: Choice, *, continues: bool, marks: Collection[str] = ()
) -> Answer:
    """Special tokens are left out, but for `marks`, which the caller parses, and those that end it."""
    token_ids = choice.token_ids
    if token_ids and token_ids[-1] in sampling.stop_token_ids:
        token_ids = token_ids[:-1]
    decode = tokenizer.decode_continuation if continues else tokenizer.decode
    special = {
        token_id: tokenizer.special_tokens[token_id]
        for token_id in tokenizer.special_tokens.keys() & token_ids
    }
    whole = decode(token_ids)
    stops_met = [stop for stop in sampling.stop if stop in whole]
    hidden = {
        token_id
        for token_id, token in special.items()
        if token not in marks and not any(token in stop or stop in token for stop in stops_met)
    }
    text = decode([token_id for token_id in token_ids if token_id not in hidden]) if hidden else whole
    if stops := [at for stop in stops_met if (at := text.find(stop)) >= 0]:
        text = text[: min(stops)]
    return Answer(text, "stop" if stops else choice.finish_reason, len(token_ids))


def opened_by(prompt_text: str) -> Thinking | None:
    """Some templates open the reasoning themselves, so that the answer has only the closing mark."""
    tail = prompt_text[-40:].rstrip()
    return next((marks for marks in THINKING_MARKS if tail.endswith(marks.opener)), None)


def split_reasoning(text: str, opened: Thinking | None) -> tuple[Thinking | None, str, str]:
    """The marks in use, the reasoning and the rest. An answer cut off in mid-thought is all reasoning."""
    start = text.lstrip()
    marks = opened or next((marks for marks in THINKING_MARKS if start.startswith(marks.opener)), None)
    if marks is None:
        return None, "", text
    reasoning, _, rest = start.removeprefix(marks.opener).partition(marks.closer)
    return marks, reasoning.strip(), rest.lstrip()


def count_reasoning_tokens(tokenizer: Tokenizer, choice: Choice, marks: Thinking) -> int:
    token_ids = choice.token_ids
    return bisect.bisect_left(
        range(len(token_ids)), True, key=lambda count: marks.closer in tokenizer.decode(token_ids[:count])
    )
