"""The bodies of the routes that read a text and write none: embeddings, rewards and rerank."""

from typing import Literal, Self

from pydantic import Field, model_validator

from .fields import Body, Fields, Inputs, Several
from .messages import Conversation, Message


class EmbeddingBody(Body):
    input: Inputs
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = Field(None, description="One of the prefixes that the model's files name.")


class RewardBody(Body):
    messages: Conversation | Several[Conversation] | None = None
    prompt: str | list[Message] | None = None  # empty if each response is a whole conversation
    responses: Several[str | Conversation] | None = None
    input: Inputs | None = Field(None, description="Text that is already rendered, or token ids.")

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = sum(form is not None for form in (self.messages, self.prompt, self.input))
        if forms != 1 or (self.prompt is None) != (self.responses is None):
            raise ValueError('give exactly one of "messages", "prompt" with "responses", and "input"')
        return self


class RerankDocument(Fields):
    text: str


class RerankBody(Body):
    query: str
    documents: Several[str | RerankDocument]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
