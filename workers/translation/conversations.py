"""OpenAI's messages as the model's chat template wants them."""

import json
from collections.abc import Sequence
from typing import Any

from ...engine.tokenizer import Encoded
from ...protocol.bodies.generation import ChatBody
from ...protocol.bodies.messages import Message, ToolCall
from ...protocol.errors import RequestError
from .records import ServedModel

Turn = dict[str, Any]

_TOOL_GUIDE = (
    "You can call these functions:\n{functions}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": {{...}}}}</tool_call>'
)


def chat_template(model: ServedModel, *, tools: bool = False) -> str:
    if model.tokenizer.chat_template is None:
        instead = '"prompt" to /v1/completions' if model.info.kind == "generation" else '"prompt" or "input"'
        raise RequestError(
            f'"{model.name}" has no chat template; serve it with --chat-template, or send {instead}',
            code="no_chat_template",
            param="messages",
        )
    return model.tokenizer.template_for(tools=tools)


def encode(model: ServedModel, body: ChatBody, *, add_generation_prompt: bool) -> tuple[str, Encoded]:
    """A chat request's prompt, as text and as ids."""
    template = chat_template(model, tools=bool(body.tools))
    conversation, tools = _turns_and_tools(body, template)
    return model.tokenizer.encode_chat(
        conversation,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=bool(body.add_special_tokens),
        tools=tools,
        variables=_template_variables(body, template),
    )


def turns(messages: Sequence[Message], template: str) -> list[Turn]:
    return [_turn(message, template) for message in messages]


def _turns_and_tools(body: ChatBody, template: str) -> tuple[list[Turn], list[dict[str, Any]] | None]:
    """A template that knows nothing of tools would drop them, so there they go into the first message."""
    conversation = turns(body.messages, template)
    if not body.tools:
        return conversation, None
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    if "tools" in template:
        return conversation, tools
    if body.callable_tools:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        conversation[0]["content"] = (
            f"{_TOOL_GUIDE.format(functions=functions)}\n\n{conversation[0]['content']}"
        )
    return conversation, None


def _template_variables(body: ChatBody, template: str) -> dict[str, Any]:
    """What the template would ignore is refused, unless it only switches off what the model lacks."""
    variables = dict(body.chat_template_kwargs or {})
    for name, value in variables.items():
        if name not in template and value not in (None, False):
            message = f'the model\'s chat template has no variable "{name}"'
            raise RequestError(message, param=f"chat_template_kwargs.{name}")
    if effort := body.reasoning_effort:
        if "reasoning_effort" in template:
            variables.setdefault("reasoning_effort", effort)
        if "enable_thinking" in template:
            variables.setdefault("enable_thinking", effort != "none")
        elif "reasoning_effort" not in template and effort != "none":
            message = '"reasoning_effort" is not supported: the model\'s chat template has no such setting'
            raise RequestError(message, param="reasoning_effort")
    return variables


def _turn(message: Message, template: str) -> Turn:
    role = "system" if message.role == "developer" and "developer" not in template else message.role
    turn: Turn = {"role": role, "content": message.text}
    for name in ("name", "tool_call_id", "reasoning_content"):
        if (value := getattr(message, name)) is not None:
            turn[name] = value
    calls = [_call(call) for call in message.tool_calls or ()]
    if calls and "tool_calls" in template:
        turn["tool_calls"] = calls
    elif calls:
        written = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
        turn["content"] += "".join(f"<tool_call>{call}</tool_call>" for call in written)
    return turn


def _call(call: ToolCall) -> dict[str, Any]:
    """OpenAI sends arguments as JSON text, and templates take them as an object."""
    arguments = call.function.arguments
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        message = f'the arguments of an earlier call to "{call.function.name}" are not JSON'
        raise RequestError(message, param="messages") from None
    function = {"name": call.function.name, "arguments": parsed}
    return {"type": "function", "function": function} | ({"id": call.id} if call.id else {})
