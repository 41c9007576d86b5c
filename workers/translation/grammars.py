"""Grammars, in llguidance's Lark dialect, that hold an answer to a schema or to a function call."""

import json
import re
from collections.abc import Sequence

from ...engine.tokenizer import Tokenizer
from ...protocol.bodies.generation import ChatBody, ChoicesBody
from ...protocol.bodies.messages import Function, Schema
from .answers import THINKING_MARKS, opened_by
from .tool_calls import CallFormat, call_format

# Small models fill free whitespace until their tokens run out. This still allows indented JSON.
_SPACING = {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_GAP = r"/[ \n]{1,2}/?"
_ANY_TEXT = "/(?s:.*)/"


def for_completion(body: ChoicesBody) -> str | None:
    schema = _answer_schema(body)
    return None if schema is None else f"start: {_json(schema)}"


def for_chat(tokenizer: Tokenizer, body: ChatBody, template: str, prompt_text: str) -> str | None:
    schema = _answer_schema(body)
    functions = [tool.function for tool in body.callable_tools]
    must_call = bool(functions) and body.tool_choice != "auto"
    if schema is None and not must_call and not any(function.strict for function in functions):
        return None
    rules, answers = [], []
    if functions:
        style = call_format(template)
        several = body.parallel_tool_calls and isinstance(body.tool_choice, str)
        rules += _call_rules(tokenizer, style, functions, several)
        answers.append("calls")
        if not must_call and schema is None:
            rules.append(f"TEXT: {_text_without_calls(style)}")
            answers.append("TEXT calls?" if style.opener in tokenizer.added_ids else "TEXT")
    if schema is not None and not must_call:
        rules.append(f"document: {_json(schema)}")
        answers.append("document")
    thinking, thinking_rules = _thinking(tokenizer, template, prompt_text)
    return "\n".join([f"start: {thinking} ({' | '.join(answers)})", *rules, *thinking_rules])


def _answer_schema(body: ChoicesBody) -> Schema | None:
    return body.response_format.answer_schema if body.response_format else None


def _json(schema: Schema) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def _mark(tokenizer: Tokenizer, mark: str) -> str:
    """A mark that has a token of its own is written with that token."""
    return f"<[{tokenizer.added_ids[mark]}]>" if mark in tokenizer.added_ids else json.dumps(mark)


def _call_rules(
    tokenizer: Tokenizer, style: CallFormat, functions: Sequence[Function], several: bool
) -> list[str]:
    rules = [f"call: {' | '.join(f'call_{number}' for number in range(len(functions)))}"]
    for number, function in enumerate(functions):
        if style.arguments_mark:
            head, tail = f"{json.dumps(function.name)} {_mark(tokenizer, style.arguments_mark)}", ""
        else:
            name = json.dumps(function.name, ensure_ascii=False)
            head, tail = json.dumps(f'{{"name": {name}, "{style.arguments_key}": '), '"}"'
        rules.append(f"call_{number}: {head} arguments_{number} {tail}")
        rules.append(
            f"arguments_{number}: {_json({'type': 'object', **(function.parameters or _NO_ARGUMENTS)})}"
        )
    opener = f"{_mark(tokenizer, style.opener)} {_GAP}" if style.opener else ""
    if style.listed:
        more = '(", " call)*' if several else ""
        return [f'calls: {opener} "[" call {more} "]"', *rules]
    closer = f"{_GAP} {_mark(tokenizer, style.closer)}" if style.closer else ""
    more = f"({_GAP} marked_call)*" if several and style.opener else ""
    return [f"calls: marked_call {more}", f"marked_call: {opener} call {closer}", *rules]


def _text_without_calls(style: CallFormat) -> str:
    """So that a call, if the model makes one, can only come from the rules that hold it to its schema."""
    not_json = r"/\s*[^\s{](?s:.*)/"
    return f"{not_json} & ~/(?s:.*){_escape(style.opener)}(?s:.*)/" if style.opener else not_json


def _thinking(tokenizer: Tokenizer, template: str, prompt_text: str) -> tuple[str, list[str]]:
    """A reasoning model may think freely before the part that the grammar holds."""
    opened = opened_by(prompt_text)
    marks = opened or next((marks for marks in THINKING_MARKS if marks.closer in template), None)
    if marks is None or prompt_text.rstrip().endswith(marks.closer):
        return "", []
    if marks.closer in tokenizer.added_ids:
        text = f"{_ANY_TEXT} & ~/(?s:.*){_escape(marks.closer)}(?s:.*)/"
        rules = [f"thought: THOUGHT {_mark(tokenizer, marks.closer)}", f"THOUGHT: {text}"]
    else:
        rules = [f"thought[lazy]: /(?s:.*){_escape(marks.closer)}/"]
    return f"thought {_GAP}" if opened else f"({_mark(tokenizer, marks.opener)} thought {_GAP})?", rules


def _escape(text: str) -> str:
    return re.escape(text).replace("/", r"\/")
