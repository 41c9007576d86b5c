"""Holds an answer to one of some texts, or to a regular expression."""

import json
from dataclasses import dataclass

from ..protocol.bodies.guides import StructuredOutputs, pattern_terminal
from .lark import either


@dataclass(frozen=True, slots=True)
class TextPattern:
    terminal: str

    @classmethod
    def of(cls, guide: StructuredOutputs) -> "TextPattern":
        if guide.regex:
            return cls(pattern_terminal(guide.regex))
        return cls(either(*(json.dumps(text, ensure_ascii=False) for text in guide.choice or ())))

    @property
    def grammar(self) -> str:
        return f"start: ANSWER\nANSWER: {self.terminal}"

    def matches(self, text: str) -> bool:
        """In linear time, which Python's own patterns do not promise."""
        from llguidance import LLMatcher, LLTokenizer

        matcher = LLMatcher(LLTokenizer("byte"), self.grammar, log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
