"""Splits a JSON schema into what a grammar can enforce while decoding, and a check of the finished answer."""

import functools
import ipaddress
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import jsonschema_rs

from ..protocol.bodies.messages import Schema
from ..protocol.errors import RequestError
from .schemas import choices, resolved

# Small models fill free whitespace until their tokens run out. This still allows indented JSON.
_SPACING = {"whitespace_pattern": r"[ ]|\n[ \t]{0,32}"}
_MAX_REASON_CHARACTERS = 300
_MAX_LISTED_SET = 5  # a set of up to so many possible members is enforced, by listing its 326 spellings

_HEX = "[0-9a-fA-F]"
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_STANDARD_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}
_ADDRESS = "[0-9a-fA-F:.]{2,45}"
_ADDRESS_READERS: dict[str, Callable[[str], object]] = {
    "ipvanyaddress": ipaddress.ip_address,
    "ipvanynetwork": ipaddress.ip_network,
    "ipv4network": ipaddress.IPv4Network,
    "ipv6network": ipaddress.IPv6Network,
    "ipvanyinterface": ipaddress.ip_interface,
    "ipv4interface": ipaddress.IPv4Interface,
    "ipv6interface": ipaddress.IPv6Interface,
}
# pydantic's own. Those not here, such as `path` and `password`, allow any string.
_PYDANTIC_FORMATS = {
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
        for version in range(1, 9)
    },
    **{
        name: f"({letter}{{4}})*({letter}{{2}}==|{letter}{{3}}=)?"
        for name, letter in (("base64", "[A-Za-z0-9+/]"), ("base64url", "[A-Za-z0-9_-]"))
    },
    "fraction": r"-?[0-9]+(/[1-9][0-9]*|\.[0-9]+)?",
    **{name: _ADDRESS + "(/[0-9]{1,3})?" * ("address" not in name) for name in _ADDRESS_READERS},
}
FORMAT_PATTERNS = _STANDARD_FORMATS | _PYDANTIC_FORMATS

_NAMED_PARTS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_PARTS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "then", "else")


@dataclass(frozen=True, slots=True)
class Constraint:
    enforced: Schema  # allows all that the caller's schema does
    is_exact: bool  # and nothing else
    _validator: jsonschema_rs.Validator | None

    @property
    def rule(self) -> str:
        return json_rule(self.enforced, lenient=not self.is_exact)

    def check(self, value: Any, subject: str) -> None:
        try:
            if self._validator:
                self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            place = "".join(f"[{step!r}]" for step in error.instance_path)
            reason = error.message  # it begins with the value, which may be long
            reason = (
                reason if len(reason) <= _MAX_REASON_CHARACTERS else f"...{reason[-_MAX_REASON_CHARACTERS:]}"
            )
            raise broken(f"{subject} breaks its schema{place and ' at '}{place}: {reason}") from None
        except ValueError as error:  # such as half of a surrogate pair
            raise broken(f"{subject} cannot be checked against its schema: {error}") from None


def broken(message: str) -> RequestError:
    return RequestError(message, code="invalid_answer")


def json_rule(schema: Schema, *, lenient: bool) -> str:
    """`lenient` passes over the keywords that llguidance cannot enforce."""
    options = _SPACING | {"lenient": True} if lenient else _SPACING
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def constraint_for(schema: Schema) -> Constraint:
    return _constraint(json.dumps(schema))


@functools.lru_cache(maxsize=64)
def _constraint(source: str) -> Constraint:
    schema = json.loads(source)
    is_exact = compiles(json_rule(schema, lenient=False))
    validator = None
    try:
        meant = _rewritten(schema, lambda part: _with_named_keys(_with_null(part), schema))
        validator = jsonschema_rs.validator_for(
            meant, formats=_FORMAT_CHECKS, validate_formats=True, offline=True
        )
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        if not is_exact:
            message = f"the schema cannot be used: {str(error).splitlines()[0]}"
            raise RequestError(message, code="invalid_grammar") from None
    enforced = schema if is_exact else _rewritten(meant, functools.partial(_enforceable, root=meant))
    return Constraint(enforced, is_exact, validator)


def compiles(rule: str) -> bool:
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: {rule}")


def _rewritten(part: Any, change: Callable[[Schema], Schema]) -> Any:
    if isinstance(part, list):
        return [_rewritten(item, change) for item in part]
    if not isinstance(part, dict):
        return part
    inner = {key: _rewritten(part[key], change) for key in _PARTS if key in part}
    for key in _NAMED_PARTS:
        if isinstance(part.get(key), dict):
            inner[key] = {name: _rewritten(item, change) for name, item in part[key].items()}
    return change(part | inner)


def _with_null(schema: Schema) -> Schema:
    """`nullable`, which OpenAPI and transformers write, in JSON Schema's own words."""
    if (
        schema.get("nullable") is not True
        or schema.get("type") in ("null", None)
        or isinstance(schema["type"], list)
    ):
        return schema
    listed = {"enum": [*schema["enum"], None]} if isinstance(schema.get("enum"), list) else {}
    return schema | listed | {"type": [schema["type"], "null"]}


def _with_named_keys(schema: Schema, root: Schema) -> Schema:
    """A dict whose keys are an enum, as optional properties. In JSON, even an IntEnum's keys are text."""
    keys = choices(resolved(schema.get("propertyNames"), root))
    if keys is None or "properties" in schema or "patternProperties" in schema:
        return schema
    names = [key if isinstance(key, str) else json.dumps(key) for key in keys]
    properties = dict.fromkeys(names, schema.get("additionalProperties", True))
    return _without(schema, "propertyNames") | {"properties": properties, "additionalProperties": False}


def _enforceable(schema: Schema, root: Schema) -> Schema:
    """Says what it can in the keywords that llguidance knows."""
    if "pattern" in schema and not compiles(json_rule({"pattern": schema["pattern"]}, lenient=True)):
        schema = _without(schema, "pattern")  # it looks ahead or behind
    if schema.get("format") in _PYDANTIC_FORMATS:
        schema = {"pattern": f"^({_PYDANTIC_FORMATS[schema['format']]})$"} | schema
    key_pattern = FORMAT_PATTERNS.get(resolved(schema.get("propertyNames"), root).get("format", ""))
    if key_pattern and "properties" not in schema and "patternProperties" not in schema:
        values = {f"^({key_pattern})$": schema.get("additionalProperties", True)}
        schema = schema | {"patternProperties": values, "additionalProperties": False}
    members = choices(resolved(schema.get("items"), root))
    if (
        schema.get("uniqueItems")
        and members
        and schema.get("type") == "array"
        and "prefixItems" not in schema
    ):
        most = min(len(members), schema.get("maxItems", len(members)))
        schema = schema | {"maxItems": most}
        if len(members) <= _MAX_LISTED_SET:
            sizes = range(int(schema.get("minItems", 0)), int(most) + 1)
            schema = {"enum": [list(each) for size in sizes for each in permutations(members, size)]} | schema
    return schema


def _without(schema: Schema, key: str) -> Schema:
    return {name: value for name, value in schema.items() if name != key}


def _has_format(name: str, text: str) -> bool:
    try:
        _ADDRESS_READERS.get(name, str)(text)
    except ValueError:
        return False
    return re.fullmatch(_PYDANTIC_FORMATS[name], text) is not None


_FORMAT_CHECKS: dict[str, Any] = {name: functools.partial(_has_format, name) for name in _PYDANTIC_FORMATS}
