"""Conversations and tools as data sets write them, in the shape of OpenAI's chat API."""

import re
from collections.abc import Iterator
from typing import Any

from ...protocol.errors import RequestError
from ..values import json_in_cell

Turn = dict[str, Any]

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_FOR_TRAINERS = frozenset({"loss", "loss_mask", "train", "markdown"})  # none is shown to a model
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")


def turn(role: str, content: Any) -> Turn:
    return {"role": role, "content": content}


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def ends_with_answer(value: Any) -> bool:
    return is_conversation(value) and isinstance(value[-1], dict) and value[-1].get("role") == "assistant"


def as_messages(value: Any) -> list[Any]:
    if isinstance(value, str):
        return [turn("user", value)]
    if is_conversation(value):
        return list(value)
    message = 'the input must be a text or a list of messages; a `template` such as "{name}" makes text of it'
    raise RequestError(message, code="invalid_input")


def as_openai(value: Any) -> Any:
    """A conversation, or one turn, with ShareGPT's names and OpenAI's older ones replaced."""
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        value = [value]
    if not is_conversation(value):
        return value
    if not all(isinstance(item, dict) for item in value):
        raise RequestError("every item of a list of messages must be an object", code="invalid_input")
    return [_turn_as_openai(item) for item in value]


def _turn_as_openai(given: Turn) -> Turn:
    names = {} if given.get("role") is not None else {"from": "role", "value": "content"}
    # Parquet gives each turn the keys of all, as nulls.
    own = {
        names.get(key, key): value
        for key, value in given.items()
        if value is not None and key not in _FOR_TRAINERS
    }
    if isinstance(role := own.get("role"), str):
        own["role"] = _ROLES.get(role.lower(), role.lower())
    if own.get("role") == "function_call":
        return {"role": "assistant", "tool_calls": _calls(own.get("content"))}
    if "function_call" in own and "tool_calls" not in own:
        own["tool_calls"] = _calls(own.pop("function_call"))
    return own


def _calls(calls: Any) -> list[Any]:
    try:
        calls = json_in_cell(calls) if isinstance(calls, str) else calls
    except RequestError:
        raise RequestError("a `function_call` is not JSON", code="invalid_input") from None
    return [
        {"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])
    ]


def as_tools(tools: list[Any]) -> list[Any]:
    """Many data sets list bare functions."""
    return [
        tool
        if not isinstance(tool, dict) or "name" not in tool
        else {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
        for tool in tools
    ]


def is_transcript(value: Any) -> bool:
    """HH-RLHF writes a conversation as one text."""
    start = isinstance(value, str) and _SPEAKER.match(value)
    return bool(start and start[1] == "Human" and "\n\nAssistant:" in value)


def turns_of_transcript(text: str) -> list[Turn]:
    _, *parts = _SPEAKER.split(text)
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return list(map(turn, roles, parts[1::2]))


def texts_in(value: Any) -> Iterator[str]:
    """What a text, a conversation or a list of them says."""
    pending = [value]
    while pending:
        match pending.pop():
            case str(text):
                yield text
            case list(items):
                pending += reversed(items)
            case dict(fields):
                pending += (fields.get(key) for key in ("content", "value", "text"))
