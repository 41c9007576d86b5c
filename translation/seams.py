"""What a tokenizer's vocabulary says of a text before it is tokenized: where it may be broken, and how many
tokens it has at least."""

import re
from collections.abc import Sequence
from typing import Any

from ..protocol.bodies.fields import Side

_WORD_END = re.compile(r" (?<=[\w\ufffd] )")  # a token that holds part of a character decodes to U+FFFD
_IDEOGRAPHS = re.compile("[\u4e00-\u9fff]+")
_UNKNOWN = "\U0002a6d6"  # an ideograph that no vocabulary has
_BETWEEN_WORDS = re.compile(r" (?<=\w )(?=\w)")
_WORD_MARGIN = 8  # SentencePiece marks the start of a text, and an added token may take the space beside it
_MARGIN = 32
_VARIETY = 8
_STRIDE = 4096  # characters


class Seams:
    """Where a text is broken, the nearest tokens may differ from the whole text's.

    Between two words that the tokenizer never joins, hardly any do. Elsewhere the difference reaches to the
    end of a WordPiece word, or of a run of digits, spaces or equal tokens, which are grouped from its start.
    Unigram settles ties by the rounding of a sum that begins with the word, so it needs a word's start.
    """

    def __init__(self, backend: Any) -> None:
        most_words = most_ideographs = 1
        for token_id in range(backend.get_vocab_size()):
            text = backend.decode([token_id], skip_special_tokens=False)
            most_words = max(most_words, _count(_WORD_END, text) + 1)
            most_ideographs = max(most_ideographs, _count(_IDEOGRAPHS, text) + text.endswith("\ufffd"))
        # A tokenizer that makes one token of a whole unknown passage may have any number in it.
        self._most_in_a_token = [
            (pattern, most)
            for pattern, most, unknown in [
                (_WORD_END, most_words, _UNKNOWN + " "),
                (_IDEOGRAPHS, most_ideographs, _UNKNOWN),
            ]
            if _keeps_apart(backend, unknown)
        ]
        longest_word = getattr(backend.model, "max_input_chars_per_word", 0)  # only WordPiece has one
        self._margin, self._variety = _MARGIN + longest_word, 1 if longest_word else _VARIETY
        self._needs_word_start = type(backend.model).__name__ == "Unigram"
        splitter = backend.pre_tokenizer
        splits = splitter is not None and len(splitter.pre_tokenize_str("a b")) > 1
        self._parts_words = splits or (most_words == 1 and not self._needs_word_start)

    def least_tokens(self, text: str, enough: int) -> int:
        """No more than the text has. Counting stops at `enough`."""
        least = 0
        for pattern, most in self._most_in_a_token:
            found = start = 0
            while least < enough and start < len(text):
                found += _count(pattern, text[start : start + _STRIDE])
                least, start = max(least, found // most), start + _STRIDE
        return least

    def end(self, text: str, size: int, side: Side) -> tuple[str, bool]:
        """About `size` characters that a cut from `side` keeps, and whether they break off between words."""
        at = size if side == "right" else len(text) - size
        seam = _BETWEEN_WORDS.search(text, at, at + size // 8) if self._parts_words else None
        if seam:
            return text[: seam.start()] if side == "right" else text[seam.start() :], True
        if side == "right":
            return text[:at].rstrip(), False
        part = text[at:]
        digits = next((place for place, character in enumerate(part) if not character.isnumeric()), size)
        return part[digits:] if digits else part.lstrip(), False

    def can_keep(self, side: Side, *, between_words: bool) -> bool:
        """Whether any margin is wide enough beside such a seam."""
        return between_words or side == "right" or not self._needs_word_start

    def margin(self, *, between_words: bool) -> int:
        """How many tokens beside a seam may be wrong."""
        return _WORD_MARGIN if between_words else self._margin

    def shields(self, spare: Sequence[int], side: Side, *, between_words: bool) -> bool:
        """Whether the tokens that lie beyond these, seen from the seam, are the whole text's."""
        if len(spare) < self.margin(between_words=between_words):
            return False
        return between_words or (
            self.can_keep(side, between_words=False) and len(set(spare)) >= self._variety
        )


def _keeps_apart(backend: Any, unknown: str) -> bool:
    try:
        return len(backend.encode(unknown * 256, add_special_tokens=False)) >= 256
    except Exception:  # tokenizers' only kind of error: this one has no token for the unknown
        return False


def _count(pattern: re.Pattern[str], text: str) -> int:
    return len("".join(pattern.findall(text)))
