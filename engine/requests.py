"""What goes into the engine and what comes out, whichever back end runs it.

These cross a pipe, and with slots they would be pickled several times more slowly.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from .pictures import Picture


@dataclass(frozen=True)
class Sampling:
    """How to continue a prompt. Nothing is added to it: the model's defaults and stop ids go in here."""

    max_tokens: int  # 0 only scores the prompt
    n: int = 1
    seed: int = 0  # any integer; a sample depends only on (seed, choice index, position)
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    presence_penalty: float = 0.0  # this and the next count generated tokens, as OpenAI does
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too, as transformers does
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop: tuple[str, ...] = ()  # matched in the generated text, special tokens included
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # None: no logprobs; otherwise how many alternatives each token gets
    prompt_logprobs: bool = False  # needs `logprobs`
    grammar: str | None = None  # in llguidance's format
    model_rules: bool = False  # obey the checkpoint's least length, banned tokens and limits on repeats
    # (opener, closer) of what `stop` does not end, such as reasoning. An empty opener: the prompt opened it.
    asides: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Request:
    """One sequence of tokens to continue, embed or score, or after which to read some logits."""

    token_ids: tuple[int, ...]
    sampling: Sampling | None = None  # None for embedding and reward models, and with `labels`
    token_type_ids: tuple[int, ...] | None = None  # for a sentence pair
    pool_from: int = 0  # leading tokens that an embedding's pooling leaves out
    scope: str = ""  # work is shared only between requests of one scope
    labels: tuple[int, ...] = ()  # tokens whose logits a generation model gives, in place of an answer
    images: tuple[Picture, ...] = ()  # in turn, they fill the image tokens among `token_ids`
    adapter: str | None = None  # one of `EngineOptions.lora`, in place of the model itself


@dataclass(frozen=True)
class Logprobs:
    """A token's raw log-softmax, before penalties and temperature, and its likeliest rivals."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token id, logprob), likeliest first


@dataclass(frozen=True)
class Choice:
    token_ids: tuple[int, ...]  # never the prompt; ends with the token that stopped it, if one did
    finish_reason: Literal["stop", "length"]
    logprobs: tuple[Logprobs, ...] | None = None  # one for each of token_ids


@dataclass(frozen=True)
class Generated:
    choices: tuple[Choice, ...]
    prompt_logprobs: tuple[Logprobs, ...] | None = None  # for every prompt token but the first
    cached_tokens: int = 0  # prompt tokens that another request had already computed


@dataclass(frozen=True, eq=False)
class Pooled:
    values: NDArray[np.float32]  # an embedding, or a classifier's or the labels' raw logits; always finite
    cached_tokens: int = 0


@dataclass(frozen=True)
class Failed:
    """This request cannot be answered; the others are unaffected."""

    code: Literal[
        "invalid_request", "context_length_exceeded", "invalid_grammar", "not_finite", "result_too_large"
    ]
    message: str


Result = Generated | Pooled | Failed


@dataclass(frozen=True)
class Stats:
    """Totals since the engine started, and its present load."""

    steps: int = 0
    prompt_tokens: int = 0  # cached ones included
    cached_tokens: int = 0
    generated_tokens: int = 0
    running: int = 0  # sequences in the batch
    waiting: int = 0  # sequences queued behind it
    capacity: int = 0  # sequences that a full batch holds; keep about twice as many in the engine
