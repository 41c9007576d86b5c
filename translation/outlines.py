"""A conversation without its words, and a copy of it in which every text is a marker to look for."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..protocol.bodies.messages import FunctionTool, Message
from .turns import call_id

# Digits come through a template's changes of case, and through its escapes.
_MARKER = re.compile(r"8675\d{7}309")


class Entry(NamedTuple):
    """One message."""

    role: str
    texts: int = 1
    has_parts: bool = False
    calls: int = 0
    has_thought: bool = False
    has_name: bool = False

    @classmethod
    def of(cls, message: Message) -> "Entry":
        return cls(
            message.role,
            len(message.texts) * bool(message.text.strip()),
            message.has_parts,
            len(message.tool_calls or ()),
            bool(message.thought),
            bool(message.name) and message.role != "tool",
        )


class Marked:
    """`described` says of each tool whether it has a description."""

    def __init__(self, entries: Sequence[Entry], described: Sequence[bool]) -> None:
        self._places: dict[str, str] = {}
        self._call_count = 0
        self._unanswered: list[str] = []
        self.tools = [self._tool(index, flag) for index, flag in enumerate(described)]
        self.messages = [self._message(f"messages[{index}]", entry) for index, entry in enumerate(entries)]

    def missing_from(self, prompt: str) -> list[str]:
        """The places, such as `messages[2].content`, whose markers the prompt lacks."""
        found = set(_MARKER.findall(prompt))
        return list(dict.fromkeys(place for marker, place in self._places.items() if marker not in found))

    def _marker(self, place: str) -> str:
        marker = f"8675{len(self._places):07}309"
        self._places[marker] = place
        return marker

    def _tool(self, index: int, described: bool) -> FunctionTool:
        place = f"tools[{index}]"
        properties = {"key": {"type": "string", "description": "A key."}}
        function = {
            "name": f"f{self._marker(place)}",
            "description": self._marker(place) if described else None,
            "parameters": {"type": "object", "properties": properties, "required": ["key"]},
        }
        return FunctionTool.model_validate({"type": "function", "function": function})

    def _message(self, place: str, entry: Entry) -> Message:
        texts = [self._marker(f"{place}.content") for _ in range(entry.texts)]
        fields: dict[str, Any] = {
            "role": entry.role,
            "content": [{"type": "text", "text": t} for t in texts] if entry.has_parts else "".join(texts),
            "name": self._marker(f"{place}.name") if entry.has_name else None,
            "reasoning_content": "Hm." if entry.has_thought else None,  # a template may drop it, by design
        }
        if entry.calls:
            fields["tool_calls"] = [self._call(f"{place}.tool_calls[{at}]") for at in range(entry.calls)]
            self._unanswered = [call["id"] for call in reversed(fields["tool_calls"])]
        elif entry.role == "tool":
            fields["tool_call_id"] = self._unanswered.pop() if self._unanswered else call_id(0)
        return Message.model_validate(fields)

    def _call(self, place: str) -> dict[str, Any]:
        self._call_count += 1
        function = {"name": f"f{self._marker(place)}", "arguments": {"key": self._marker(place)}}
        return {"id": call_id(self._call_count), "function": function}
