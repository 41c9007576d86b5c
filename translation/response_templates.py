"""Response templates, which tell transformers' parser where a reply's parts are: the checkpoint's, and ours.

Here a field's name is its kind: it begins with `reasoning`, `content`, `calls` or `other`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from .families import GEMMA_QUOTE, Thinking

Field = dict[str, Any]
Fields = dict[str, Field]

_KINDS = {
    **dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "reasoning"),
    "content": "content",
    "tool_calls": "calls",
}
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")

# The patterns are for the `regex` package. \G is where the reply begins, or the part before ends.
_NAME = r"(?P<name>[\w.:/-]+)"
# A whole object or list, whose strings may quote any mark; failing that its first bracket, which is no JSON.
_JSON = r'(?P<json>(?P<whole>[\[{](?:[^"\[\]{}]++|"(?:\\.|[^"\\])*+"|(?&whole))*+[\]}])|[\[{])'
_CALLS, _CALL, _SEPARATOR, _CALL_END, _CALLS_END = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")  # DeepSeek's
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_OPENERS = ("<tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "<|tool_call|>")
_CLOSERS = ("</tool_call>", "<|/tool_call|>", "</function>", _CALL_END, _CALLS_END)
_OPENER = f"(?:{'|'.join(map(re.escape, _OPENERS))})"
_OPENED = rf"(?:{_OPENER}\s*+){{1,2}}+"
_START = rf"(?:{_OPENED}|\G\s*+)"
_CALL_LIKE = r'\[?\s*\{\s*"(?:name|type|id|arguments|parameters)"'
_END = rf"(?:[\s;]|```(?={_CALL_END})|{'|'.join(map(re.escape, _CLOSERS))}|<tool_call>\s*\Z)*"
_NAMED_CALL = {"name": "{name}", "arguments": "{content}"}

_CALL_FIELDS: Fields = {
    "calls_json": {  # Hermes, Llama 3, Mistral, Phi-4. With no mark, it must begin as a call does
        "open_pattern": rf"(?:{_OPENED}|\G\s*+(?={_CALL_LIKE})){_JSON}",
        "close_pattern": _END,
        "transform": "{json}",
    },
    "calls_named": {  # later Mistrals, Functionary, DeepSeek
        "open_pattern": (
            rf"(?:{_START}(?:{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]|<function={_NAME}>\s*)"
            rf"|(?:{_CALLS}\s*)?{_CALL}(?:function{_SEPARATOR}{_NAME}\s*```json|{_NAME}{_SEPARATOR})\s*){_JSON}"
        ),
        "close_pattern": _END,
        "transform": {"name": "{name}", "arguments": "{json}"},
    },
    "calls_qwen": {
        "open_pattern": rf"{_START}<function={_NAME}>(?=\s*<)",
        "close_pattern": rf"</function>{_END}",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?(?:</parameter>|\Z)"},
        "transform": _NAMED_CALL,
    },
    "calls_glm": {
        "open_pattern": rf"<tool_call>\s*{_NAME}\s*(?=<arg_key>|</tool_call>)",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)(?:</arg_value>|\Z)"
        },
        "transform": _NAMED_CALL,
    },
    "calls_gemma": {
        "open_pattern": rf"<\|tool_call>call:{_NAME}",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [[GEMMA_QUOTE, GEMMA_QUOTE]]},
        "transform": _NAMED_CALL,
    },
}
# A field can match only in a text that has its sign.
_SIGNS = {
    "calls_json": re.compile('"name"'),
    "calls_named": re.compile(rf"\[ARGS\]|<function=[^<>]*>\s*[\[{{]|{_SEPARATOR}"),
    "calls_qwen": re.compile(r"<function=[^<>]*>\s*<"),
    "calls_glm": re.compile(r"<tool_call>\s*+[\w.:/-]++\s*+<"),
    "calls_harmony": re.compile(r"to=functions\."),
    "reasoning_harmony": re.compile(r"<\|channel\|>analysis"),
    "calls_gemma": re.compile(r"<\|tool_call>"),
}
# For each way to open a call, what closes it; None if only the reply's end does.
CALL_SPANS: Mapping[str, str | None] = dict.fromkeys((*_OPENERS, _CALL)) | {
    "<tool_call>": "</tool_call>",
    "<function=": "</function>",
    "<|tool_call>": "<tool_call|>",
}
CALL_MARKS = frozenset(
    {*_OPENERS, *_CLOSERS, _CALLS, _CALL, _SEPARATOR, "[CALL_ID]", "[ARGS]"}
    | {"<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|tool_call>", "<tool_call|>", GEMMA_QUOTE}
)

HARMONY_MARKS = frozenset(
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call")
)
HARMONY_FIELDS: Fields = {
    "reasoning_harmony": {"open_pattern": r"<\|channel\|>analysis ?<\|message\|>", "close": "<|end|>"},
    "calls_harmony": {
        "open_pattern": (
            rf"(?:<\|channel\|>\w+)? ?to=functions\.(?>{_NAME})"
            r"(?: |<\|(?:channel|constrain)\|>|\w){0,64}+<\|message\|>"
        ),
        "close": ["<|call|>", "<|end|>"],
        "content": "json",
        "transform": _NAMED_CALL,
    },
    # The answer is whatever else stands between the headers.
    "content": {
        "close_pattern": r"<\|(?:message|end|call)\|>|<\|(?:start|channel|constrain)\|> ?\w*(?: json)?"
    },
}


def by_marks(thinking: Sequence[Thinking]) -> Fields:
    """A model does not always write its own family's calls, so every kind is read."""
    thoughts = {
        f"reasoning_{number}": {
            "open_pattern": ("" if marks.anywhere else r"\A\s*") + re.escape(marks.opener.rstrip()),
            "close": marks.closer,
        }
        for number, marks in enumerate(thinking)
    }
    return {**thoughts, **_CALL_FIELDS, "content": {}}


