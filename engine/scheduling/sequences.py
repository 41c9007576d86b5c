"""A request while the engine works on it, and the sequences of tokens that grow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from ..requests import Choice, Failed, Generated, Logprobs, Request, Result

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from .penalties import Penalties
    from .stops import StopTexts

NOT_FINITE = Failed("not_finite", "the model computed NaN or infinity for this input")


@dataclass(eq=False, slots=True)
class Pending:
    request: Request
    urgent: bool
    deliver: Callable[["Pending", Result], None]
    keys: list[int] = field(default_factory=list)  # the callers who wait for it
    closed: bool = False  # answered or aborted: a back end drops it when it next sees it
    cached_tokens: int = 0
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    choices: dict[int, Choice] = field(default_factory=dict)

    @property
    def sequence_count(self) -> int:
        """Choices that cannot differ are computed once."""
        sampling = self.request.sampling
        return sampling.n if sampling and sampling.temperature and sampling.max_tokens else 1

    def finish(self, result: Result) -> None:
        if not self.closed:
            self.closed = True
            self.deliver(self, result)

    def add_choice(self, index: int, choice: Choice) -> None:
        sampling = self.request.sampling
        assert sampling
        self.choices[index] = choice
        if len(self.choices) == self.sequence_count:
            choices = tuple(self.choices[index % len(self.choices)] for index in range(sampling.n))
            prompt_logprobs = tuple(self.prompt_logprobs) if sampling.prompt_logprobs else None
            self.finish(Generated(choices, prompt_logprobs, self.cached_tokens))


class Sequence:
    """One choice of a generation, or the one input of an embedding or a score. Only the sampler grows it."""

    def __init__(self, pending: Pending, index: int, tokens: list[int]) -> None:
        self.pending = pending
        self.index = index
        self.tokens = tokens  # the prompt, then what has been generated
        self.prompt_length = len(tokens)
        sampling = pending.request.sampling
        self.max_length = len(tokens) + (sampling.max_tokens if sampling else 0)
        self.scores_prompt = bool(sampling and sampling.prompt_logprobs and index == 0)
        self.finished = False
        self.noise_seed = 0
        self.matcher: LLMatcher | None = None
        self.stop_texts: StopTexts | None = None
        self.penalties: Penalties | None = None
        self.takes_forced = False  # a token that its grammar forces needs no logits
        self.logprobs: list[Logprobs] = []
        self.awaited_row = -1  # of the step in flight, if that is choosing this sequence's next token

    @property
    def alive(self) -> bool:
        return not (self.finished or self.pending.closed)

    @property
    def next_length(self) -> int:
        """Its length with the token that the step in flight is choosing, if another will follow that."""
        length = len(self.tokens)
        return length + (self.awaited_row >= 0 and length + 1 < self.max_length)

    @property
    def answer(self) -> tuple[int, ...]:
        return tuple(self.tokens[self.prompt_length :])

    def finish(self, reason: Literal["stop", "length"]) -> None:
        sampling = self.pending.request.sampling
        assert sampling
        self.finished = True
        logprobs = None if sampling.logprobs is None else tuple(self.logprobs)
        self.pending.add_choice(self.index, Choice(self.answer, reason, logprobs))
