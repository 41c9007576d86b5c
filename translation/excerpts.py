"""Tokenizes no more of a long text than a cut could keep, once it is sure to be far too long."""

from dataclasses import dataclass
from typing import NamedTuple

from ..protocol.bodies.fields import Side
from .batching import Tokenizing
from .seams import Seams
from .tokenizer import Tokenizer

EXACT_LENGTHS = 4  # the count is exact for a text of up to this many times the model's length
MANY_CHARACTERS = 2**17
_SHORT_BYTES_PER_TOKEN = 12  # of the model's length: a text within this is not worth a second look
_BLIND_MARGIN = 1000  # tokens beside a seam of which nothing is known


class Reach(NamedTuple):
    """How much of a text is needed."""

    max_length: int
    side: Side  # the end that may go
    whole_characters: int = 0  # a text of up to this many is read whole, however many tokens it has


@dataclass(slots=True)
class Excerpt:
    """A whole text, or an end of it with the same first or last `max_length` tokens."""

    text: str
    token_ids: list[int]  # with no special tokens added
    unread_tokens: int = 0  # an estimate for the rest

    @property
    def count(self) -> int:
        return len(self.token_ids) + self.unread_tokens


def affordable_characters(max_length: int) -> int:
    """Tokenizing takes a hundred times a text's size in memory, so a longer one is seldom read whole."""
    return max(MANY_CHARACTERS, 32 * max_length)


def read(tokenizer: Tokenizer, text: str, reach: Reach) -> Tokenizing[Excerpt]:
    if len(text) > reach.whole_characters and len(text.encode()) > _SHORT_BYTES_PER_TOKEN * reach.max_length:
        seams = tokenizer.seams
        if (seams or len(text) > MANY_CHARACTERS) and (excerpt := (yield from _read_end(seams, text, reach))):
            return excerpt
    (token_ids,) = yield [text], len(text)
    return Excerpt(text, token_ids)


def _read_end(seams: Seams | None, text: str, reach: Reach) -> Tokenizing[Excerpt | None]:
    """None if the text may have few enough tokens to be counted exactly, or has no seam that is safe."""
    length, side, _ = reach
    exact, affordable = EXACT_LENGTHS * length, len(text) <= affordable_characters(length)
    least = seams.least_tokens(text, exact + 1) if seams else 0
    size = max(64, length * len(text) // len(text.encode()))  # at first, only to learn how dense it is
    while size < len(text) * 0.75:
        part, between_words = seams.end(text, size, side) if seams else (_end(text, size, side), False)
        if affordable and seams and not seams.can_keep(side, between_words=between_words):
            return None
        (token_ids,) = yield [part], len(text)
        estimate = len(token_ids) * len(text) // max(len(part), size)
        if affordable and least <= exact and estimate <= 1.5 * exact:  # making sure would cost as much
            return None
        spare = token_ids[length:] if side == "right" else token_ids[:-length]
        shielded = seams and seams.shields(spare, side, between_words=between_words)
        last_resort = not seams or size >= MANY_CHARACTERS
        if shielded or (last_resort and len(spare) >= _BLIND_MARGIN):
            rest = text[len(part) :] if side == "right" else text[: len(text) - len(part)]
            end = Excerpt(part, token_ids, max(estimate, exact + 1) - len(token_ids))
            return end if least > exact or (yield from _exceeds(seams, end, rest, exact)) else None
        wanted = length + (seams.margin(between_words=between_words) if seams else _BLIND_MARGIN)
        growth = min(max(1.25 * wanted / (len(token_ids) + 1), 1.5), 16)
        size = min(int(size * growth), max(2 * size, affordable_characters(length)))
    return None


def _exceeds(seams: Seams | None, end: Excerpt, rest: str, tokens: int) -> Tokenizing[bool]:
    """Whether the two together are sure to have more than `tokens`. Reads as much of `rest` as that takes."""
    margin = seams.margin(between_words=False) if seams else _BLIND_MARGIN
    lacking, size, found = tokens + 1 - len(end.token_ids) + margin, len(end.text), len(end.token_ids)
    while (open_tokens := lacking - (seams.least_tokens(rest, lacking) if seams and lacking > 0 else 0)) > 0:
        size = min(int(1.1 * (open_tokens + margin) * size / (found + 1)) + 64, MANY_CHARACTERS)
        if size >= len(rest):
            return False
        (token_ids,) = yield [rest[:size]], len(rest)
        found, rest = len(token_ids), rest[size:]
        lacking -= max(found - margin, 0)
    return True


def _end(text: str, size: int, side: Side) -> str:
    return text[:size] if side == "right" else text[-size:]
