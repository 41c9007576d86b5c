"""Refuses a request that the model cannot run, before it can harm the batch."""

import math

from ..model_info import ModelInfo
from ..requests import Failed, Request, Sampling


def refusal(request: Request, info: ModelInfo, token_types: int) -> Failed | None:
    ids, sampling = request.token_ids, request.sampling
    if (sampling is not None) + bool(request.labels) != (info.kind == "generation"):
        message = "a request has `sampling` or else `labels` if, and only if, the model generates"
        return Failed("invalid_request", message)
    if request.labels and info.encoder_decoder:
        return Failed("invalid_request", "an encoder-decoder model gives no logits after its prompt")
    if not ids:
        return Failed("invalid_request", "the input has no tokens")
    biased = tuple(token for token, _ in sampling.logit_bias) if sampling else ()
    for token in (min(ids), max(ids), *biased, *request.labels):
        if not 0 <= token < info.vocab_size:
            return Failed(
                "invalid_request", f"token id {token} is not in the vocabulary of {info.vocab_size:,}"
            )
    if request.images and info.image_token_id is None:
        return Failed("invalid_request", "this model takes no images")
    filled = sum(picture.tokens for picture in request.images)
    if request.images and (found := ids.count(info.image_token_id)) != filled:
        message = f"the prompt has {found:,} image tokens, but its images fill {filled:,}"
        return Failed("invalid_request", f"{message}; take the image token out of its text")
    types = request.token_type_ids
    if types and not (len(types) == len(ids) and min(types) >= 0 and max(types) < token_types):
        return Failed("invalid_request", f"token_type_ids needs one type below {token_types} for each token")

    answer = sampling.max_tokens if sampling else 0
    length = max(len(ids), answer) if info.encoder_decoder else len(ids) + answer
    if length > info.max_length:
        return Failed(
            "context_length_exceeded", f"{length:,} tokens, but the model takes {info.max_length:,}"
        )
    if sampling and sampling.prompt_logprobs and info.encoder_decoder:
        return Failed("invalid_request", "an encoder-decoder model gives no logprobs for its prompt")
    if sampling and (name := _out_of_range(sampling)):
        return Failed("invalid_request", f"{name} is out of range: {getattr(sampling, name)}")
    return None


def _out_of_range(sampling: Sampling) -> str | None:
    sound = {
        "max_tokens": sampling.max_tokens >= 0,
        "n": sampling.n >= 1,
        "temperature": 0 <= sampling.temperature < math.inf,
        "top_p": 0 <= sampling.top_p <= 1,
        "min_p": 0 <= sampling.min_p <= 1,
        "repetition_penalty": 0 < sampling.repetition_penalty < math.inf,
        "logprobs": (sampling.logprobs or 0) >= 0,
    }
    return next((name for name, holds in sound.items() if not holds), None)
