"""What the routes for one request return. They are plain dicts, because one is built for every row."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

FinishReason = Literal["stop", "length", "tool_calls"]
Status = Literal["completed", "incomplete"]


class Truncatable(TypedDict):
    truncated_tokens: NotRequired[int]  # present only when `truncate` cut the input


class CachedTokens(TypedDict):
    cached_tokens: int


class ReasoningTokens(TypedDict):
    reasoning_tokens: int


class InputUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class CompletionUsage(InputUsage):
    completion_tokens: int
    completion_tokens_details: ReasoningTokens


class TokenLogprob(TypedDict):
    token: str
    bytes: list[int]
    logprob: float


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChosenLogprob]
    refusal: None


class CalledFunction(TypedDict):
    name: str
    arguments: str


class ReplyToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class ReplyMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ReplyToolCall]]


class ChatChoice(Truncatable):
    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class Generation(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str
    usage: CompletionUsage


class ChatCompletion(Generation):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]  # an echoed prompt's first token has none
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Truncatable):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"]


class Completion(Generation):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[ChosenLogprob]


class OutputMessage(TypedDict):
    type: Literal["message"]
    id: str
    status: Status
    role: Literal["assistant"]
    content: list[OutputText]


class OutputCall(CalledFunction):
    type: Literal["function_call"]
    id: str
    status: Status
    call_id: str


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputReasoning(TypedDict):
    type: Literal["reasoning"]
    id: str
    summary: list[Any]
    content: list[ReasoningText]


class InputTokensDetails(CachedTokens):
    cache_write_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: ReasoningTokens
    total_tokens: int


class ModelResponse(Truncatable):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    error: None
    incomplete_details: dict[str, str] | None
    output: list[OutputReasoning | OutputMessage | OutputCall]
    usage: ResponseUsage
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    temperature: float
    top_p: float
    text: dict[str, Any]
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool


class Embedding(Truncatable):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: InputUsage


class Labelled(TypedDict):
    """Present for a classifier."""

    label: NotRequired[str]
    probabilities: NotRequired[dict[str, float]]


class Reward(Labelled, Truncatable):
    index: int
    score: float | None  # the raw logit of a one-label head
    logits: list[float]


class RewardList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Reward]
    usage: InputUsage


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    choice: str
    confidence: float
    probabilities: dict[str, float]


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    score: float  # the levels' mean, by their probabilities
    legend: dict[str, Any]
    confidence: float
    probabilities: dict[str, float]


class NoulAnswer(TypedDict):
    type: Literal["noul"]
    noul: float  # the probability of yes


class DecisionUsage(TypedDict):
    input_tokens: int
    output_tokens: int


class Decision(Truncatable):
    model: str
    answers: dict[str, ChoiceAnswer | ScoreAnswer | NoulAnswer]
    usage: DecisionUsage


class RankedDocument(Truncatable):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, str]]


class Ranking(TypedDict):
    model: str
    results: list[RankedDocument]
    usage: InputUsage


class Score(Truncatable):
    index: int
    object: Literal["score"]
    score: float


class ScoreList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Score]
    usage: InputUsage
