"""A worker that holds fewer tokens than a job allows runs what fits, and passes the rest on."""

from collections.abc import Sequence
from dataclasses import replace

from ..engine.requests import Generated, Request, Result


def least_length(requests: Sequence[Request], encoder_decoder: bool) -> int:
    """That lets each of them begin."""
    return max(
        len(request.token_ids)
        + bool(request.sampling and request.sampling.max_tokens and not encoder_decoder)
        for request in requests
    )


def within(requests: Sequence[Request], max_length: int, encoder_decoder: bool) -> list[Request]:
    """Most answers end long before their limit, so it is worth trying them with a lower one."""

    def shortened(request: Request) -> Request:
        room = max_length if encoder_decoder else max_length - len(request.token_ids)
        if request.sampling is None or request.sampling.max_tokens <= room:
            return request
        return replace(request, sampling=replace(request.sampling, max_tokens=room))

    return [*map(shortened, requests)]


def cut_short(asked: Sequence[Request], run: Sequence[Request], results: Sequence[Result]) -> bool:
    """Whether an answer met a limit that only this worker set."""
    return any(
        mine is not theirs
        and isinstance(result, Generated)
        and any(choice.finish_reason == "length" for choice in result.choices)
        for theirs, mine, result in zip(asked, run, results, strict=True)
    )
