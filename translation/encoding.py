"""A text, a pair of texts or a conversation as the ids that `AutoTokenizer` gives, whole or cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from ..protocol.bodies.fields import Side
from .batching import Tokenizing
from .excerpts import EXACT_LENGTHS, MANY_CHARACTERS, Excerpt, Reach, affordable_characters, read
from .tokenizer import ChatOptions, Expand, TextError, Tokenizer


@dataclass(slots=True)
class Encoded:
    token_ids: Sequence[int]
    token_type_ids: Sequence[int] | None = None  # only for a sentence pair
    unread_tokens: int = 0  # an estimate for the part of a long text that token_ids leaves out
    excerpts: Sequence[Excerpt] = ()
    special: bool = False  # special tokens were added to them

    @property
    def count(self) -> int:
        return len(self.token_ids) + self.unread_tokens


def counting_reach(max_length: int) -> Reach:
    """For a text that will not be cut. Only a huge one is not counted exactly."""
    return Reach(max_length, "right", MANY_CHARACTERS)


def encode(
    tokenizer: Tokenizer, text: str, pair: str | None, reach: Reach, add_special_tokens: bool | None
) -> Tokenizing[Encoded]:
    """By default, text that already begins with BOS is taken to be rendered, and gets nothing added."""
    check_unicode(text, pair or "")
    special = add_special_tokens
    if special is None:
        special = not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    excerpts = [(yield from read(tokenizer, text, reach))]
    unread = excerpts[0].unread_tokens
    if pair is not None:
        excerpts.append((yield from read(tokenizer, pair, reach)))
        unread += excerpts[1].unread_tokens
        both_long = min(excerpt.count for excerpt in excerpts) > EXACT_LENGTHS * reach.max_length
        if unread and both_long and reach.whole_characters < MANY_CHARACTERS:
            # An odd token goes to the longer of the two, and an estimate cannot say which that is.
            exactly = reach._replace(whole_characters=MANY_CHARACTERS)
            return (yield from encode(tokenizer, text, pair, exactly, special))
    return Encoded(*tokenizer.join(excerpts, special), unread, excerpts, special)


def cut(tokenizer: Tokenizer, whole: Encoded, length: int, side: Side) -> Encoded:
    """Added special tokens stay, and a pair's longer text is cut first."""
    return Encoded(*tokenizer.join(whole.excerpts, whole.special, (length, side)))


def encode_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    reach: Reach,
    *,
    add_special_tokens: bool = False,
    expand: Expand | None = None,
    **options: Unpack[ChatOptions],
) -> Tokenizing[tuple[str, Encoded]]:
    """The rendered conversation, and its ids."""
    text = tokenizer.render_chat(messages, **options)
    if add_special_tokens or not tokenizer.sanitizes:
        whole = expand(text) if expand else text
        return text, (yield from encode(tokenizer, whole, None, reach, add_special_tokens))
    # Only the template can tell users' text from its own, and it reads all.
    if len(text) > affordable_characters(reach.max_length):
        raise TextError(f"the conversation has {len(text):,} characters, far more than the model takes")
    check_unicode(text)
    return text, Encoded(tokenizer.chat_ids(messages, expand, **options))


def check_unicode(*texts: str) -> None:
    try:
        for text in texts:
            text.encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])[1:-1]
        raise TextError(f"the text holds half of a surrogate pair, {half}; mend or remove it") from None
