"""The body of /v1/responses: text, images and function calls, with no stored state."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, model_validator

from .fields import Fields
from .generation import Alternatives, Effort, GenerationBody, Verbosity
from .messages import Detail, Function, RefusalPart, Schema, ToolMode


class ItemText(Fields):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str
    annotations: list[Any] | None = None
    logprobs: list[Any] | None = None
    parsed: Any = None  # the SDK's copy of `text`
    prompt_cache_breakpoint: dict[str, Any] | None = None


class ItemImage(Fields):
    type: Literal["input_image"]
    image_url: str = Field(
        description="A data: URL, or an http(s) one on a host that the operator has listed."
    )
    detail: Detail | None = None
    prompt_cache_breakpoint: dict[str, Any] | None = None


class InputItem(Fields):
    id: str | None = None
    status: str | None = None


class MessageItem(InputItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ItemText | ItemImage | RefusalPart]
    phase: str | None = None


class CallItem(InputItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None  # the SDK's copy


class CallOutputItem(InputItem):
    type: Literal["function_call_output"]
    call_id: str | None = None
    name: str | None = None
    output: str | list[ItemText | ItemImage]


class ReasoningItem(InputItem):
    type: Literal["reasoning"]
    content: list[ItemText] = Field(default_factory=list)
    summary: list[Any] | None = None


def _item_tag(item: Any) -> str | None:
    return f"item[{item.get('type') or 'message'}]" if isinstance(item, dict) else None


Item = Annotated[
    Annotated[MessageItem, Tag("item[message]")]
    | Annotated[CallItem, Tag("item[function_call]")]
    | Annotated[CallOutputItem, Tag("item[function_call_output]")]
    | Annotated[ReasoningItem, Tag("item[reasoning]")],
    Discriminator(
        _item_tag,
        custom_error_type="unsupported_item",
        custom_error_message='"type" should be message, function_call, function_call_output or reasoning',
    ),
]


class FlatTool(Function):
    type: Literal["function"]


class FlatNamedTool(Fields):
    type: Literal["function"]
    name: str


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    definition: Schema | None = Field(None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError('give "schema" when the type is "json_schema", and only then')
        return self


class TextOptions(Fields):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Fields):
    effort: Effort | None = None
    summary: str | None = None  # the reasoning comes back whole


class ResponsesBody(GenerationBody):
    input: str | Annotated[list[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    top_logprobs: Alternatives | None = None
    include: list[str] = Field(default_factory=list)
    text: TextOptions = TextOptions()
    tools: list[FlatTool] = Field(default_factory=list)
    tool_choice: FlatNamedTool | ToolMode = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    background: Literal[False] = False
