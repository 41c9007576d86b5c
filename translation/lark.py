"""Writes the rules of one grammar, in llguidance's Lark dialect."""

import json
import re

from .tokenizer import Tokenizer

GAP = r"/[ \n]{1,2}/?"
ANY_TEXT = "/(?s:.*)/"
_MARK = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])")


class Rules:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added_ids = tokenizer.added_ids
        self._rules: list[str] = []
        self._count = 0

    def name(self, stem: str = "rule") -> str:
        self._count += 1
        return f"{stem}_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def add(self, body: str, stem: str = "rule") -> str:
        """The new rule's name. A `stem` in capitals makes it a terminal."""
        self.define(name := self.name(stem), body)
        return name

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def has_token(self, mark: str) -> bool:
        return mark in self._added_ids

    def spell(self, text: str) -> str:
        """A mark that has a token of its own is written with that token."""
        pieces = [text] if self.has_token(text) else _MARK.split(text)
        if not any(map(self.has_token, pieces)):
            pieces = [text]
        return " ".join(
            f"<[{self._added_ids[piece]}]>" if self.has_token(piece) else json.dumps(piece)
            for piece in pieces
            if piece
        )

    def until(self, closer: str, text: str = ANY_TEXT) -> str:
        """Text that matches the terminal `text`, then its first `closer`, whose line break may go."""
        mark = closer.removeprefix("\n")
        space = r"/\n/?" * (mark != closer)
        if self.has_token(mark):
            return self.add(f"{self.add(f'({text} & {without(mark)}) {space}', 'TEXT')} {self.spell(mark)}")
        # As one lazy terminal, since the lexer never gives back what it has read.
        name = self.name()
        self.define(f"{name}[lazy]", f"{text} {space} {json.dumps(mark)}")
        return name


def either(*options: str) -> str:
    return f"({' | '.join(options)})"


def without(mark: str) -> str:
    return f"~/(?s:.*){escape(mark)}(?s:.*)/"


def escape(text: str) -> str:
    return re.escape(text).replace("/", r"\/").replace("\\\n", r"\n")
