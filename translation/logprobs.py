"""The engine's logprobs in OpenAI's two shapes."""

import codecs
from collections.abc import Iterable, Iterator, Sequence

from ..engine.requests import Logprobs
from ..protocol.bodies.replies import ChosenLogprob, CompletionLogprobs, TokenLogprob
from .tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no -Infinity


def chat_logprobs(
    tokenizer: Tokenizer, token_ids: Sequence[int], logprobs: Sequence[Logprobs]
) -> list[ChosenLogprob]:
    def entry(token_id: int, logprob: float) -> TokenLogprob:
        piece = tokenizer.token_bytes(token_id)
        return {"token": _spell(piece), "bytes": list(piece), "logprob": max(logprob, _IMPOSSIBLE)}

    return [
        {**entry(token_id, chosen.logprob), "top_logprobs": [entry(*rival) for rival in chosen.top]}
        for token_id, chosen in zip(token_ids, logprobs, strict=True)
    ]


def completion_logprobs(
    tokenizer: Tokenizer, token_ids: Sequence[int], logprobs: Sequence[Logprobs | None], text: str
) -> CompletionLogprobs:
    def rivals(token: str, chosen: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in chosen.top:
            top.setdefault(_spell(tokenizer.token_bytes(token_id)), max(logprob, _IMPOSSIBLE))
        top[token] = max(chosen.logprob, _IMPOSSIBLE)  # always listed, and the very same float
        return top

    pieces = [tokenizer.token_bytes(token_id) for token_id in token_ids]
    tokens = [_spell(piece) for piece in pieces]
    return {
        "tokens": tokens,
        "token_logprobs": [
            None if chosen is None else max(chosen.logprob, _IMPOSSIBLE) for chosen in logprobs
        ],
        "top_logprobs": [
            None if chosen is None else rivals(token, chosen)
            for token, chosen in zip(tokens, logprobs, strict=True)
        ],
        "text_offset": list(_offsets(pieces, text)),
    }


def _spell(piece: bytes) -> str:
    """Part of a character is spelled out as OpenAI does, so that two such tokens never look the same."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _offsets(pieces: Iterable[bytes], text: str) -> Iterator[int]:
    """Where each token begins in `text`. One that the text leaves out, such as BOS, takes no room."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    offset = 0
    for piece in pieces:
        yield offset
        characters = decoder.decode(piece)
        for shown in (characters, characters.removeprefix(" ")):
            if text.startswith(shown, offset):
                offset += len(shown)
                break
