"""A conversation's prompt: what the model's chat template makes of the messages, with nothing left out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..protocol.bodies.generation import ChatBody
from ..protocol.bodies.messages import FunctionTool, Message
from ..protocol.errors import RequestError
from ..protocol.warnings import Remark
from .batching import Tokenizing
from .chat_templates import ChatTemplate
from .encoding import Encoded, encode_chat
from .excerpts import Reach
from .images import Seen, no_images
from .records import ServedModel


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    encoded: Encoded
    remarks: tuple[Remark, ...]


def chat_template(model: ServedModel, *, tools: bool = False) -> ChatTemplate:
    if model.tokenizer.chat_template is None:
        instead = '"prompt" to /v1/completions' if model.info.kind == "generation" else '"prompt" or "input"'
        raise RequestError(
            f'"{model.name}" has no chat template; serve it with --chat-template, or send {instead}',
            code="no_chat_template",
            param="messages",
        )
    return model.tool_template if tools else model.plain_template


def render(
    model: ServedModel,
    messages: Sequence[Message],
    tools: Sequence[FunctionTool] = (),
    variables: Mapping[str, Any] | None = None,
    *,
    reach: Reach,
    add_generation_prompt: bool = False,
    continue_final_message: bool = False,
    add_special_tokens: bool | None = None,
    seen: Seen | None = None,
) -> Tokenizing[Rendered]:
    if seen is None and any(message.images for message in messages):
        if model.info.image_placeholder is None:
            raise no_images(model.name)
        raise RequestError("this route counts no image's tokens; a job with `dry_run` does", param="messages")
    template = chat_template(model, tools=bool(tools))
    fit = template.fit(messages, tools, variables or {}, add_generation_prompt=add_generation_prompt)
    turns, declared = fit.form.apply(messages, tools)
    text, encoded = yield from encode_chat(
        model.tokenizer,
        turns,
        reach,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        add_special_tokens=bool(add_special_tokens),
        expand=seen.expand if seen else None,
        tools=declared,
        variables=variables,
    )
    unread = Remark("name_unused", "the model's chat template does not show a message's `name`")
    return Rendered(text, encoded, (unread,) * fit.drops_names)


def render_request(
    model: ServedModel, body: ChatBody, *, reach: Reach, add_generation_prompt: bool, seen: Seen | None = None
) -> Tokenizing[Rendered]:
    template = chat_template(model, tools=bool(body.tools))
    # Our own guide to tools invites a call, so it is left out where none may be made.
    shows_tools = body.tools and (body.callable_tools or template.form.tools_in != "first text")
    rendered = yield from render(
        model,
        body.messages,
        body.tools if body.tools and shows_tools else (),
        _template_variables(body, template),
        reach=reach,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
        seen=seen,
    )
    return Rendered(rendered.text, rendered.encoded, (*rendered.remarks, *_unused_hints(body, template)))


def checked_variables(given: Mapping[str, Any] | None, template: ChatTemplate) -> dict[str, Any]:
    """What the template would ignore is refused, unless it only switches off what the model lacks."""
    variables, known = dict(given or {}), template.variables
    for name, value in variables.items():
        if name in known:
            continue
        switch = next((other for other in ("enable_thinking", "thinking") if other in known), None)
        misnamed = name in ("enable_thinking", "thinking") and switch and switch not in variables
        if value not in (None, False) or (value is not None and misnamed):
            hint = f'; it has "{switch}"' if misnamed else ""
            message = f'the model\'s chat template has no variable "{name}"{hint}'
            raise RequestError(message, param=f"chat_template_kwargs.{name}")
    return variables


def _template_variables(body: ChatBody, template: ChatTemplate) -> dict[str, Any]:
    variables, known = checked_variables(body.chat_template_kwargs, template), template.variables
    if effort := body.reasoning_effort:
        if "reasoning_effort" in known:
            variables.setdefault("reasoning_effort", effort)
        if "enable_thinking" in known:
            variables.setdefault("enable_thinking", effort != "none")
        elif "reasoning_effort" not in known and effort != "none":
            message = '"reasoning_effort" is not supported: the model\'s chat template has no such setting'
            raise RequestError(message, param="reasoning_effort")
    if body.verbosity not in (None, "medium") and "verbosity" in known:
        variables.setdefault("verbosity", body.verbosity)
    return variables


def _unused_hints(body: ChatBody, template: ChatTemplate) -> Iterator[Remark]:
    if body.verbosity not in (None, "medium") and "verbosity" not in template.variables:
        message = "the model's chat template has no setting for `verbosity`; ask for the length in the prompt"
        yield Remark("verbosity_unused", message)
    if any(image.detail == "low" for each in body.messages for image in each.images):
        yield Remark(
            "detail_unused", "the model's processor sizes an image, whatever its `detail`; scale it down"
        )
