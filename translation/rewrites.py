"""Ways to say a conversation again, for a chat template that would lose part of it as it stands."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, takewhile

from ..protocol.bodies.messages import Message, Part, TextPart

Rewrite = Callable[[Sequence[Message]], Iterator[Message]]


def results_after(messages: Sequence[Message], index: int) -> list[Message]:
    following = (messages[at] for at in range(index + 1, len(messages)))
    return list(takewhile(lambda message: message.role == "tool", following))


def _developer_as_system(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        yield message.model_copy(update={"role": "system"}) if message.role == "developer" else message


def _one_opening_instruction(messages: Sequence[Message]) -> Iterator[Message]:
    opening = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    if len(opening) > 1:
        yield opening[0].model_copy(update={"content": "\n\n".join(message.text for message in opening)})
    yield from messages[len(opening) if len(opening) > 1 else 0 :]


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call is followed by its own result, since such templates name a result after the last call."""
    moved_until = 0
    for index, message in enumerate(messages):
        if len(calls := message.tool_calls or ()) < 2:
            yield from [message] * (index >= moved_until)
            continue
        results = results_after(messages, index)
        moved_until = index + 1 + len(results)
        for number, call in enumerate(calls):
            yield (Message(role=message.role) if number else message).model_copy(
                update={"tool_calls": [call]}
            )
            yield from (result for result in results if call.id and result.tool_call_id == call.id)
            results = [result for result in results if not call.id or result.tool_call_id != call.id]
        yield from results


def _text_before_calls(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if message.tool_calls and message.text:
            yield Message(role=message.role, content=message.text, name=message.name)
            message = message.model_copy(update={"content": None, "refusal": None})
        yield message


def _calls_as_text(messages: Sequence[Message]) -> Iterator[Message]:
    for message in messages:
        if message.tool_calls:
            calls = (json.dumps(call.function.as_object(), ensure_ascii=False) for call in message.tool_calls)
            text = message.text + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
            message = message.model_copy(update={"content": text, "refusal": None, "tool_calls": None})
        yield message


def _results_from_the_user(messages: Sequence[Message]) -> Iterator[Message]:
    """Neighbours become one turn, for templates whose roles must alternate."""
    for asks, neighbours in groupby(messages, lambda message: message.role in ("tool", "user")):
        run = list(neighbours)
        if asks and any(message.role == "tool" for message in run):
            run = [Message(role="user", content=_as_one(run))]
        yield from run


def _as_one(run: Sequence[Message]) -> str | list[Part]:
    said = []
    for at, message in enumerate(run):
        before, after = ("<tool_response>\n", "\n</tool_response>") if message.role == "tool" else ("", "")
        said.append(message.between("\n" * bool(at) + before, after))
    if all(isinstance(each, str) for each in said):
        return "".join(map(str, said))
    parts = ([TextPart(type="text", text=each)] if isinstance(each, str) else each for each in said)
    return [part for each in parts for part in each]


# Each strays further from the caller's messages than all those before it together.
REWRITES: tuple[Rewrite, ...] = (
    _developer_as_system,
    _one_opening_instruction,
    _one_call_a_turn,
    _text_before_calls,
    _calls_as_text,
    _results_from_the_user,
)
