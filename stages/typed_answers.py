"""Answers that are held to a job's `schema`: the types of their fields, and their values in those types."""

import json
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache, reduce
from typing import Any

from ..formats.shapes import Shape, join
from ..protocol.bodies.generation import GUIDES
from ..protocol.bodies.messages import Schema
from ..protocol.errors import RequestError
from ..rows.answers import answers_in
from ..translation.constraints import broken, compiles, constraint_for
from ..translation.schemas import branches

MAX_PARTS = 5000  # references can make a short schema stand for a vast one
MAX_DEPTH = 32
_SCALARS: Mapping[str, Shape] = {"string": "str", "boolean": "bool", "integer": "int", "number": "float"}


def check_schema(schema: Schema, params: Mapping[str, Any]) -> None:
    if params.keys() & {"response_format", *GUIDES} or "format" in params.get("text", ()):
        raise RequestError("give `schema` or a format in `params`, not both", param="schema")
    if not schema.keys() & {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"} or (
        schema.get("type") in ("json_schema", "json_object")
    ):
        message = '`schema` must be a JSON schema itself, such as {"type": "object", "properties": {...}}'
        raise RequestError(message, param="schema")
    try:
        usable = compiles(constraint_for(schema).rule)
    except RequestError as error:
        raise RequestError(error.message, code=error.code, param="schema") from None
    if not usable:
        raise RequestError("no answer can be held to `schema`", code="invalid_grammar", param="schema")


def check_answers(reply: dict[str, Any], schema: Schema) -> None:
    """The row fails unless each of its answers fills the columns."""
    for answer in answers_in(reply):
        if answer["finish_reason"] == "length":
            message = "the answer was cut short, so it does not fit the `schema`; raise `max_tokens`"
            raise RequestError(message, code="answer_cut_short", param="max_tokens")
        if answer["finish_reason"] == "tool_calls":
            raise broken("the model called a tool, and so gave no answer that fits the `schema`")
        try:
            typed_answer(answer["output"], shape_of(schema))
        except (ValueError, OverflowError, RecursionError) as error:
            raise broken(f"the answer does not fit the columns of the `schema`: {error}") from None


def shape_of(schema: Schema) -> Shape:
    """A dict if the answer has fields. What has no one type, such as a tree, is "mixed"."""
    return _shape_of_text(json.dumps(schema))


def typed_answer(text: str, shape: Shape) -> Any:
    return _typed(json.loads(text, parse_float=_finite, parse_constant=_finite), shape)


@lru_cache(maxsize=64)
def _shape_of_text(text: str) -> Shape:
    root = json.loads(text)
    return _shape(root, root, (), iter(range(MAX_PARTS)))


def _shape(part: Any, root: Schema, within: tuple[int, ...], budget: Iterator[int]) -> Shape:
    if id(part) in within or len(within) > MAX_DEPTH or next(budget, None) is None:
        return "mixed"

    def of_branch(branch: Schema) -> Shape:
        match branch:
            case {"type": "null"}:
                return None
            case {"properties": dict(fields)} if fields and branch.get("type", "object") == "object":
                return {name: _shape(field, root, inside, budget) for name, field in fields.items()}
            case {"type": "array", "items": items} if "prefixItems" not in branch:
                return [_shape(items, root, inside, budget)]
        return _SCALARS.get(branch.get("type", ""), "mixed")

    inside = (*within, id(part))
    return reduce(join, map(of_branch, branches(part, root)), None)


def _typed(value: Any, shape: Shape) -> Any:
    match value, shape:
        case (None, _) | (_, "mixed") | (str(), "str") | (bool(), "bool"):
            return value
        case dict(), dict(fields):
            return {name: _typed(value.get(name), field) for name, field in fields.items()}
        case list(), [items]:
            return [_typed(item, items) for item in value]
        case int() | float(), "float":
            return float(value)
        case int() | float(), "int" if value == int(value):
            if not -(2**63) <= value < 2**63:
                raise ValueError("an integer needs more than 64 bits; give its field a `maximum`")
            return int(value)
    raise ValueError("a value is not of its field's type")


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is too large; give its field a `maximum`")
    return number
