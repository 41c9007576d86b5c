"""The bodies of /v1/chat/completions and /v1/completions."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from .fields import Body, Fields, Inputs, TokenId
from .guides import Choices, Pattern, StructuredOutputs
from .messages import Conversation, FunctionTool, NamedTool, ResponseFormat, ToolMode

Penalty = Annotated[float, Field(ge=-2, le=2)]
StopText = Annotated[str, Field(min_length=1, max_length=1000)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

GUIDES = ("guided_choice", "guided_regex", "structured_outputs")


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool | None = None


class GenerationBody(Body):
    """What all three generation routes take. A sampling field left unset gets the model's own default."""

    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 keep every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: StopText | Annotated[list[StopText], Field(max_length=256)] | None = None
    stop_token_ids: list[TokenId] | None = None
    ignore_eos: bool = False
    guided_choice: Choices | None = Field(None, description="The answer is one of these texts.")
    guided_regex: Pattern | None = Field(None, description="The whole answer matches this pattern.")
    structured_outputs: StructuredOutputs | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None

    # These cannot change the answer.
    metadata: dict[str, str] | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None

    @property
    def guide(self) -> StructuredOutputs | None:
        if self.guided_choice or self.guided_regex:
            return StructuredOutputs.model_construct(choice=self.guided_choice, regex=self.guided_regex)
        return self.structured_outputs


class ChoicesBody(GenerationBody):
    n: int = Field(1, ge=1)
    response_format: ResponseFormat | None = None

    @field_validator("n")
    @classmethod
    def _within_limit(cls, n: int, info: ValidationInfo) -> int:
        if info.context and n > info.context["max_n"]:
            raise ValueError(f"{n:,} is past the limit of {info.context['max_n']:,} (BATCHYARD_MAX_N)")
        return n

    @field_validator(*GUIDES, "response_format")
    @classmethod
    def _is_the_one_format(cls, value: Any, info: ValidationInfo) -> Any:
        """Of a field, since a job's params are never a whole body."""
        other = next(filter(info.data.get, GUIDES), None)
        if other and getattr(value, "type", None) != "text":
            raise ValueError(f'give it or "{other}", not both')
        return value


class CompletionBody(ChoicesBody):
    prompt: Inputs
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None

    @model_validator(mode="after")
    def _keeps_every_choice(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError('"best_of" must equal "n"; to rank answers, use a best_of_n job')
        return self


class ChatBody(ChoicesBody):
    messages: Conversation
    max_tokens: int | None = Field(None, ge=1, description="Unset: until the model's context is full.")
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: list[FunctionTool] | None = None
    tool_choice: NamedTool | ToolMode = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    modalities: list[Literal["text"]] | None = None
    verbosity: Verbosity | None = None
    prediction: dict[str, Any] | None = None  # a hint for speed

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise ValueError('"max_tokens" and "max_completion_tokens" differ; give one of them')
        if self.top_logprobs and not self.logprobs:
            raise ValueError('"top_logprobs" needs "logprobs": true')
        if self.tool_choice not in ("auto", "none") and not self.callable_tools:
            raise ValueError('"tool_choice" asks for a function that is not in "tools"')
        return self

    @property
    def callable_tools(self) -> list[FunctionTool]:
        """The tools that `tool_choice` lets the model call."""
        if not self.tools or self.tool_choice == "none":
            return []
        if isinstance(self.tool_choice, NamedTool):
            return [tool for tool in self.tools if tool.function.name == self.tool_choice.function.name]
        return self.tools
