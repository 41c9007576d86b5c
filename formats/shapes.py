"""The one type that holds every value of a JSON column without changing any, if there is one."""

from typing import Any, Literal, TypeAlias

MAX_FIELDS = 256
EXACT_IN_FLOAT = 2**53

# None: only nulls so far. A list holds its items' shape. `long` is an integer that a float would round.
# `unreal` is the texts that stand for NaN and the infinities: numbers among numbers, and otherwise texts.
Scalar = Literal["bool", "int", "long", "float", "unreal", "str", "mixed"]
Shape: TypeAlias = "Scalar | list[Shape] | dict[str, Shape] | None"

_PLAIN: dict[type, Shape] = {str: "str", bool: "bool", float: "float"}
_WIDER: dict[frozenset[str], Shape] = {
    frozenset({"int", "float"}): "float",
    frozenset({"int", "long"}): "long",
    frozenset({"unreal", "int"}): "float",
    frozenset({"unreal", "float"}): "float",
    frozenset({"unreal", "str"}): "str",
}
_UNREAL = ("NaN", "Infinity", "-Infinity")


def merge(shape: Shape, value: Any) -> Shape:
    """`shape`, widened to hold `value` too."""
    if value is None or shape == "mixed":
        return shape
    if (own := _scalar_shape(value)) is not None:
        if shape is None or shape == own:
            return own
        return _WIDER.get(frozenset({shape, str(own)}), "mixed") if isinstance(shape, str) else "mixed"
    if isinstance(value, list):
        if not isinstance(shape, list | None):
            return "mixed"
        items = shape[0] if shape else None
        for item in value:
            items = merge(items, item)
        return [items]
    if not isinstance(shape, dict | None):
        return "mixed"
    fields = shape or {}
    for name, item in value.items():
        fields[name] = merge(fields.get(name), item)
    return fields if len(fields) <= MAX_FIELDS else "mixed"


def join(first: Shape, second: Shape) -> Shape:
    """The shape that holds the values of both."""
    if first is None or second is None or first == second:
        return second if first is None else first
    if isinstance(first, list) and isinstance(second, list):
        return [join(first[0], second[0])]
    if isinstance(first, dict) and isinstance(second, dict):
        fields = {name: join(first.get(name), second.get(name)) for name in first | second}
        return fields if len(fields) <= MAX_FIELDS else "mixed"
    return _WIDER.get(frozenset({str(first), str(second)}), "mixed")


def _scalar_shape(value: Any) -> Shape:
    if type(value) is int:
        return "int" if abs(value) <= EXACT_IN_FLOAT else "long" if -(2**63) <= value < 2**63 else "mixed"
    return "unreal" if value in _UNREAL else _PLAIN.get(type(value))
