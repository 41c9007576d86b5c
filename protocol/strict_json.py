"""JSON as the service reads and writes it: bounded depth on the way in, ASCII on the way out, never NaN."""

import codecs
import json
import math
from collections import Counter
from typing import Any

from pydantic_core import from_json, to_json

from .errors import RequestError
from .limits import past_limit


class NotFinite(RequestError):
    """NaN or an infinity, which JSON lacks, though Python writes them."""

    def __init__(self, text: str) -> None:
        message = f"not valid JSON: {text:.40} is not a finite number; write null or a string in its place"
        super().__init__(message, code="invalid_json")


class RepeatedKey(Exception):
    def __init__(self, key: str) -> None:
        self.key = key


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return members


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise NotFinite(text)
    return number


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


_DECODERS = {
    (allow_nan, unique): json.JSONDecoder(
        parse_constant=None if allow_nan else _finite,
        parse_float=None if allow_nan else _finite,
        object_pairs_hook=_unique if unique else None,
    ).decode
    for allow_nan in (False, True)
    for unique in (False, True)
}
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
codecs.register_error("batchyard.json", _escape)


def loads(data: bytes, max_depth: int, *, allow_nan: bool = False, unique: bool = False) -> Any:
    """With `unique`, an object that has a key twice raises `RepeatedKey`. Otherwise the last value stands."""
    try:
        value = _DECODERS[allow_nan, unique](data.decode())
        too_deep = data.count(b"[") + data.count(b"{") > max_depth and _is_deeper(value, max_depth)
    except RecursionError:
        too_deep = True
    except UnicodeDecodeError as error:
        message = f"byte {error.start + 1} is not UTF-8; save the text as UTF-8"
        raise RequestError(message, code="invalid_json") from None
    except json.JSONDecodeError as error:
        message = f"not valid JSON: {syntax_fault(error)} (character {error.pos + 1})"
        raise RequestError(message, code="invalid_json") from None
    except ValueError as error:
        raise RequestError(f"not valid JSON: {error}", code="invalid_json") from None
    if too_deep:
        message = past_limit("the JSON is nested too deeply", "max_json_depth", max_depth)
        raise RequestError(message, code="json_too_deep")
    return value


def syntax_fault(error: json.JSONDecodeError) -> str:
    """In the terms of whoever typed it."""
    before, rest = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 3]
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if rest == "```":
        return "a Markdown fence is left in the file"
    if (before == "," and rest.startswith(("}", "]"))) or rest == ",":
        return "a comma follows the last value"
    return "more follows the first value" if error.msg == "Extra data" else error.msg


def dumps(value: Any) -> bytes:
    """pydantic writes a vector several times faster, but lets NaN through and refuses a lone surrogate."""
    try:
        data = to_json(value, ensure_ascii=True)
        if b"NaN" not in data and b"Infinity" not in data:
            return data
    except ValueError:
        pass
    return _encode(value).encode()


def json_text(value: Any) -> str:
    """For people to read, so without escapes for letters."""
    data = dumps(value)
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")) if b"\\u" in data else data.decode()


def load_own(line: bytes) -> Any:
    """A line that the service wrote itself, and so needs no checks."""
    try:
        return from_json(line)
    except ValueError:  # a lone surrogate
        return json.loads(line)


def as_ascii(line: bytes) -> bytes:
    """A valid line of JSON with other characters escaped. Unlike a round trip, this keeps `1.10` as it is."""
    escaped = line if line.isascii() else line.decode().encode("ascii", "batchyard.json")
    return escaped.replace(b"\r", b" ")


def _is_deeper(value: Any, max_depth: int) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return bool(level)
