"""Text and token ids as prompts that fit the model. Nothing is cut unless the caller asks."""

from collections.abc import Sequence

from ..protocol.bodies.fields import Body
from ..protocol.errors import RequestError
from . import encoding
from .batching import Tokenizing
from .encoding import Encoded
from .excerpts import Reach
from .records import Prompt, ServedModel


def reach(model: ServedModel, body: Body) -> Reach:
    length = model.info.max_length
    return Reach(length, body.truncate) if body.truncate else encoding.counting_reach(length)


def from_input(
    model: ServedModel, body: Body, source: str | Sequence[int], answer_tokens: int | None = 0
) -> Tokenizing[Prompt]:
    """`answer_tokens` is the room that a cut leaves for the answer; None if the caller set no length."""
    if isinstance(source, str):
        return (yield from from_text(model, body, source, None, answer_tokens))
    if body.add_special_tokens:
        raise RequestError(
            '"add_special_tokens" applies to text, not to token ids', param="add_special_tokens"
        )
    check_token_ids(model, source, "the input")
    return from_ids(model, body, Encoded(source), answer_tokens)


def from_ids(model: ServedModel, body: Body, whole: Encoded, answer_tokens: int | None = 0) -> Prompt:
    length = _fitting_length(model, body, whole, answer_tokens)
    kept = whole.token_ids[-length:] if body.truncate == "left" else whole.token_ids[:length]
    return Prompt(tuple(kept), truncated_tokens=whole.count - length)


def from_text(
    model: ServedModel, body: Body, text: str, pair: str | None, answer_tokens: int | None = 0
) -> Tokenizing[Prompt]:
    tokenizer, special = model.tokenizer, body.add_special_tokens
    encoded = whole = yield from encoding.encode(tokenizer, text, pair, reach(model, body), special)
    length = _fitting_length(model, body, whole, answer_tokens)
    if length < whole.count:
        assert body.truncate
        encoded = encoding.cut(tokenizer, whole, length, body.truncate)
    return Prompt(
        tuple(encoded.token_ids),
        None if encoded.token_type_ids is None else tuple(encoded.token_type_ids),
        truncated_tokens=whole.count - len(encoded.token_ids),
    )


def check_token_ids(model: ServedModel, token_ids: Sequence[int], place: str) -> None:
    if (largest := max(token_ids, default=0)) >= model.info.vocab_size:
        message = (
            f"{place} has the token id {largest}, but the vocabulary ends at {model.info.vocab_size - 1}"
        )
        raise RequestError(message, code="invalid_value")


def _fitting_length(model: ServedModel, body: Body, whole: Encoded, answer_tokens: int | None) -> int:
    """How many of an input's tokens the model gets."""
    count = whole.count
    if count == 0:
        raise RequestError("the input is empty", code="invalid_value")
    limit = model.info.max_length
    if model.info.encoder_decoder:
        answer_tokens = 0
    if body.truncate and answer_tokens is not None and answer_tokens < limit:
        return min(count, limit - answer_tokens)
    if count + (answer_tokens != 0) <= limit:
        return count
    takes = f"{limit:,}" if answer_tokens == 0 else f"{limit:,}, answer included"
    fits = answer_tokens is not None and answer_tokens < limit
    remedy = '"truncate"' if fits else '"truncate" and a "max_tokens" that leaves room for it'
    about = "about " if whole.unread_tokens else ""
    raise RequestError(
        f"the input has {about}{count:,} tokens, but the model takes {takes}; shorten it or set {remedy}",
        code="context_length_exceeded",
    )
