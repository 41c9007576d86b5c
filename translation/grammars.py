"""What holds an answer to a schema, a pattern or a call: a grammar, and a check of what that leaves open."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..protocol.bodies.generation import ChatBody, ChoicesBody
from . import arguments
from .constraints import Constraint, broken, constraint_for
from .families import HARMONY_NEXT_MESSAGE, CallStyle, Tags
from .lark import ANY_TEXT, GAP, Rules, either, without
from .patterns import TextPattern
from .replies import Call
from .reply_formats import ReplyFormat, Start
from .tokenizer import Tokenizer

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True, slots=True)
class Hold:
    grammar: str | None = None
    answer: Constraint | TextPattern | None = None
    unenforced: Mapping[str, Constraint] = field(default_factory=dict)  # functions that need the check
    must_call: bool = False
    has_stop_ids: bool = False  # the request's own, at which an answer may end before its grammar does

    def check(self, text: str, calls: Sequence[Call] = (), *, stopped: bool) -> None:
        """For an answer that was not cut by its length. `stopped`: a stop text cut it."""
        cause = '; a "stop" text cut it short' * stopped
        for name, values in calls:
            if name in self.unenforced:
                self.unenforced[name].check(values, f'the call to "{name}"')
        if calls:
            return
        if self.must_call:
            raise broken(f"the answer is not a whole call{cause}")
        if isinstance(self.answer, TextPattern):
            if (stopped or self.has_stop_ids) and not self.answer.matches(text):
                cause = cause or '; one of "stop_token_ids" cut it short'
                raise broken(f"the answer is not a whole choice or match{cause}")
        elif self.answer:
            try:
                document = json.loads(text)
            except (ValueError, RecursionError):
                raise broken(f"the answer is not whole JSON{cause}") from None
            if not self.answer.is_exact:
                self.answer.check(document, "the answer")


def for_completion(body: ChoicesBody) -> Hold:
    answer = _answer_constraint(body)
    if isinstance(answer, TextPattern):
        return Hold(answer.grammar, answer, has_stop_ids=bool(body.stop_token_ids))
    return Hold(f"start: {answer.rule}", answer) if answer else Hold()


def for_chat(tokenizer: Tokenizer, body: ChatBody, reply: ReplyFormat, start: Start) -> Hold:
    functions = [tool.function for tool in body.callable_tools]
    must_call = bool(functions) and body.tool_choice != "auto"
    answer = None if must_call else _answer_constraint(body)
    if answer is None and not must_call and not any(function.strict for function in functions):
        return Hold()
    rules, style, options = Rules(tokenizer), reply.calls, []
    opener = (
        "" if start.in_answer or not reply.answer_openers else either(*map(rules.spell, reply.answer_openers))
    )
    held = {f.name: constraint_for({"type": "object", **(f.parameters or _NO_ARGUMENTS)}) for f in functions}
    if held:
        several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
        rest = _calls_after_opener(rules, style, held, several=several)
        options.append(f"{rules.spell(style.opener)} {rest}")
        if not must_call and answer is None:
            text = rules.add(ANY_TEXT if reply.is_harmony else _text_without_calls(style), "TEXT")
            options.append(f"{opener} {text}")
            if style.opener:
                # Where the mark is spelled out, the lexer takes the space before it for the start of a text.
                before = text if rules.has_token(style.opener) else either(text, r"/\s+/")
                options.append(f"{opener} {rules.until(style.opener, before)} {rest}")
    if isinstance(answer, TextPattern):
        options.append(f"{opener} {rules.add(answer.terminal, 'ANSWER')}")
    elif answer:
        options.append(f"{opener} {rules.add(answer.rule)}")
    grammar = rules.grammar(f"{_thought(rules, reply, start)} {either(*options)}")
    unenforced = {name: each for name, each in held.items() if style.arguments != "json" or not each.is_exact}
    return Hold(grammar, answer, unenforced, must_call, bool(body.stop_token_ids))


def _answer_constraint(body: ChoicesBody) -> Constraint | TextPattern | None:
    guide = body.guide
    if guide and (guide.choice or guide.regex):
        return TextPattern.of(guide)
    schema = stated.answer_schema if (stated := guide or body.response_format) else None
    return None if schema is None else constraint_for(schema)


def _calls_after_opener(
    rules: Rules, style: CallStyle, functions: Mapping[str, Constraint], *, several: bool
) -> str:
    each = []
    for name, constraint in functions.items():
        heads = either(*(rules.spell(head.replace("NAME", name)) for head in style.heads))
        each.append(rules.add(f"{heads} {_arguments(rules, style, constraint)} {rules.spell(style.tail)}"))
    call, gap = rules.add(either(*each)), GAP * style.spaced
    lead = gap if style.opener else ""
    if style.listed:
        more = f'(", " {call})*' if several else ""
        return rules.add(f'{lead} "[" {call} {more} "]"')
    closer = f"{gap} {rules.spell(style.closer)}" if style.closer else ""
    rest = rules.add(f"{lead} {call} {closer}")
    return (
        rules.add(f"{rest} ({gap} {rules.spell(style.opener)} {rest})*") if several and style.opener else rest
    )


def _arguments(rules: Rules, style: CallStyle, constraint: Constraint) -> str:
    if isinstance(style.arguments, Tags):
        return arguments.tagged(rules, style.arguments, constraint.enforced)
    if style.arguments == "gemma":
        return arguments.GemmaValues(rules, constraint.enforced).rule(constraint.enforced)
    return rules.add(constraint.rule)


def _text_without_calls(style: CallStyle) -> str:
    """So that a call, if the model makes one, can only come from the rules that hold it to its schema."""
    not_json = r"/\s*[^\s{](?s:.*)/"
    return f"{not_json} & {without(style.opener)}" if style.opener else not_json


def _thought(rules: Rules, reply: ReplyFormat, start: Start) -> str:
    """A reasoning model may think freely before the part that the grammar holds."""
    lead = GAP * (reply.family.starts_on_new_line and not start.thinking and not start.in_answer)
    marks = start.thinking or reply.usual_thinking
    if marks is None or start.thought_is_over or (start.in_answer and reply.answer_openers):
        return lead
    after = rules.spell(HARMONY_NEXT_MESSAGE) if reply.is_harmony else GAP
    thought = f"{rules.until(marks.closer)} {after}"
    return thought if start.thinking else f"{lead} ({rules.spell(marks.opener)} {thought})?"
