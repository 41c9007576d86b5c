"""Watches one sequence for its stop texts, which do not count inside reasoning or calls."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from ..requests import Sampling

NEVER = "\0\uffff"  # closes an aside that runs to the end
_PARTIAL = "\ufffd"  # what part of a character decodes to
_ANYTHING = re.compile("")


def names_a_mark(stop: str, asides: Iterable[tuple[str, str]]) -> bool:
    """Whoever stops at `</think>` means that very place, so such a stop text counts anywhere."""
    return any(mark and mark in stop for aside in asides for mark in aside)


class Spellings(dict[int, str]):
    """Each token's text without its spaces, which are what decoders make depend on its neighbours."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def __missing__(self, token: int) -> str:
        """Between others, since a text's first and last tokens may be read in another way."""
        edge, written = self._edge
        text = self.decode([*edge, token, *edge]).replace(" ", "")
        self[token] = text = text.removeprefix(written).removesuffix(written)
        return text

    @functools.cached_property
    def _edge(self) -> tuple[list[int], str]:
        tokens = self._tokenizer.encode("a", add_special_tokens=False)
        return tokens, self.decode(tokens).replace(" ", "")


class StopTexts:
    """It may see a stop text some tokens late, and never early: whoever reads the answer makes the cut.

    Decoding is slow, so it is done only where the tokens' spellings show that something may have come.
    """

    def __init__(self, spellings: Spellings, sampling: Sampling, prompt_length: int) -> None:
        self._spellings = spellings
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
        self._spelled = ""  # the end of the answer, without spaces
        self._sought = _ANYTHING
        self._sought_length = 0

    def are_met(self, tokens: list[int]) -> bool:
        """Call it after each new token."""
        self._spelled = self._spelled[-self._sought_length :] + self._spellings[tokens[-1]]
        if not self._sought.search(self._spelled):
            return False
        tail = self._tail(tokens, self._prompt_length)
        if any(stop in tail for stop in self._stops_anywhere) or self._read(tokens, tail):
            return True
        self._spelled = tail.replace(" ", "")
        return False

    def _read(self, tokens: list[int], tail: str) -> bool:
        """Follow the asides, and say what to seek in the next tokens."""
        whole = len(tokens) - self._reach <= self._start  # nothing since the last mark is out of sight
        text = (
            tail
            if self._start == self._prompt_length
            else self._carried * whole + self._tail(tokens, self._start)
        )
        while mark := self._first_mark(text):
            text, whole = text.partition(mark)[2], True
            self._awaited = self._closers[mark] if self._awaited is None else None
            self._start, self._carried, self._skips_space = len(tokens), text, True
        unsettled = _PARTIAL in tail
        if self._awaited is not None:
            self._seek([self._awaited, *self._stops_anywhere], unsettled)
            return False
        if whole and self._skips_space:  # the white space after an aside belongs to it
            text = text.lstrip()
            if not text:
                self._start, self._carried, unsettled = len(tokens), "", True
        found = any(stop in text for stop in self._stops)
        self._seek([*self._closers, *self._stops], unsettled or found)
        return found and not self._may_open(text, whole)

    def _seek(self, texts: list[str], unsettled: bool) -> None:
        self._sought = _ANYTHING if unsettled else _pattern(tuple(texts))
        self._sought_length = max(map(len, texts))

    def _tail(self, tokens: list[int], start: int) -> str:
        start = max(start, len(tokens) - self._reach)
        # Some tokenizers drop the space before a text's first token, so decode from one token earlier.
        lead, tail = (self._spellings.decode(tokens[start - 1 : end]) for end in (start, None))
        return tail.removeprefix(lead)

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


@functools.lru_cache(maxsize=256)
def _pattern(texts: tuple[str, ...]) -> re.Pattern[str]:
    """Spellings cannot tell which character several tokens make up."""
    partial = [] if all(text.isascii() for text in texts) else [_PARTIAL]
    return re.compile("|".join(re.escape(text.replace(" ", "")) for text in (*texts, *partial)))
