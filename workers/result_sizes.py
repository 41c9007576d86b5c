"""About how much memory a result takes once it is a reply, which can be told before that is built."""

from ..engine.requests import Failed, Generated, Pooled, Request, Result
from ..protocol.errors import RequestError
from ..protocol.limits import past_limit

LOGPROB_BYTES = 256  # a token's or a rival's entry
TOKEN_BYTES = 8
NUMBER_BYTES = 20  # of a vector, as text
_USUAL_TOKENS = 2048  # where no limit was set, `max_tokens` is the whole context, which few answers reach


def size_of(result: Result) -> int:
    if isinstance(result, Pooled):
        return NUMBER_BYTES * len(result.values)
    if not isinstance(result, Generated):
        return 0
    scored = [result.prompt_logprobs, *(choice.logprobs for choice in result.choices)]
    entries = sum(len(tokens) * (1 + len(tokens[0].top)) for tokens in scored if tokens)
    return LOGPROB_BYTES * entries + TOKEN_BYTES * sum(len(choice.token_ids) for choice in result.choices)


def within(result: Result, limit: int) -> Result:
    """For the engine's process, so that a result which is too large never leaves it."""
    return result if size_of(result) <= limit else Failed("result_too_large", too_large(limit).message)


def expected_size(request: Request) -> int:
    """Of its logprobs. All else is small beside the number of sequences that a worker holds."""
    sampling = request.sampling
    if sampling is None or sampling.logprobs is None:
        return 0
    tokens = sampling.n * min(sampling.max_tokens, _USUAL_TOKENS) + sampling.prompt_logprobs * len(
        request.token_ids
    )
    return LOGPROB_BYTES * tokens * (1 + sampling.logprobs)


def too_large(limit: int) -> RequestError:
    message = past_limit(
        "the result has too many bytes, so ask for less in one row", "max_result_bytes", limit
    )
    return RequestError(message, code="result_too_large")
