"""A finished reply as the server-sent events that would have streamed it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...protocol import strict_json

Json = Mapping[str, Any]


def for_chat(reply: Json, include_usage: bool) -> Iterator[str]:
    choices = (delta for choice in reply["choices"] for delta in _chat_deltas(choice))
    return _chunks({**reply, "object": "chat.completion.chunk"}, choices, include_usage)


def for_completion(reply: Json, include_usage: bool) -> Iterator[str]:
    return _chunks(reply, reply["choices"], include_usage)


def for_response(response: Json) -> Iterator[str]:
    for number, (kind, fields) in enumerate(_response_events(response)):
        event = {"type": f"response.{kind}", "sequence_number": number, **fields}
        yield f"event: {event['type']}\n{_data(event)}"


def _data(event: Json) -> str:
    return f"data: {strict_json.dumps(event).decode()}\n\n"


def _chunks(reply: Json, choices: Iterable[Json], include_usage: bool) -> Iterator[str]:
    for choice in choices:
        yield _data({**reply, "choices": [choice], "usage": None})
    if include_usage:
        yield _data({**reply, "choices": []})
    yield "data: [DONE]\n\n"


def _chat_deltas(choice: Json) -> Iterator[Json]:
    message = dict(choice["message"])
    unfinished = {"index": choice["index"], "logprobs": None, "finish_reason": None}
    yield {**unfinished, "delta": {"role": message.pop("role")}}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [{"index": index, **call} for index, call in enumerate(calls)]
    yield {**unfinished, "delta": message, "logprobs": choice["logprobs"]}
    yield {name: value for name, value in choice.items() if name != "message"} | {
        "delta": {},
        "logprobs": None,
    }


def _response_events(response: Json) -> Iterator[tuple[str, Json]]:
    nothing_yet: Json = {"output": [], "usage": None, "incomplete_details": None}
    started = {**response, **nothing_yet, "status": "in_progress"}
    yield "created", {"response": started}
    yield "in_progress", {"response": started}
    for index, item in enumerate(response["output"]):
        place = {"item_id": item["id"], "output_index": index}
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield "output_item.added", {"output_index": index, "item": {**item, **empty, "status": "in_progress"}}
        if item["type"] == "function_call":
            yield "function_call_arguments.delta", {**place, "delta": item["arguments"]}
            yield (
                "function_call_arguments.done",
                {**place, "name": item["name"], "arguments": item["arguments"]},
            )
        for content_index, part in enumerate(item.get("content", ())):
            yield from _part_events({**place, "content_index": content_index}, part)
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _part_events(place: Json, part: Json) -> Iterator[tuple[str, Json]]:
    logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
    yield "content_part.added", {**place, "part": {**part, "text": "", **{name: [] for name in logprobs}}}
    yield f"{part['type']}.delta", {**place, "delta": part["text"], **logprobs}
    yield f"{part['type']}.done", {**place, "text": part["text"], **logprobs}
    yield "content_part.done", {**place, "part": part}