def of_checkpoint(declared: Mapping[str, Any]) -> Fields:
    """Its fields, such that texts come as the model wrote them, and a reply may lack any part."""
    fields = {}
    for name, field in declared["fields"].items():
        kind = _KINDS.get(name, "other")
        if kind == "calls":
            options = dict(field.get("content_args", {}))
            if options.get("value_parser") == {"name": "json", "args": {"allow_non_json": True}}:
                del options["value_parser"]  # it would make 1.1 of "1.10" without asking the schema
            fields[f"{kind}_{name}"] = {**field, "optional": True, "content_args": options}
        else:
            marks = {key: field[key] for key in _DELIMITERS if key in field}
            fields[f"{kind}_{name}"] = marks | {"transform": "{content}"}  # or a named group is refused
    return fields


def useful_for(text: str, fields: Fields) -> Fields:
    """After each part, the parser searches the rest for every field. A model that loops writes thousands."""
    return {name: field for name, field in fields.items() if name not in _SIGNS or _SIGNS[name].search(text)}


def kind_of(name: str) -> str:
    return name.partition("_")[0]


def has_untyped_arguments(field: Field) -> bool:
    options = field.get("content_args", {})
    return field.get("content") in ("xml-inline", "kv-lines") and "value_parser_by" not in options


def literal(field: Field, side: str) -> str | None:
    """A field's `open` or `close` mark, if that is one fixed text."""
    if (mark := field.get(side)) is not None:
        marks = [mark] if isinstance(mark, str) else mark
        return marks[0] if len(marks) == 1 else None
    pattern = field.get(f"{side}_pattern", "").removeprefix(r"\s*").removesuffix(r"\s*")
    is_fixed = re.fullmatch(r"(?:\\\W|[^\\.^$*+?()\[\]{}|])+", pattern)
    return re.sub(r"\\(\W)", r"\1", pattern) if is_fixed else None
