"""Grammars for a call's arguments where the model does not write JSON: tagged values, and Gemma's objects.

They hold names, types, choices, lengths and patterns. The finished call is checked against the whole schema.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..protocol.bodies.messages import Schema
from .constraints import FORMAT_PATTERNS, compiles, json_rule
from .families import GEMMA_QUOTE, Tags
from .lark import ANY_TEXT, GAP, Rules, either, escape
from .schemas import branches, choices, resolved

_BITS = 63  # a rule's parameter notes which members were written; any further ones are left to the check
_PYTHON_WORDS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}  # as some templates print them
_IN_LARK = {"/": r"\/", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}  # a schema's digits and letters are ASCII's
_KEY = r"/[A-Za-z0-9_]{1,64}/"


def tagged(rules: Rules, tags: Tags, root: Schema) -> str:
    def value(part: Any) -> str:
        options = [{"type": "string", **option} for option in branches(part, root)]
        texts = [_text(option) for option in options if option["type"] == "string"]
        if ANY_TEXT in texts:
            return rules.until(tags.closer)
        written = [rules.until(tags.closer, either(*texts))] if texts else []
        for option in options:
            if option["type"] != "string":
                words = [] if choices(option) else _PYTHON_WORDS.get(option["type"], [])
                written.append(f"{either(_json(rules, option, root), *words)} {rules.spell(tags.closer)}")
        return either(*written)

    def member(key: str | None, part: Any) -> str:
        before, after = tags.key.split("KEY")
        name = (
            rules.spell(before + key + after) if key else f"{rules.spell(before)} {_KEY} {rules.spell(after)}"
        )
        opener = f"{GAP} {rules.spell(tags.opener)}" if tags.opener else ""
        return f"{GAP} {name} {opener} {value(part)}"

    return f"{_members(rules, resolved(root, root), member, '')} {GAP}"


class GemmaValues:
    """Like JSON with bare keys, and with a mark in place of the quotes."""

    def __init__(self, rules: Rules, root: Schema) -> None:
        self._rules = rules
        self._root = root
        self._known: dict[str, str] = {}

    def rule(self, part: Any) -> str:
        key = json.dumps(part)
        if key not in self._known:
            self._known[key] = name = self._rules.name()  # named first, since a schema may hold itself
            self._rules.define(name, either(*map(self._option, branches(part, self._root))))
        return self._known[key]

    def _option(self, schema: Schema) -> str:
        rules = self._rules
        match schema.get("type"):
            case None:
                kinds = ("string", "number", "boolean", "null", "array", "object")
                return self.rule({**schema, "type": list(kinds)})
            case "string":
                return f"{rules.spell(GEMMA_QUOTE)} {rules.until(GEMMA_QUOTE, _text(schema))}"
            case "array" if "prefixItems" not in schema:
                item, least, most = (
                    self.rule(schema.get("items")),
                    schema.get("minItems", 0),
                    schema.get("maxItems"),
                )
                more = f'("," {item})' + ("*" if most is None and least < 2 else "")
                if most is not None or least > 1:
                    more += f"{{{max(int(least) - 1, 0)},{'' if most is None else int(most) - 1}}}"
                items = "" if most == 0 else f"({item} {more if most != 1 else ''}){'' if least else '?'}"
                return f'"[" {items} "]"'
            case "array" if len(schema["prefixItems"]) == schema.get("maxItems") == schema.get("minItems"):
                return '"[" ' + ' "," '.join(map(self.rule, schema["prefixItems"])) + ' "]"'
            case "object" if choices(schema) is None:
                return f'"{{" {_members(rules, schema, self._member, json.dumps(","))} "}}"'
            case _:
                return _json(rules, schema, self._root)

    def _member(self, key: str | None, part: Any) -> str:
        # Only a word can be read back without its quotes.
        name = _KEY if key is None else json.dumps(key if re.fullmatch(r"\w+", key) else json.dumps(key))
        return f'{name} ":" {self.rule(part)}'


def _members(rules: Rules, schema: Schema, member: Callable[[str | None, Any], str], comma: str) -> str:
    """An object's properties in any order, each at most once. Gemma sorts them, and others need not."""
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    other = schema.get("additionalProperties", True)
    declared: Mapping[str, Any] = schema.get("properties", {})
    parts = dict.fromkeys(required, other) | {name: p for name, p in declared.items() if p is not False}
    if not parts:
        if other is False and "patternProperties" not in schema:
            return ""
        free = rules.add(member(None, other))
        return f"({free} ({comma} {free})*)?"
    names = sorted(parts, key=lambda name: name not in required)
    needed = min(len(set(required)), _BITS)
    rest, firsts = rules.name(), []
    steps = ['""' + f" %if is_ones([0:{needed}])" * bool(needed)]
    for bit, name in enumerate(names):
        rule, has_bit = rules.add(member(name, parts[name])), bit < _BITS
        firsts.append(f"{rule} {rest}::{hex(has_bit << bit)}")
        steps.append(
            f"{comma} {rule} {rest}::" + (f"set_bit({bit}) %if bit_clear({bit})" if has_bit else "_")
        )
    rules.define(f"{rest}::_", " | ".join(steps))
    return either(*firsts) + "?" * (not needed)


def _text(schema: Schema) -> str:
    """A terminal for a string that stands without quotes or escapes."""
    if texts := [text for text in choices(schema) or () if isinstance(text, str)]:
        return either(*(f"/{escape(text)}/" if text else '""' for text in texts))
    limits = []
    if "minLength" in schema or "maxLength" in schema:
        limits.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
    if known := FORMAT_PATTERNS.get(schema.get("format", "")):
        limits.append(_terminal(known))
    # Lark's patterns are anchored as a whole, so one with alternatives at its top is left to the check.
    if (pattern := schema.get("pattern")) and "|" not in re.sub(r"\(.*\)", "", pattern):
        start = "" if pattern.startswith("^") else "(?s:.*)"
        end = "" if pattern.endswith("$") else "(?s:.*)"
        terminal = _terminal(f"{start}({pattern.removeprefix('^').removesuffix('$')}){end}")
        limits += [terminal] * compiles(terminal)
    return f"({' & '.join(limits)})" if limits else ANY_TEXT


def _terminal(pattern: str) -> str:
    return "/" + re.sub(r"\\.|/", lambda match: _IN_LARK.get(match[0], match[0]), pattern) + "/"


def _json(rules: Rules, part: Schema, root: Schema) -> str:
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return rules.add(json_rule(definitions | part, lenient=True))
