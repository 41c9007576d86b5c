"""Watches one sequence for its stop texts, which do not count inside reasoning or calls."""

from collections.abc import Iterable
from typing import Any

from ..requests import Sampling

NEVER = "\0\uffff"  # closes an aside that runs to the end


def names_a_mark(stop: str, asides: Iterable[tuple[str, str]]) -> bool:
    """Whoever stops at `</think>` means that very place, so such a stop text counts anywhere."""
    return any(mark and mark in stop for aside in asides for mark in aside)


class StopTexts:
    """It may see a stop text some tokens late, and never early: whoever reads the answer makes the cut."""

    def __init__(self, tokenizer: Any, sampling: Sampling, prompt_length: int) -> None:
        self._tokenizer = tokenizer
        self._stops = sampling.stop
        self._stops_anywhere = [stop for stop in sampling.stop if names_a_mark(stop, sampling.asides)]
        self._closers = {opener: closer for opener, closer in sampling.asides if opener}
        first_closer = dict(sampling.asides).get("")
        self._awaited = first_closer or None  # the closer of the aside that the sequence is in
        self._start = self._prompt_length = prompt_length  # the token at which the last mark's token ended
        self._carried = ""  # what that token holds past the mark
        self._skips_space = first_closer == ""  # the prompt ends with a closer
        # A token is at least a byte, so only a short tail can hold a new match.
        marks = [mark for aside in sampling.asides for mark in aside]
        self._reach = 4 * max(map(len, self._stops)) + max((len(m.encode()) for m in marks), default=0) + 4

    def are_met(self, tokens: list[int]) -> bool:
        """Call it after each new token."""
        if self._stops_anywhere:
            tail = self._tail(tokens, self._prompt_length)
            if any(stop in tail for stop in self._stops_anywhere):
                return True
        whole = len(tokens) - self._reach <= self._start  # nothing since the last mark is out of sight
        text = self._carried * whole + self._tail(tokens, self._start)
        while mark := self._first_mark(text):
            text, whole = text.partition(mark)[2], True
            self._awaited = self._closers[mark] if self._awaited is None else None
            self._start, self._carried, self._skips_space = len(tokens), text, True
        if self._awaited is not None:
            return False
        if whole and self._skips_space:  # the white space after an aside belongs to it
            text = text.lstrip()
            if not text:
                self._start, self._carried = len(tokens), ""
        return any(stop in text for stop in self._stops) and not self._may_open(text, whole)

    def _tail(self, tokens: list[int], start: int) -> str:
        start = max(start, len(tokens) - self._reach)
        # Some tokenizers drop the space before a text's first token, so decode from one token earlier.
        lead, tail = (
            self._tokenizer.decode(tokens[start - 1 : end], clean_up_tokenization_spaces=False)
            for end in (start, None)
        )
        return str(tail.removeprefix(lead))

    def _first_mark(self, text: str) -> str | None:
        marks = self._closers if self._awaited is None else [self._awaited]
        return min((mark for mark in marks if mark in text), key=text.find, default=None)

    def _may_open(self, text: str, whole: bool) -> bool:
        """Whether the next tokens could show that the stop text only leads into an aside."""
        for opener in self._closers:
            begun = next(
                (opener[:end] for end in range(len(opener), 0, -1) if text.endswith(opener[:end])), ""
            )
            before = text.removesuffix(begun)
            if (whole and not before.strip()) or not any(stop in before for stop in self._stops):
                return True
        return False
