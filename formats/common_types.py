"""The Arrow type that holds the values of two others, if there is one that changes none."""

from collections.abc import Callable

import pyarrow as pa
from pyarrow import types

from .arrow_schemas import MAX_KEPT_BYTES
from .shapes import Shape

Test = Callable[[pa.DataType], bool]

_TEXTS: tuple[Test, ...] = (types.is_string, types.is_large_string, types.is_string_view)
_BYTES: tuple[Test, ...] = (types.is_binary, types.is_large_binary, types.is_binary_view)
_LISTS: tuple[Test, ...] = (
    types.is_list,
    types.is_large_list,
    types.is_fixed_size_list,
    types.is_list_view,
    types.is_large_list_view,
)


class Clash(Exception):
    pass


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    def both(*tests: Test) -> bool:
        return _is(first, *tests) and _is(second, *tests)

    if first == second or types.is_null(first) or types.is_null(second):
        return second if types.is_null(first) else first
    if both(*_TEXTS):
        return pa.large_string()
    if both(*_BYTES, types.is_fixed_size_binary):
        return pa.large_binary()
    if both(*_LISTS):
        return pa.list_(common_type(first.value_type, second.value_type))
    if both(types.is_struct):
        one, other = ({field.name: field.type for field in kind} for kind in (first, second))
        absent = pa.null()
        return pa.struct(
            {name: common_type(one.get(name, absent), other.get(name, absent)) for name in one | other}
        )
    # Nanoseconds reach only the years 1677 to 2262, so they may not hold the other file's times.
    times = both(types.is_timestamp) and first.tz == second.tz and "ns" not in (first.unit, second.unit)
    if times or both(types.is_integer) or both(types.is_floating) or both(types.is_decimal):
        schemas = [pa.schema({"": first}), pa.schema({"": second})]
        try:
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            raise Clash from None
    if both(types.is_integer, types.is_floating):
        return pa.float64()
    raise Clash


def holds(kind: pa.DataType, shape: Shape) -> bool:
    """Whether a common type is right for the values themselves: a float rounds a long integer."""
    if shape is None:
        return True
    if _is(kind, *_LISTS):
        return isinstance(shape, list) and holds(kind.value_type, shape[0])
    if types.is_struct(kind):
        return isinstance(shape, dict) and all(holds(field.type, shape.get(field.name)) for field in kind)
    if types.is_timestamp(kind):
        return shape == "str"  # any other is a count of its own file's units
    if types.is_floating(kind):
        return shape not in ("long", "mixed")
    return not (types.is_signed_integer(kind) and shape == "mixed")


def decoded(kind: pa.DataType) -> pa.DataType:
    """With values in place of categories, of which each file has its own."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(decoded(field.type))

    if types.is_dictionary(kind):
        return kind.value_type
    if types.is_struct(kind):
        return pa.struct([*map(inner, kind)])
    if types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field), kind.keys_sorted)
    if _is(kind, *_LISTS) and (item := inner(kind.value_field)) != kind.value_field:
        return pa.list_(item)
    return kind


def common_categories(first: pa.DictionaryArray, second: pa.DictionaryArray) -> pa.DictionaryArray:
    """Of two columns with no rows. They keep their order only if both files state the same."""
    if first.type == second.type and first.dictionary == second.dictionary and len(first.dictionary):
        return first
    kind = common_type(first.type.value_type, second.type.value_type)
    categories = pa.concat_arrays(
        [column.dictionary.cast(kind, safe=False) for column in (first, second)]
    ).unique()
    kept = categories if categories.nbytes <= MAX_KEPT_BYTES else categories[:0]
    return pa.DictionaryArray.from_arrays(pa.array([], pa.int32()), kept)


def _is(kind: pa.DataType, *tests: Test) -> bool:
    return any(test(kind) for test in tests)
