"""The ways in which models write function calls, and how to read them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...protocol.bodies.messages import Function

Call = tuple[str, Any]  # a function's name and its arguments
Functions = Mapping[str, Function]

_XML_FUNCTION = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_GAP = re.compile(r"(?:[\s;]|</?tool_call>|<\|python_tag\|>|\[TOOL_CALLS\])*")
_NAME_THEN_ARGUMENTS = re.compile(r"([\w.:/-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]")
_JSON = json.JSONDecoder()

MARKS = frozenset({"<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"})


@dataclass(frozen=True, slots=True)
class CallFormat:
    """How a grammar writes calls so that they look like the model's own."""

    opener: str = ""
    closer: str = ""
    arguments_key: str = "arguments"
    arguments_mark: str = ""  # if set, a call is NAME, this mark and the arguments, not one JSON object
    listed: bool = False  # one opener, then a JSON list of all the calls


def call_format(template: str) -> CallFormat:
    if "[TOOL_CALLS]" in template:  # Mistral
        if "[ARGS]" in template:
            return CallFormat("[TOOL_CALLS]", arguments_mark="[ARGS]")
        return CallFormat("[TOOL_CALLS]", listed=True)
    if "<tool_call>" not in template and '"parameters"' in template:  # Llama 3
        return CallFormat(arguments_key="parameters")
    return CallFormat("<tool_call>", "</tool_call>")  # Hermes, Qwen, SmolLM3, and templates without tools


def split_calls(text: str, functions: Sequence[Function]) -> tuple[str, list[Call]]:
    """The text around the calls, and the calls. Unless every call is whole and known, it all stays text."""
    known = {function.name: function for function in functions}
    marked = [
        at for mark in ("<tool_call>", "<|python_tag|>", "[TOOL_CALLS]") if (at := text.find(mark)) >= 0
    ]
    for start in dict.fromkeys([0, min(marked, default=0)]):  # a bare call's arguments may quote a mark
        try:
            calls, end = _read_calls(text, start, known)
        except (ValueError, RecursionError):
            continue
        if calls:
            return (text[:start] + text[end:]).strip(), calls
    return text, []


def _read_calls(text: str, position: int, known: Functions) -> tuple[list[Call], int]:
    calls: list[Call] = []
    while True:
        gap = _GAP.match(text, position)
        assert gap
        position = gap.end()
        if xml := _XML_FUNCTION.match(text, position):
            found, position = [_xml_call(xml[1], xml[2], known)], xml.end()
        elif named := _NAME_THEN_ARGUMENTS.match(text, position):
            arguments, position = _JSON.raw_decode(text, named.end())
            found = [(named[1], arguments)]
        elif text.startswith(("{", "["), position):
            value, position = _JSON.raw_decode(text, position)
            found = [_json_call(item) for item in (value if isinstance(value, list) else [value])]
        else:
            return calls, position
        if not all(name in known and isinstance(arguments, dict) for name, arguments in found):
            raise ValueError("not a call to a known function")
        calls += found


def _json_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("not a call")
    return value["name"], value.get("arguments", value.get("parameters"))


def _xml_call(name: str, parameters: str, known: Functions) -> Call:
    """Qwen's XML leaves strings unquoted, so only the function's schema tells "7" from 7."""
    declared = ((name in known and known[name].parameters) or {}).get("properties")

    def value(key: str, written: str) -> Any:
        schema = declared.get(key) if isinstance(declared, dict) else None
        if isinstance(schema, dict) and schema.get("type") == "string":
            return written
        try:
            return json.loads({"True": "true", "False": "false", "None": "null"}.get(written, written))
        except ValueError:
            return written

    return name, {key: value(key, written) for key, written in _XML_PARAMETER.findall(parameters)}
