"""About how many sequences a request makes, before it has been checked or tokenized."""

from collections.abc import Mapping
from typing import Any

_MOST = 2**20
_LISTS = ("responses", "documents", "items", "text_2", "data_2")  # each entry is a sequence
_INPUTS = ("input", "prompt", "messages")  # one text, token list or conversation, or several


def sequences_in(body: Mapping[str, Any]) -> int:
    count = 1
    for name, value in body.items():
        if type(value) is list and value and (name in _LISTS or (name in _INPUTS and _is_input(value[0]))):
            count = max(count, len(value))
    if type(questions := body.get("questions")) is dict:
        count = max(count, len(questions))
    n = body.get("n")
    return min(count * n if type(n) is int and n > 0 else count, _MOST)


def _is_input(entry: Any) -> bool:
    """And not a token id or a message."""
    return isinstance(entry, str | list)
