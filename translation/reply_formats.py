"""What a model's replies look like, by its own `response_template` and by its family."""

import json
from dataclasses import dataclass, replace
from typing import Any

from ..engine.scheduling.stops import NEVER
from . import response_templates
from .families import COMMON_THINKING, HARMONY, HARMONY_ANSWER_HEADERS, CallStyle, Thinking, family_of
from .response_templates import CALL_MARKS, CALL_SPANS, HARMONY_FIELDS, HARMONY_MARKS, kind_of, literal
from .tokenizer import TextError, Tokenizer


@dataclass(frozen=True, slots=True)
class Start:
    """Where the prompt leaves the model."""

    prefix: str  # for the checkpoint's response template, which finds the reply's beginning in it
    thinking: Thinking | None = None  # the prompt opened these marks
    thought_is_over: bool = False  # the prompt closed them
    in_answer: bool = False  # the model continues an answer, or the prompt wrote the answer's opener
    skips_space: bool = False  # white space at the start belongs to a mark


class ReplyFormat:
    def __init__(self, tokenizer: Tokenizer, chat_template: str) -> None:
        self.declared = declared = tokenizer.response_template
        if declared is not None:
            try:
                tokenizer.response_parser(declared, prefix="")
            except (ValueError, TypeError) as error:
                raise TextError(f'the model\'s "response_template" cannot be used: {error}') from None
        self.declared_fields = response_templates.of_checkpoint(declared) if declared else {}
        self.family = family_of(chat_template, json.dumps(declared).replace("\\", ""))
        self.is_harmony = self.family is HARMONY
        own = [self.family.thinking] if self.family.thinking else self._declared_thinking()
        self.thinking = tuple(own) if self.is_harmony else (*own, *COMMON_THINKING)
        # What a grammar leaves room for.
        usual = [*own, *(marks for marks in COMMON_THINKING if marks.closer in chat_template)]
        self.usual_thinking = usual[0] if usual else None
        self.calls = self._declared_calls() or self.family.calls
        self.fields = HARMONY_FIELDS if self.is_harmony else response_templates.by_marks(self.thinking)
        opener = literal(self.declared_fields.get("content_content", {}), "open")
        self.answer_openers = HARMONY_ANSWER_HEADERS if self.is_harmony else (opener,) if opener else ()
        spelled = [mark for marks in self.thinking for mark in (marks.opener, marks.closer)]
        self._thinking_marks = frozenset(
            token for token in tokenizer.special_tokens.values() if any(token in mark for mark in spelled)
        ).union(spelled)

    def marks(self, *, calls: bool) -> frozenset[str]:
        """What our own response template needs to see."""
        if self.is_harmony:
            return HARMONY_MARKS
        return self._thinking_marks | CALL_MARKS if calls else self._thinking_marks

    def start(self, prompt: str, continued: str | None) -> Start:
        """`continued` is the text of a final message that the model goes on with."""
        tail, said = prompt[-200:].rstrip(), (continued or "").lstrip()
        thinking = next(
            (
                marks
                for marks in self.thinking
                if tail.endswith(marks.opener.rstrip())
                or (said.startswith(marks.opener) and marks.closer not in said)
            ),
            None,
        )
        closers = () if self.is_harmony else tuple(marks.closer for marks in self.thinking)
        fresh = continued is None
        # A parser holds back what may be the start of a mark, so a continued prompt gets an end that is none.
        prefix = prompt + "\ufdd0" * (not fresh) if self._has_anchor(prompt) else ""
        return Start(
            prefix or (thinking.opener if thinking else ""),
            thinking,
            thought_is_over=tail.endswith(closers),
            in_answer=not thinking and (not fresh or prompt.endswith(self.answer_openers)),
            skips_space=fresh and (self.declared is not None or prompt.endswith(closers)),
        )

    def asides(self, start: Start, *, calls: bool) -> tuple[tuple[str, str], ...]:
        """Where the engine must not end on a stop text. If we cannot say, only the reader cuts."""
        if self.is_harmony:
            return () if start.in_answer else (("", "final<|message|>"),)
        spans = {marks.opener.rstrip(): marks.closer for marks in self.thinking}
        if calls:
            spans |= {opener: closer or NEVER for opener, closer in CALL_SPANS.items()}
        for name, field in self.declared_fields.items():
            if kind_of(name) in ("reasoning", "other") or (calls and kind_of(name) == "calls"):
                if (opener := literal(field, "open")) is None:
                    return (("", NEVER),)
                spans[opener] = literal(field, "close") or NEVER
        if self.answer_openers and not start.in_answer:
            spans[""] = self.answer_openers[0]
        elif start.thinking or start.skips_space:
            spans[""] = start.thinking.closer if start.thinking else ""
        return tuple(spans.items())

    def _has_anchor(self, prompt: str) -> bool:
        """Without its anchor, the parser would take the whole conversation for the reply."""
        if self.declared is None:
            return False
        anchors = self.declared.get("start_anchor", "")
        return any(anchor in prompt for anchor in ([anchors] if isinstance(anchors, str) else anchors))

    def _declared_marks(self, kind: str) -> list[tuple[dict[str, Any], str, str]]:
        fields = (field for name, field in self.declared_fields.items() if kind_of(name) == kind)
        marked = ((field, literal(field, "open"), literal(field, "close")) for field in fields)
        return [(field, opener, closer) for field, opener, closer in marked if opener and closer]

    def _declared_thinking(self) -> list[Thinking]:
        return [Thinking(opener, closer) for _, opener, closer in self._declared_marks("reasoning")]

    def _declared_calls(self) -> CallStyle | None:
        """A model of no known family, whose calls are the usual JSON between marks of its own."""
        usual = {"type": "function", "function": "{content}"}
        for field, opener, closer in self._declared_marks("calls"):
            is_usual = field.get("content") == "json" and field.get("transform") == usual
            if is_usual and self.family.calls == CallStyle():
                return replace(self.family.calls, opener=opener, closer=closer)
        return None
