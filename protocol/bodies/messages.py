"""Conversations, tools and answer formats, in the shape of OpenAI's chat API."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from .fields import Fields

Schema = dict[str, Any]
FunctionName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class TextPart(Fields):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: dict[str, Any] | None = None


class FunctionCall(Fields):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(Fields):
    id: str | None = None
    index: int | None = None  # clients that put a streamed reply together send it back
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    annotations: list[Any] | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f'a {self.role} message needs "content"')
        return self

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text for part in self.content)
        return self.content or self.refusal or ""


Conversation = Annotated[list[Message], Field(min_length=1)]


class Function(Fields):
    name: FunctionName
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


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
