"""A choice's tokens as text, without what stopped it."""

from collections.abc import Collection, Iterable

from ..engine.requests import Choice, Sampling
from .tokenizer import Tokenizer


def spoken_ids(sampling: Sampling, choice: Choice) -> tuple[int, ...]:
    token_ids = choice.token_ids
    return token_ids[:-1] if token_ids and token_ids[-1] in sampling.stop_token_ids else token_ids


def text_of(
    tokenizer: Tokenizer, sampling: Sampling, choice: Choice, *, continues: bool, marks: Collection[str] = ()
) -> str:
    """Special tokens are left out, but for `marks`, which the caller parses, and those of a stop text."""
    token_ids = spoken_ids(sampling, choice)
    decode = tokenizer.decode_continuation if continues else tokenizer.decode
    special = {
        token_id: tokenizer.special_tokens[token_id]
        for token_id in tokenizer.special_tokens.keys() & token_ids
    }
    whole = decode(token_ids)
    stops_met = [stop for stop in sampling.stop if stop in whole]
    hidden = {
        token_id
        for token_id, token in special.items()
        if token not in marks and not any(token in stop or stop in token for stop in stops_met)
    }
    return decode([token_id for token_id in token_ids if token_id not in hidden]) if hidden else whole


def cut(text: str, stops: Iterable[str]) -> tuple[str, bool]:
    """The text before the first stop text, and whether there is one."""
    places = [at for stop in stops if (at := text.find(stop)) >= 0]
    return text[: min(places, default=len(text))], bool(places)
