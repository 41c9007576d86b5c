"""The values that translation passes around."""

import hashlib
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..engine.model_info import ModelInfo
from ..engine.requests import Generated, Pooled, Request
from ..protocol.bodies import Endpoint
from ..protocol.bodies.replies import CompletionUsage, Generation, InputUsage, Truncatable
from ..protocol.warnings import Remark
from .batching import Tokenizing
from .chat_templates import ChatTemplate
from .decision_prompts import DecisionPrompts
from .images import ImageReader, Seen, no_images
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class ServedModel:
    name: str
    info: ModelInfo
    tokenizer: Tokenizer
    fingerprint: str
    image_reader: ImageReader | None = None  # None where only texts are read

    def see(self, urls: Sequence[str], scope: str) -> Tokenizing[Seen]:
        if not urls:
            return Seen()
        if self.info.image_placeholder is None:
            raise no_images(self.name)
        assert self.image_reader
        return (yield from self.image_reader.see(urls, scope))

    @cached_property
    def plain_template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, with_tools=False)

    @cached_property
    def tool_template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, with_tools=True)

    @cached_property
    def decision_prompts(self) -> DecisionPrompts:
        return DecisionPrompts(self.name, self.info, self.tokenizer)


@dataclass(frozen=True, slots=True)
class Order:
    """A row to prepare."""

    endpoint: Endpoint
    body: Mapping[str, Any]
    seed: int  # serves a body that has none
    scope: str  # work is shared only within one
    max_length: int | None = None  # the length that the row's job pinned; None for the model's as loaded
    created_at: float = field(default_factory=time.time)  # its job's


@dataclass(frozen=True, slots=True)
class Origin:
    """What a row brings besides its body."""

    seed: int
    scope: str
    created: int

    def reply_id(self, prefix: str, requests: Sequence[Request]) -> str:
        """The tokens count too, since a conversation's next turn may come as the same row of another job."""
        images = (picture.digest for request in requests for picture in request.images)
        return derived_id(prefix, self.seed, *(array("q", each.token_ids) for each in requests), *images)


@dataclass(frozen=True, slots=True)
class Prompt:
    """One input as tokens that fit the model."""

    token_ids: tuple[int, ...]
    token_type_ids: tuple[int, ...] | None = None
    truncated_tokens: int = 0

    @property
    def truncation(self) -> Truncatable:
        """The reply's field that owns up to a cut."""
        return {"truncated_tokens": self.truncated_tokens} if self.truncated_tokens else {}


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # among the prompt tokens
    reasoning_tokens: int = 0  # among the completion tokens

    @classmethod
    def of(
        cls, prompts: Sequence[Prompt], results: Sequence[Generated | Pooled], reasoning_tokens: int = 0
    ) -> "Usage":
        prompt_tokens = completion_tokens = cached_tokens = 0
        for prompt in prompts:
            prompt_tokens += len(prompt.token_ids)
        for result in results:
            cached_tokens += result.cached_tokens
            if isinstance(result, Generated):
                completion_tokens += sum(len(choice.token_ids) for choice in result.choices)
        return cls(prompt_tokens, completion_tokens, cached_tokens, reasoning_tokens)

    def of_input(self) -> InputUsage:
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }

    def of_completion(self) -> CompletionUsage:
        return {
            **self.of_input(),
            "completion_tokens": self.completion_tokens,
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


@dataclass(frozen=True, slots=True)
class Reply:
    body: dict[str, Any]
    usage: Usage
    remarks: tuple[Remark, ...] = ()  # for the job's warnings: of the answer
    vectors: bytes | None = None  # as a RowResult has them; `body` then only names their encoding


@dataclass(frozen=True, slots=True)
class Prepared:
    """A body as the engine's requests. `Translator.reply` checks their results and calls `build_reply`."""

    requests: tuple[Request, ...]
    build_reply: Callable[[Sequence[Any]], Reply]
    remarks: tuple[Remark, ...] = ()  # for the job's warnings: of the request, so a dry run has them too

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.token_ids) for request in self.requests)


def derived_id(prefix: str, *parts: "str | int | array[int]") -> str:
    """The same on every run, and another wherever the prefix or a part differs."""
    digest = hashlib.blake2b(prefix.encode(), digest_size=12)
    for part in parts:
        data = part.tobytes() if isinstance(part, array) else ascii(part).encode()
        digest.update(b"%d:%b" % (len(data), data))
    return prefix + digest.hexdigest()


def generation_fields(model: ServedModel, origin: Origin, reply_id: str, usage: Usage) -> Generation:
    return {
        "id": reply_id,
        "created": origin.created,
        "model": model.name,
        "system_fingerprint": model.fingerprint,
        "usage": usage.of_completion(),
    }
