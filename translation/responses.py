"""/v1/responses, as a chat completion in another shape."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from ..engine.requests import Generated, Sampling
from ..protocol.bodies.generation import ChatBody, GenerationBody
from ..protocol.bodies.messages import RefusalPart
from ..protocol.bodies.replies import (
    ChatChoice,
    ModelResponse,
    OutputCall,
    OutputMessage,
    OutputReasoning,
    OutputText,
    Status,
)
from ..protocol.bodies.responses import (
    CallItem,
    CallOutputItem,
    FlatNamedTool,
    ItemImage,
    ItemText,
    MessageItem,
    ResponsesBody,
    TextFormat,
)
from ..protocol.errors import RequestError
from . import chat
from .batching import Tokenizing
from .records import Origin, Prepared, Reply, ServedModel, derived_id


def prepare(model: ServedModel, body: ResponsesBody, origin: Origin) -> Tokenizing[Prepared]:
    prepared = yield from chat.prepare(model, as_chat(body), origin)
    sampling = prepared.requests[0].sampling
    assert sampling

    def build_reply(results: Sequence[Generated]) -> Reply:
        return _as_response(body, sampling, prepared.build_reply(results))

    return Prepared(prepared.requests, build_reply, prepared.remarks)


def as_chat(body: ResponsesBody) -> ChatBody:
    choice = body.tool_choice
    fields = {name: getattr(body, name) for name in GenerationBody.model_fields} | {
        "messages": _messages(body),
        "max_tokens": body.max_output_tokens,
        "truncate": body.truncate or ("left" if body.truncation == "auto" else None),
        "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
        "top_logprobs": body.top_logprobs,
        "response_format": body.text.format and _response_format(body.text.format),
        "tools": [{"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in body.tools],
        "tool_choice": (
            {"type": "function", "function": {"name": choice.name}}
            if isinstance(choice, FlatNamedTool)
            else choice
        ),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning_effort": body.reasoning.effort,
        "verbosity": body.text.verbosity,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    try:
        return ChatBody.model_validate(fields)
    except ValidationError as error:
        raise RequestError.from_pydantic(error.errors()) from None


def _response_format(text_format: TextFormat) -> dict[str, Any]:
    schema = text_format.definition
    return {"type": text_format.type, "json_schema": None if schema is None else {"schema": schema}}


def _messages(body: ResponsesBody) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    if body.instructions:
        messages.append({"role": "system", "content": body.instructions})
    if isinstance(body.input, str):
        return [*messages, {"role": "user", "content": body.input}]

    def assistant_without(field: str) -> dict[str, Any]:
        """One turn's reasoning, text and calls are separate items, and a single chat message."""
        if not messages or messages[-1]["role"] != "assistant" or field in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in body.input:
        if isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": item.role, "content": _content(item.content)})
        elif isinstance(item, MessageItem):
            assistant_without("content")["content"] = _content(item.content)
        elif isinstance(item, CallItem):
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            assistant_without("").setdefault("tool_calls", []).append(call)
        elif isinstance(item, CallOutputItem):
            output = _content(item.output)
            messages.append(
                {"role": "tool", "tool_call_id": item.call_id, "name": item.name, "content": output}
            )
        elif item.content:
            thought = "\n".join(part.text for part in item.content)
            assistant_without("reasoning_content")["reasoning_content"] = thought
    return messages


def _content(content: str | Sequence[ItemText | ItemImage | RefusalPart]) -> str | list[dict[str, Any]]:
    return content if isinstance(content, str) else [*map(_part, content)]


def _part(part: ItemText | ItemImage | RefusalPart) -> dict[str, Any]:
    if isinstance(part, ItemImage):
        return {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
    return {"type": "text", "text": part.text if isinstance(part, ItemText) else part.refusal}


def _as_response(body: ResponsesBody, sampling: Sampling, completion: Reply) -> Reply:
    choice: ChatChoice = completion.body["choices"][0]
    usage = completion.usage
    status: Status = "incomplete" if choice["finish_reason"] == "length" else "completed"
    echoed = body.model_dump(include={"text", "tools", "tool_choice"}, by_alias=True, exclude_none=True)
    text_format = echoed["text"].setdefault("format", {"type": "text"})
    if text_format["type"] == "json_schema":
        text_format.setdefault("name", "response")
    response: ModelResponse = {
        "id": derived_id("resp_", completion.body["id"]),
        "object": "response",
        "created_at": completion.body["created"],
        "model": completion.body["model"],
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": _output(choice, status, completion.body["id"]),
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata or {},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "text": echoed["text"],
        "tools": echoed["tools"],
        "tool_choice": echoed["tool_choice"],
        "parallel_tool_calls": body.parallel_tool_calls,
    }
    if "truncated_tokens" in choice:
        response["truncated_tokens"] = choice["truncated_tokens"]
    return Reply(dict(response), usage, completion.remarks)


def _output(
    choice: ChatChoice, status: Status, reply_id: str
) -> list[OutputReasoning | OutputMessage | OutputCall]:
    message = choice["message"]
    output: list[OutputReasoning | OutputMessage | OutputCall] = []
    if reasoning := message.get("reasoning_content"):
        output.append(
            OutputReasoning(
                type="reasoning",
                id=derived_id("rs_", reply_id),
                summary=[],
                content=[{"type": "reasoning_text", "text": reasoning}],
            )
        )
    if message["content"] is not None:
        logprobs = choice["logprobs"]["content"] if choice["logprobs"] else []
        text = OutputText(type="output_text", text=message["content"], annotations=[], logprobs=logprobs)
        output.append(
            OutputMessage(
                type="message",
                id=derived_id("msg_", reply_id),
                status=status,
                role="assistant",
                content=[text],
            )
        )
    output += (
        OutputCall(
            type="function_call",
            id=derived_id("fc_", reply_id, call["id"]),
            status="completed",
            call_id=call["id"],
            **call["function"],
        )
        for call in message.get("tool_calls", ())
    )
    return output
