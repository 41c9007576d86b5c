"""Reading a JSON schema: what a part refers to, which types it allows, and what an unquoted value means."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ..protocol.bodies.messages import Schema

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_MAX_HOPS = 32  # references may form a circle


def resolved(part: Any, root: Schema) -> Schema:
    """With its `$ref` or its lone `allOf` filled in. What cannot be found allows anything."""
    for _ in range(_MAX_HOPS):
        if not isinstance(part, dict):
            break
        if isinstance(reference := part.get("$ref"), str):
            key, target = "$ref", _pointed_at(reference, root)
        elif isinstance(part.get("allOf"), list) and len(part["allOf"]) == 1:
            key, target = "allOf", part["allOf"][0]
        else:
            return part
        rest = {name: value for name, value in part.items() if name != key}
        part = {**target, **rest} if isinstance(target, dict) else rest
    return {}


def branches(part: Any, root: Schema) -> list[Schema]:
    """The alternatives that a part allows, each with one `type`, or with none if it allows any."""
    found: list[Schema] = []
    waiting = [part]
    for _ in range(_MAX_HOPS**2):
        if not waiting:
            return found
        schema = resolved(waiting.pop(0), root)
        key = next((key for key in ("anyOf", "oneOf") if isinstance(schema.get(key), list)), None)
        if key:
            rest = {name: value for name, value in schema.items() if name != key}
            waiting += [{**rest, **option} for option in schema[key] if isinstance(option, dict)]
        else:
            found += _by_type(schema)
    return [{}]


def choices(schema: Schema) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def typed(arguments: Mapping[str, Any], parameters: Schema) -> dict[str, Any]:
    """Tagged arguments leave strings unquoted, so only the function's schema tells "1.10" from 1.1."""
    schema = resolved(parameters, parameters)
    declared = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
    other = schema.get("additionalProperties")
    return {
        key: _value(written, branches(declared.get(key, other), parameters))
        if isinstance(written, str)
        else written
        for key, written in arguments.items()
    }


def _value(written: str, options: list[Schema]) -> Any:
    allowed = {option.get("type") for option in options}
    try:
        word = _PYTHON_WORDS.get(written.strip(), written)
        value = json.loads(word, parse_float=_finite, parse_constant=_finite)
    except ValueError:
        return written
    kind = _type_of(value)
    fits = kind != "string" and (kind in allowed or (kind == "integer" and "number" in allowed))
    is_listed = any(written in (choices(option) or ()) for option in options)
    return written if "string" in allowed and (is_listed or not fits) else value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("JSON has no such number")
    return number


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _by_type(schema: Schema) -> Iterator[Schema]:
    stated = schema.get("type") or list(dict.fromkeys(map(_type_of, choices(schema) or ())))
    kinds = [kind for kind in (stated if isinstance(stated, list) else [stated]) if isinstance(kind, str)]
    yield from ({**schema, "type": kind} for kind in kinds)
    if not kinds:
        yield {name: value for name, value in schema.items() if name != "type"}
    elif schema.get("nullable") is True:  # OpenAPI's way, and transformers', to say that null will do
        yield {"type": "null"}


def _pointed_at(reference: str, root: Schema) -> Any:
    target: Any = root if reference.partition("/")[0] == "#" else None
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target
