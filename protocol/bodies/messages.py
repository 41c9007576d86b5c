"""Conversations, tools and answer formats, in the shape of OpenAI's chat API."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from ..errors import RequestError
from .fields import Fields

Schema = dict[str, Any]
FunctionName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class TextPart(Fields):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None


class RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str


Detail = Literal["auto", "low", "high", "original"]


class ImageUrl(Fields):
    url: str = Field(description="A data: URL, or an http(s) one on a host that the operator has listed.")
    detail: Detail | None = Field(None, description="The model's own processor chooses the size.")

    @model_validator(mode="before")
    @classmethod
    def _may_be_bare(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl
    prompt_cache_breakpoint: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None


Part = TextPart | ImagePart | RefusalPart


class FunctionCall(Fields):
    name: str
    arguments: str | dict[str, Any]
    parsed_arguments: Any = None  # the SDK's copy of `arguments`

    def as_object(self) -> dict[str, Any]:
        """OpenAI sends arguments as JSON text, and most templates take them as an object."""
        arguments = self.arguments
        try:
            parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            message = f'the arguments of an earlier call to "{self.name}" are not JSON'
            raise RequestError(message, param="messages") from None
        return {"name": self.name, "arguments": parsed}


class ToolCall(Fields):
    id: str | None = None
    index: int | None = None  # clients that put a streamed reply together send it back
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(default=None, description="Another name for reasoning_content.")
    thinking: str | None = Field(default=None, description="Another name for reasoning_content.")
    refusal: str | None = None

    # Clients and fine-tuning files add these. They cannot change the answer.
    annotations: list[Any] | None = None
    parsed: Any = None
    provider_specific_fields: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None
    weight: float | None = None

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f'a {self.role} message needs "content"')
        if len({self.reasoning_content, self.reasoning, self.thinking} - {None, ""}) > 1:
            raise ValueError('"reasoning_content", "reasoning" and "thinking" differ; give one of them')
        return self

    @property
    def has_parts(self) -> bool:
        return isinstance(self.content, list) and bool(self.content)

    @property
    def texts(self) -> list[str]:
        if isinstance(self.content, list):
            said = (part for part in self.content if not isinstance(part, ImagePart))
            texts = [part.text if isinstance(part, TextPart) else part.refusal for part in said]
        else:
            texts = [self.content] if self.content else []
        return [*texts, self.refusal] if self.refusal and self.refusal not in texts else texts

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    @property
    def images(self) -> list[ImageUrl]:
        parts = self.content if isinstance(self.content, list) else ()
        return [part.image_url for part in parts if isinstance(part, ImagePart)]

    def between(self, before: str, after: str = "") -> str | list[Part]:
        """Its content with a text at either end."""
        if not (self.images and isinstance(self.content, list)):
            return before + self.text + after
        first, last = ([TextPart(type="text", text=text)] if text else [] for text in (before, after))
        return [*first, *self.content, *last]

    @property
    def thought(self) -> str | None:
        return self.reasoning or self.thinking or self.reasoning_content


Conversation = Annotated[list[Message], Field(min_length=1)]


class Function(Fields):
    name: FunctionName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    returns: Schema | None = Field(None, alias="return", description="As transformers describes a function.")

    model_config = ConfigDict(serialize_by_alias=True)


class FunctionTool(Fields):
    type: Literal["function"]
    function: Function


class FunctionReference(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionReference


ToolMode = Literal["none", "auto", "required"]


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    definition: Schema = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('give "json_schema" when the type is "json_schema", and only then')
        return self

    @property
    def answer_schema(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None
