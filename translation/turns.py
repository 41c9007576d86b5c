"""OpenAI's messages and tools as the values that a chat template reads, in the form that it takes."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..protocol.bodies.messages import FunctionTool, ImagePart, Message, Part, TextPart, ToolCall
from .rewrites import Rewrite, results_after

Turn = dict[str, Any]

_TOOL_GUIDE = (
    "You can call these functions:\n{functions}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


@dataclass(frozen=True, slots=True)
class Form:
    """How a template wants its input. The defaults are transformers' convention."""

    knows_developer: bool = True
    only_text: frozenset[str] = frozenset()  # roles whose content may not be a list of parts
    only_parts: frozenset[str] = frozenset()  # roles whose content must be one
    tools_in: Literal["variable", "system message", "first text"] = "variable"
    needs_descriptions: bool = False
    arguments_as_text: bool = False
    rewrites: tuple[Rewrite, ...] = ()

    def apply(
        self, messages: Sequence[Message], tools: Sequence[FunctionTool]
    ) -> tuple[list[Turn], list[dict[str, Any]] | None]:
        """The template's `messages` and `tools`."""
        messages = list(_with_call_ids(messages))
        for rewrite in self.rewrites:
            messages = list(rewrite(messages))
        declared = [tool.model_dump(exclude_none=True) for tool in tools]
        functions = [tool["function"] for tool in declared]
        if self.needs_descriptions:
            for function in functions:
                function.setdefault("description", "")
        if tools and self.tools_in == "first text":
            guide = _TOOL_GUIDE.format(functions="\n".join(map(_json, functions)))
            update = {"content": messages[0].between(f"{guide}\n\n"), "refusal": None}
            messages = [messages[0].model_copy(update=update), *messages[1:]]
        turns = [self._turn(message) for message in messages]
        if tools and self.tools_in == "system message":
            if turns[0]["role"] != "system":
                turns.insert(0, self._turn(Message(role="system", content="")))
            turns[0]["tools"] = _json(functions)
        return turns, declared if tools and self.tools_in == "variable" else None

    def _turn(self, message: Message) -> Turn:
        kind = "system" if message.role == "developer" else message.role
        turn: Turn = {"role": message.role if self.knows_developer else kind, "content": message.text}
        if message.images and isinstance(message.content, list):
            turn["content"] = [*map(_part, message.content)]
        elif kind in self.only_parts or (message.has_parts and kind not in self.only_text):
            turn["content"] = [{"type": "text", "text": text} for text in message.texts or [""]]
        for name in ("name", "tool_call_id"):
            if (value := getattr(message, name)) is not None:
                turn[name] = value
        if (thought := message.thought) is not None:
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)
        if message.tool_calls:
            turn["tool_calls"] = [self._call(call) for call in message.tool_calls]
        return turn

    def _call(self, call: ToolCall) -> dict[str, Any]:
        function = call.function.as_object()
        if self.arguments_as_text:
            given = call.function.arguments
            function["arguments"] = (
                given if given and isinstance(given, str) else _json(function["arguments"])
            )
        return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})


def _part(part: Part) -> dict[str, str]:
    if isinstance(part, ImagePart):
        return {"type": "image"}
    return {"type": "text", "text": part.text if isinstance(part, TextPart) else part.refusal}


def call_id(number: int) -> str:
    """Mistral's templates insist on nine letters or digits."""
    return f"call{number:05}"


def _with_call_ids(messages: Sequence[Message]) -> Iterator[Message]:
    """Results with no id answer a turn's calls in order. Templates would give them all to the last call."""
    waiting: list[str | None] = []
    for index, message in enumerate(messages):
        if len(calls := message.tool_calls or []) > 1:
            results = results_after(messages, index)
            if len(results) == len(calls) and not any(result.tool_call_id for result in results):
                numbered = enumerate(calls, 100 * index)
                calls = [call.model_copy(update={"id": call.id or call_id(at)}) for at, call in numbered]
                message = message.model_copy(update={"tool_calls": calls})
                waiting = [call.id for call in reversed(calls)]
        elif waiting:
            message = message.model_copy(update={"tool_call_id": waiting.pop()})
        yield message


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
