"""The special tokens that a tokenizer sets around a text or a pair, and the cut that leaves room for them.

The tokenizer can do both itself, but only by tokenizing again, with a setting that all its threads share.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Protocol

from ..protocol.bodies.fields import Side

Cut = tuple[int, Side]  # the length, and the end that goes
Joined = tuple[list[int], list[int] | None]  # token ids, and for a pair their types


class Part(Protocol):
    text: str
    token_ids: list[int]

    @property
    def count(self) -> int:
        """The tokens of the whole text, of which this may be only an end."""


class Layout:
    """Learned from what the tokenizer makes of one example."""

    def __init__(self, backend: Any, *, texts: int, special: bool) -> None:
        known = (backend.decode([token_id], False) for token_id in range(backend.get_vocab_size()))
        text = next(text for text in known if len(backend.encode(text, add_special_tokens=False)))
        example = backend.encode(*[text] * texts, add_special_tokens=special)
        # Each is (the place of a text, or None for special tokens; their type; the special tokens).
        self._runs: list[tuple[int | None, int, list[int]]] = []
        tokens = zip(example.sequence_ids, example.type_ids, example.ids, strict=True)
        for (place, token_type), run in groupby(tokens, key=lambda token: token[:2]):
            self._runs.append((place, token_type, [token[2] for token in run if place is None]))
        self._added = sum(len(added) for _, _, added in self._runs)

    def join(self, parts: Sequence[Part], cut: Cut | None) -> Joined:
        kept = [part.token_ids for part in parts]
        if cut:
            length, side = cut
            shares = _shares([part.count for part in parts], max(length - self._added, 0))
            kept = [
                ids[:share] if side == "right" else ids[len(ids) - share :]
                for ids, share in zip(kept, shares, strict=True)
            ]
        token_ids: list[int] = []
        token_types: list[int] | None = [] if len(parts) > 1 else None
        for place, token_type, added in self._runs:
            run = added if place is None else kept[place]
            token_ids += run
            if token_types is not None:
                token_types += [token_type] * len(run)
        return token_ids, token_types


def _shares(counts: list[int], room: int) -> list[int]:
    """The shorter of two keeps up to half the room. Of equals, the first counts as the shorter."""
    if len(counts) == 1:
        return [min(counts[0], room)]
    shorter = min(*counts, room // 2)
    longer = min(max(counts), room - shorter)
    return [shorter, longer] if counts[0] <= counts[1] else [longer, shorter]
