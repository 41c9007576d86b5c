"""The bodies and replies of the routes at the root, which keep the shapes of SGLang, OpenRLHF and vLLM."""

from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from .fields import Fields, Several, Side, TokenId, TokenIds
from .messages import Conversation, FunctionTool


class RootBody(Fields):
    model: str | None = Field(None, description="Unset: the first served model that fits.")


class ScoringBody(RootBody):
    truncate: Side | None = None
    add_special_tokens: bool | None = None


class ClassifyBody(ScoringBody):
    conv: Conversation | Several[Conversation] | None = None
    text: str | Several[str] | None = None
    input_ids: TokenIds | Several[TokenIds] | None = None
    rid: str | list[str] | None = None  # SGLang's request id

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if sum(form is not None for form in (self.conv, self.text, self.input_ids)) != 1:
            raise ValueError('give exactly one of "conv", "text" and "input_ids"')
        return self

    @property
    def is_list(self) -> bool:
        given = self.conv or self.input_ids or self.text
        return isinstance(given, list) and isinstance(given[0], list | str)


class Classification(BaseModel):
    embedding: list[float] = Field(description="The head's raw logits.")
    truncated_tokens: int | None = None


class GetRewardBody(ScoringBody):
    query: Several[str]
    prompts: Any = None  # OpenRLHF sends this and the next for rule-based rewards
    labels: Any = None


class Rewards(BaseModel):
    rewards: list[float]
    truncated_tokens: list[int] | None = None


class TokenizeBody(RootBody):
    prompt: str | None = None
    messages: Conversation | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = Field(None, description="Unset: true for a generation model.")
    tools: list[FunctionTool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError('give exactly one of "prompt" and "messages"')
        for name in ("add_generation_prompt", "tools", "chat_template_kwargs"):
            if self.prompt is not None and getattr(self, name):
                raise ValueError(f'"{name}" applies to "messages", not to "prompt"')
        return self


class Tokens(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeBody(RootBody):
    tokens: list[TokenId]


class Text(BaseModel):
    prompt: str


class TokenizerInfo(BaseModel):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None
